"""Writes a job's results. The driver is its job's only writer."""

from __future__ import annotations

import dataclasses
import functools
import time
import uuid
from collections.abc import Sequence
from typing import Any

from tunefleet.db import bans, findings, jobs, trials, winners
from tunefleet.db.database import Database, now
from tunefleet.findings import Finding
from tunefleet.model import Search, digest
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.state import events as e
from tunefleet.scheduler.state.study import Study

FLUSH_S = 0.02


class Recorder:
    def __init__(self, database: Database, command: str, subject: str, options: Options, extra: dict[str, Any]) -> None:
        self.database, self._options = database, options
        shown = {name: value for name, value in dataclasses.asdict(options).items() if name != "ray"}
        self._about = (uuid.uuid4().hex, command, subject, options.tag, {**shown, **extra}, now())
        self.job: int | None = None
        self.measured = self.reused = self.cache_misses = 0
        self.device_s = 0.0
        self._rows: list[dict[str, Any]] = []
        self._concluded: list[Study] = []
        self._findings: list[Finding] = []
        self._checks: dict[tuple[int, str], tuple[int, Search]] = {}  # how each workload checks each version now
        self._flushed_at = self._beat_at = time.monotonic()

    @property
    def dirty(self) -> bool:
        return bool(self._rows or self._concluded)

    def begin(self) -> None:
        """Not before a case has been described, so that bad input leaves the store as it was."""
        if self.job is None:
            self.job = self.database.write(lambda connection: jobs.begin(connection, *self._about))

    def save(self, save: e.Save) -> None:
        assert self.job is not None
        self._rows.append(trials.trial_row(self.job, save.search, save.config, save.outcome, self._options.timeout))
        self.measured += save.first
        self.device_s += save.outcome.device_s

    def conclude(self, study: Study) -> None:
        self._concluded.append(study)
        self.device_s += study.winner.device_s if study.winner and study.decided_now else 0.0

    def flush(self, force: bool = False, **job_state: str) -> None:
        now_s = time.monotonic()
        beat = force or now_s - self._beat_at > jobs.HEARTBEAT_S
        if self.job is None or not (beat or (self.dirty and now_s - self._flushed_at > FLUSH_S)):
            return
        job = self.job
        counts = dict(
            measured=self.measured, reused=self.reused, cache_misses=self.cache_misses, device_s=self.device_s
        )

        def write(connection: Any) -> None:
            if self._rows:
                trials.save(connection, self._rows, self._options.tag)
            banned = functools.cache(lambda kernel: bans.Banned(bans.in_force(connection, self._options.tag, kernel)))
            for study in self._concluded:
                self._write_conclusion(connection, job, study, banned(study.kernel_key.kernel))
            for version, search in self._checks.values() if job_state else ():
                winners.doubt_older(connection, self._options.tag, version, search)
            found = [*self._findings, *(finding for study in self._concluded for finding in study.findings)]
            findings.save(connection, self._about[0], job, found)
            jobs.update(connection, job, **counts, **job_state)

        self.database.write(write)
        self._rows, self._concluded = [], []
        self._flushed_at = self._beat_at = time.monotonic()

    def _write_conclusion(self, connection: Any, job: int, study: Study, banned: bans.Banned) -> None:
        search, tag, winner = study.heats[0].search, self._options.tag, study.winner
        if winner is None and study.cut_short:
            return  # Nothing was learnt that would outdate the answers that the store has.
        version = winners.set_head(connection, tag, search, study.default)
        self._checks.update({(version, heat.search.case.workload): (version, heat.search) for heat in study.heats})
        if winner is None:
            winners.withdraw(connection, tag, version, search.key)
        elif banned(search.target, search.key, winner.config):
            return  # since this job began
        elif study.decided_now:
            before = study.previous
            reason = "new" if before is None else "kept" if before == winner.config else "replaced"
            uid = digest(self._about[0], trials.search_digest(search))
            winners.promote(connection, uid, job, tag, version, search.key, winner, reason)

    def finish(self, status: str, message: str, found: Sequence[Finding] = ()) -> None:
        self._findings = list(found)
        self.flush(force=True, status=status, message=message)
