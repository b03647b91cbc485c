"""Builds the store that many nights of one sweep would leave, by writing its rows directly.

The kernel and its cases are those of ``simulation``, so simulated jobs can carry on from it. The last night is today's.
"""

import dataclasses
import datetime

import sqlalchemy as sa
from simulation import FINAL_S, TARGET, TRIAL_S, cases, true_time

from tunefleet.db import bans, findings, jobs, sections, trials, winners
from tunefleet.db import tables as t
from tunefleet.db.conditions import text_digest
from tunefleet.db.database import Database, now
from tunefleet.db.versions import VERSIONS_OPTION
from tunefleet.findings import Finding
from tunefleet.model import Basis, Config, Fields, Key, Outcome, Search, Status, Timing, digest
from tunefleet.reports.rules import fit_rules

KERNEL = "simulated:kernel"
TAG = "default"
_KEYS_PER_REGRESSION = 50
_SLOWDOWN = 1.3  # of a key that has regressed


@dataclasses.dataclass(frozen=True)
class Size:
    keys: int = 2000
    nights: int = 365
    trials: int = 1_000_000
    bans: int = 500
    versions: int = 10  # The kernel is edited at even intervals, and all its keys are searched again.

    @property
    def configs(self):
        return self.trials // (self.keys * self.versions)

    def tenth(self):
        """As many nights, so that each question about one key has an answer of the same length."""
        return dataclasses.replace(self, keys=self.keys // 10, trials=self.trials // 10, bans=self.bans // 10)


class _Nights:
    """Holds what the nights so far have added. ``add_night`` writes the next one."""

    def __init__(self, size):
        self.size = size
        self.cases = cases(size.keys)
        self.configs = [Config(x=x) for x in range(size.configs)]
        self.first_at = now() - datetime.timedelta(days=size.nights - 1, hours=1)
        self.searches = []
        self.search_ids = []
        self.version = None
        self.edited_on = 0  # the night on which that version came
        self.ranked = [self._ranked(case) for case in self.cases]

    def _ranked(self, case):
        """The configs that pass a case, the fastest first."""
        passing = (config for config in self.configs if true_time(case, config))
        return sorted(passing, key=lambda config: true_time(case, config))

    def add_night(self, connection, night):
        size = self.size
        at = self.first_at + datetime.timedelta(days=night)
        edit = night * size.versions // size.nights
        fingerprint = f"1:{size.versions - 1 - edit}"
        is_edited = not self.searches or self.searches[0].fingerprint != fingerprint
        noted = {trials.version_digest(KERNEL, fingerprint, TARGET): dict(default=None, factory=None)}
        options = {"threshold": 0.05, "timer": "events", "misses": [], VERSIONS_OPTION: noted}
        job = _add_job(connection, f"night {night}", "sweep", "nightly.toml", options, at=at)
        if is_edited:
            self._add_version(connection, fingerprint, job=job, at=at)
            self.edited_on = night
        # A version begins with each key's runner-up as its winner, so that there is something to roll back to.
        reason = {0: "new", 1: "replaced"}.get(night - self.edited_on, "kept")
        self._add_finals(connection, job, night=night, at=at, reason=reason)

    def _add_version(self, connection, fingerprint, *, job, at):
        self.searches = [
            Search(
                KERNEL, fingerprint, case.params, TARGET, case, Basis(case.params, "", "", "ref", Fields()), "events"
            )
            for case in self.cases
        ]
        self.search_ids = trials.add_searches(connection, self.searches)
        self.version = winners.set_head(connection, TAG, self.searches[0], None)
        for case, search in zip(self.cases, self.search_ids, strict=True):
            rows = [trials.trial_row(job, search, config, _outcome(case, config), 60.0) for config in self.configs]
            connection.execute(sa.insert(t.trials), [dict(row, created_at=at) for row in rows])

    def _add_finals(self, connection, job, *, night, at, reason):
        is_current = (t.winners.c.version_id == self.version) & (t.winners.c.tag == TAG) & t.winners.c.current
        connection.execute(sa.update(t.winners).where(is_current).values(current=None))
        finals, times, found = [], [], []
        for index, (case, search) in enumerate(zip(self.cases, self.search_ids, strict=True)):
            config = self.ranked[index][1 if reason == "new" else 0]
            regresses_on = index * self.size.nights // self.size.keys if index % _KEYS_PER_REGRESSION == 25 else None
            is_slow = regresses_on is not None and night >= regresses_on
            if night == regresses_on:
                found.append(Finding("regression", KERNEL, case.params, TARGET.device, "it takes 30% longer"))
            finals.append(
                dict(
                    digest=digest(night, index),
                    version_id=self.version,
                    job_id=job,
                    tag=TAG,
                    key=case.params.text,
                    key_digest=text_digest(case.params.text),
                    config=config.text,
                    flags="[]",
                    reason=reason,
                    edges="[]",
                    card="card",
                    alarm="regression" if night == regresses_on else "",
                    device_s=FINAL_S,
                    verified=True,
                    current=True,
                    created_at=at + datetime.timedelta(milliseconds=index),
                )
            )
            time_us = true_time(case, config) * (_SLOWDOWN if is_slow else 1)
            timing = dict(time_us=time_us, spread_us=0.0, samples=20, timer="events", controls_us="[]")
            times.append(dict(timing, position=0, search_id=search))
        connection.execute(sa.insert(t.winners), finals)
        ids = connection.scalars(sa.select(t.winners.c.id).order_by(t.winners.c.id.desc()).limit(len(finals))).all()
        rows = [dict(time, winner_id=id) for time, id in zip(times, reversed(ids), strict=True)]
        connection.execute(sa.insert(t.winner_times), rows)
        findings.save(connection, f"night {night}", job, found)

    def add_bans(self, connection):
        """Each rules out one key's slowest config."""
        for number in range(self.size.bans):
            index = number * self.size.keys // self.size.bans
            job = _add_job(connection, f"ban {number}", "ban", KERNEL, {}, at=now())
            ban = bans.Ban(0, KERNEL, TARGET.device, Key(self.cases[index].params), self.ranked[index][-1], reason="")
            bans.add(connection, f"ban {number}", job, TAG, ban)


def _outcome(case, config):
    time_us = true_time(case, config)
    if time_us is None:
        return Outcome(Status.WRONG, "output 0: simulated", device_s=TRIAL_S)
    return Outcome(Status.OK, timing=Timing(time_us, 0.0, 8, "events"), device_s=TRIAL_S)


def _add_job(connection, uid, command, subject, options, *, at):
    job = jobs.begin(connection, uid, command, subject, TAG, options, started_at=at)
    connection.execute(sa.update(t.jobs).where(t.jobs.c.id == job).values(status="done", updated_at=at))
    return job


def build(store, size):
    nights = _Nights(size)

    def write(connection):
        for night in range(size.nights):
            nights.add_night(connection, night)
        nights.add_bans(connection)
        (section,) = sections.sections(connection, TAG)
        sections.save_rules(connection, TAG, section.head.version, fit_rules(section))

    with Database(store, writing=True) as database:
        database.write(write)
