"""Writes a job's results to the store, in batches."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tunefleet.db import bans, cases, details, findings, gates, jobs, operations, trials, winners
from tunefleet.db.database import Database, now
from tunefleet.db.versions import VERSIONS_OPTION
from tunefleet.errors import TunefleetError
from tunefleet.findings import Finding
from tunefleet.model import Case, Config, Key, Search, canonical, digest
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.state import events as e
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.wording import shown_name
from tunefleet.workers import protocol as p
from tunefleet.workers.replay.shipping import split_address

FLUSH_S = 0.02
_LAST_WRITE_PATIENCE_S = 2.0  # how long a job that is stopping waits for a store that is down
_OLD_SCHEMA = (
    "the times of whole operations were not stored, so no sweep will notice if they get slower. "
    "The store has an older schema: run `tunefleet db upgrade`."
)

# The heads that one transaction has set, by kernel and device model: the version's digest and default, and its id.
_Heads = dict[tuple[str, str], tuple[tuple[str, Config | None], int]]


class Recorder:
    """A job's only writer. It holds the job's counts, and whatever the driver has given it since the last write."""

    def __init__(
        self, database: Database, options: Options, *, command: str, subject: str, extra: Mapping[str, Any]
    ) -> None:
        """``extra`` is stored with the job's options."""
        self.database = database
        self._options = options
        self._command = command
        self._of_gate = command == gates.COMMAND
        self.is_night = command == "sweep"
        self.is_cancelled = False  # Someone has asked for that, through the store.
        self._progress = ""
        self._subject = subject
        without_cluster = {name: value for name, value in dataclasses.asdict(options).items() if name != "ray"}
        self._stored_options = {**without_cluster, **extra}
        self._uid = uuid.uuid4().hex  # lets a write that is tried again see that it has been done
        self._started_at = now()
        self.job: int | None = None  # the id of its row, once it has one
        self.measured = 0
        self.reused = 0
        self.cache_misses = 0
        self.device_s = 0.0
        self._trial_rows: list[dict[str, Any]] = []
        self._concluded: list[Study] = []
        self._operations: list[e.SaveOperation] = []
        self._call_counts: list[details.CallCount] = []
        self._findings: list[Finding] = []
        self.not_stored: list[Finding] = []  # what the store had no place for
        # For each version of a kernel and each workload, a search that shows how the workload checks it in this job.
        self._current_checks: dict[tuple[int, str], Search] = {}
        self._written_at = time.monotonic()
        self._heartbeat_at = self._written_at
        self._aborted = False

    @property
    def dirty(self) -> bool:
        return bool(self._trial_rows or self._concluded or self._operations)

    def begin(self) -> None:
        """Adds the job's row. It is put off until a case has been discovered, so that bad input leaves no trace."""
        if self.job is None:
            self.job = self.database.write(self._write_job)

    def add_options(self, more: Mapping[str, Any]) -> None:
        """They are stored at once if the job has its row, so that they outlive a job that is killed."""
        self._stored_options |= more
        job = self.job
        if more and job is not None:
            text = canonical(self._stored_options)
            self.database.write(lambda connection: jobs.update(connection, job, options=text))

    def _write_job(self, connection: Any) -> int:
        return jobs.begin(
            connection,
            uid=self._uid,
            command=self._command,
            subject=self._subject,
            tag=self._options.tag,
            options=self._stored_options,
            started_at=self._started_at,
        )

    def revive(self, retired: Sequence[Case]) -> None:
        """Tuning a case again makes it live again."""
        if retired:
            uid = digest(self._uid, list(map(str, retired)))
            self.database.write(lambda connection: cases.record(connection, uid, cases.REVIVE, retired))

    def add_planned(self, studies: Sequence[Study]) -> None:
        """Counts the trials that new studies take from the store, and concludes those with nothing left to do."""
        for study in studies:
            self.reused += study.plan.reused
            if not self._of_gate:
                self._call_counts += _call_counts_of(study)
            if study.phase is Phase.CLOSED:
                self.conclude(study)

    def set_cache_misses(self, count: int) -> None:
        self.cache_misses = count

    def set_progress(self, text: str) -> None:
        self._progress = text

    def save(self, save: e.Save) -> None:
        assert self.job is not None
        row = trials.trial_row(
            self.job, save.search, save.config, outcome=save.outcome, timeout_s=self._options.timeout
        )
        self._trial_rows.append(row)
        if save.first:
            self.measured += 1
        self.device_s += save.outcome.device_s

    def conclude(self, study: Study) -> None:
        self._concluded.append(study)
        if study.winner is not None:
            self._note_version(study)
        if study.winner is not None and study.decided_now:
            self.device_s += study.winner.device_s

    def save_operation(self, save: e.SaveOperation) -> None:
        if self._store_takes_operations:
            self._operations.append(save)
        else:
            self.not_stored = [Finding("skipped", kernel="", key=Key(), device="", message=_OLD_SCHEMA)]

    @functools.cached_property
    def _store_takes_operations(self) -> bool:
        return self.database.read(operations.have_tables, empty=True)

    @functools.cached_property
    def _store_takes_details(self) -> bool:
        return self.database.read(details.have_tables, empty=True)

    def _note_version(self, study: Study) -> None:
        """Exports need to know that this job tuned the version, even if it stored no winner of its own."""
        search = study.searches[0].search
        version = trials.version_digest(search.kernel, search.fingerprint, search.target)
        noted = self._stored_options.get(VERSIONS_OPTION, {})
        if version not in noted:
            about = dict(default=study.plan.default, factory=study.plan.factory)
            self.add_options({VERSIONS_OPTION: {**noted, version: about}})

    def flush(self, force: bool = False) -> None:
        """Writes if results have waited long enough, or if the job is due to show that it is alive."""
        if force or (self.dirty and time.monotonic() - self._written_at > FLUSH_S):
            self._write(ending={})
        job = self.job
        if job is not None and time.monotonic() - self._heartbeat_at > jobs.HEARTBEAT_S:
            self.is_cancelled = self.database.write(lambda connection: jobs.beat(connection, job, self._progress))
            self._heartbeat_at = time.monotonic()

    def finish(self, status: str, message: str, found: Sequence[Finding] = ()) -> None:
        self._findings = list(found)
        self._write(ending={"status": status, "message": message})

    def hurry(self) -> None:
        """Cuts short any wait for a store that is down, even one that has begun. A signal handler may call it."""
        self.database.patience_s = _LAST_WRITE_PATIENCE_S

    def abort(self, error: BaseException) -> None:
        """Ends the job's row for an error that stops the job, if the store can be written at all. Raises nothing."""
        job = self.job
        if job is None or self._aborted:
            return
        self._aborted = True
        self.hurry()
        status = "aborted"
        if isinstance(error, KeyboardInterrupt):
            status = "cancelled" if self.is_cancelled else "interrupted"
        try:
            self.finish(status, str(error))
        except Exception:
            # What was waiting to be written may be the very thing that the store refuses.
            with contextlib.suppress(TunefleetError):
                self.database.write(lambda connection: jobs.update(connection, job, status=status, message=str(error)))

    def _write(self, ending: Mapping[str, str]) -> None:
        """One transaction. ``ending`` has the job's last status and message, and is empty while the job goes on."""
        job, tag = self.job, self._options.tag
        if job is None:
            return
        with_details = self._store_takes_details

        def write(connection: Any) -> None:
            if self._call_counts and with_details:
                details.save_call_counts(connection, job, self._call_counts)
            if self._trial_rows:
                trials.save(connection, self._trial_rows, tag)
            bans_of = functools.cache(lambda kernel: bans.Banned(bans.in_force(connection, tag, kernel)))
            heads: _Heads = {}
            for study in self._concluded:
                is_banned = bans_of(study.plan.kernel_key.kernel)
                self._write_conclusion(connection, study, job=job, is_banned=is_banned, heads=heads)
            for each in self._operations:
                uid = digest(self._uid, each.time.case.workload, each.time.case.params, each.time.target.to_json())
                operations.save(connection, uid=uid, job=job, tag=tag, time=each.time, of_gate=self._of_gate)
            if ending and not self._of_gate:  # One pull request's check does not outdate another's.
                for (version, _), search in self._current_checks.items():
                    winners.unverify_outdated(connection, tag, version, search)
            found = [*self._findings, *(finding for study in self._concluded for finding in study.findings)]
            found += [each.finding for each in self._operations if each.finding is not None]
            findings.save(connection, self._uid, job, found)
            jobs.update(
                connection,
                job,
                measured=self.measured,
                reused=self.reused,
                cache_misses=self.cache_misses,
                device_s=self.device_s,
                **ending,
            )

        self.database.write(write)
        self._trial_rows = []
        self._concluded = []
        self._operations = []
        self._call_counts = []
        self._written_at = time.monotonic()

    def _write_conclusion(
        self, connection: Any, study: Study, *, job: int, is_banned: bans.Banned, heads: _Heads
    ) -> None:
        search = study.searches[0].search
        tag = self._options.tag
        winner = study.winner
        if winner is None and (study.cut_short or study.spares_incumbent):
            return  # Nothing was learnt that would outdate the answers that the store has.
        place, wanted = (search.kernel, search.target.device), (trials.version_of(search), study.plan.default)
        if place not in heads or heads[place][0] != wanted:
            heads[place] = (wanted, winners.set_head(connection, tag, search, study.plan.default))
        _, version = heads[place]
        for case_search in study.searches:
            self._current_checks[version, case_search.search.case.workload] = case_search.search
        if winner is None:
            winners.withdraw(connection, tag, version, search.key)
        elif is_banned(search.target, search.key, winner.config):
            return  # It was banned while this job ran.
        elif study.decided_now:
            uid = digest(self._uid, trials.search_digest(search))
            winners.promote(
                connection,
                uid=uid,
                job=job,
                tag=tag,
                version=version,
                key=search.key,
                winner=winner,
                reason=_promotion_reason(study.plan.previous, winner.config),
            )
            if self._store_takes_details and not self._of_gate:
                details.save_runners_up(connection, uid, winner)


def _call_counts_of(study: Study) -> Iterator[details.CallCount]:
    """For a recording's calls, and for the kernels of an operation that are timed apart from the rest of it."""
    for each in study.searches:
        pinned_case = each.pinned_case
        if pinned_case.replay is not None:
            program, _ = split_address(each.case.workload)
        elif pinned_case.scope is p.Scope.CALLS:
            program = f"{shown_name(each.case.workload)} {each.case.params}".strip()
        else:
            continue
        untuned = study.plan.default or pinned_case.pins.get(study.plan.kernel_key)
        calls = (each.calls or 1) * each.calls_in_a_run
        yield details.CallCount(each.id, program, calls, min(each.calls_in_a_run, p.TIMED_CALLS), untuned)


def _promotion_reason(before: Config | None, winner: Config) -> str:
    if before is None:
        return "new"
    return "kept" if before == winner else "replaced"
