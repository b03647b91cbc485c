"""``tunefleet.sweep``."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import os
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any

from tunefleet.api import gating, lost_models, running
from tunefleet.api.recordings import RecordedCases, is_recording
from tunefleet.api.results import JobResult
from tunefleet.api.workloads import add_workload
from tunefleet.db import findings, jobs, locks, regressions, winners
from tunefleet.db.database import Database
from tunefleet.errors import BadInput, TunefleetError, Unavailable
from tunefleet.findings import Finding
from tunefleet.model import Case, Key, digest
from tunefleet.reports import events, webhook
from tunefleet.scheduler.driver import JobOutcome, Watcher
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.sweeps import file as sweep_file
from tunefleet.scheduler.sweeps import miss_history
from tunefleet.scheduler.sweeps.file import SweepEntry
from tunefleet.scheduler.sweeps.job_spec import SweepSpec
from tunefleet.wording import count
from tunefleet.workers.sources import Sources

# What is kept back from a budget to start, to close the pool and to write: a fixed time and a share, up to a limit.
_RESERVE_S = 3
_RESERVE_SHARE = 0.002
_LARGEST_RESERVE_SHARE = 0.2
# Unless the user has set a timeout, one trial may take this share of the budget, and never less than the least.
_TIMEOUT_SHARE = 1 / 8
_LEAST_TIMEOUT_S = 3.0
_EVENTS_TOLD = 10


@dataclasses.dataclass(frozen=True)
class _Gate:
    remeasure: bool


def sweep(
    file: str | os.PathLike[str],
    *,
    store: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    against: str | None = None,
    remeasure: bool = False,
    watcher: Watcher | None = None,
    **options: Any,
) -> JobResult:
    """Runs a sweep file: checks what is finished, searches what is new or changed, and finds regressions.

    ``store`` and ``options`` override the file's. A regression or a broken workload raises nothing: see the result's
    ``findings`` and ``exit_code``.

    With ``against`` it is a gate, which judges what has changed against that tag's winners, and changes none of them.
    Its result has ``verdicts`` and ``markdown``. It repeats an earlier gate's verdict on the same code, unless it is
    told to ``remeasure``.

    Raises:
        BadInput: the file is wrong, none of its workloads can run, or the tag ``against`` has no winners.
        Unavailable: this sweep is running already, or no device, the cluster or the store can be had.
    """
    started = time.monotonic()
    watcher = watcher or Watcher()
    parsed = sweep_file.read(file)
    hook = webhook.address(parsed.webhook)
    overrides = {name: value for name, value in options.items() if value is not None}
    gate = None
    if against is not None:
        if overrides.setdefault("tag", against) != against:
            raise BadInput("a gate stores no winners, so it takes no tag beside the one that it runs against")
        gate = _Gate(remeasure)
        # It keeps the misses that nights have taken, and leaves new ones to them.
        entries = [each if each.misses is None else dataclasses.replace(each, misses=()) for each in parsed.entries]
        parsed = dataclasses.replace(parsed, entries=entries)
    elif remeasure:
        raise BadInput("remeasure is for a gate: give --against TAG too")
    checked = _within_budget({**parsed.options, **overrides})

    def notify(headline: str, found: list[Finding], **fields: Any) -> None:
        if hook and not dry_run and gate is None:
            problem = webhook.post(hook, f"tunefleet sweep {parsed.path.name}: {headline}", found, fields)
            if problem:
                watcher.note(problem)

    try:
        result = _run(
            parsed, checked, store=store or parsed.store, dry_run=dry_run, gate=gate, watcher=watcher, started=started
        )
    except TunefleetError as error:
        notify(f"it could not run: {error}", [], job=None, exit_code=error.exit_code)
        raise
    if result.exit_code:
        notify(f"job {result.job} needs attention", result.findings, job=result.job, exit_code=result.exit_code)
    return result


def _within_budget(given: dict[str, Any]) -> Options:
    """Leaves time to start, to close the pool and to write. No one hung trial may take much of the rest."""
    options = Options.of(**given)
    if options.budget is None:
        return options
    reserve_s = min(_LARGEST_RESERVE_SHARE * options.budget, _RESERVE_S + _RESERVE_SHARE * options.budget)
    limits = {"budget": options.budget - reserve_s}
    if "timeout" not in given:
        limits["timeout"] = min(options.timeout, max(_LEAST_TIMEOUT_S, _TIMEOUT_SHARE * options.budget))
        limits["compile_timeout"] = options.timeout
    return Options.of(**{**given, **limits})


def _run(
    file: sweep_file.SweepFile,
    options: Options,
    *,
    store: Any,
    dry_run: bool,
    gate: _Gate | None,
    watcher: Watcher,
    started: float,
) -> JobResult:
    for note in file.notes:
        watcher.note(note)
    sources = Sources()
    entries = []
    found = []
    recorded = RecordedCases()
    folder = str(file.path.parent)
    on_cluster = running.with_cluster(options).ray is not None
    for entry in file.entries:
        try:
            if is_recording(entry.workload, folder):
                calls = recorded.add(sources, entry.workload, folder, most=options.max_shapes, ray=on_cluster)
                entries += _entry_for_each_kernel(entry, calls)
            else:
                entries.append((add_workload(sources, entry.workload, folder), entry))
        except BadInput as error:
            found.append(Finding("broken", entry.workload, Key(), device="", message=str(error)))
    if not entries:
        raise BadInput("\n".join([*(finding.message for finding in found), *map(str, recorded.skipped)]))

    sweep_id = _sweep_id(file, options)
    is_night = not dry_run and gate is None  # Any number of gates may run beside a night.
    with Database(store, writing=not dry_run) as database, contextlib.ExitStack() as held:
        if is_night:
            held.enter_context(_sole_run(database, sweep_id, file.path.name))
        last_answered = database.read(lambda connection: winners.last_answered(connection, options.tag), {})
        has_log = any(entry.misses is not None for entry in file.entries)
        history = miss_history.read(database, file_name=file.path.name, tag=options.tag, has_log=has_log)
        if gate is not None:
            last_answered = {}  # A case that it does not reach is unanswered, whatever the nights have found.
        spec = SweepSpec(entries, file.threshold, last_answered, history=history, recorded_calls=recorded.calls)
        if is_night:
            found += _unreported_regressions(database, sweep_id)
        nights = _runs_of(database, sweep_id) if is_night else []

        def more_findings(outcome: JobOutcome) -> list[Finding]:
            lost = lost_models.findings_of(nights, lost_models.models_of(outcome.had), on_cluster=on_cluster)
            return [*found, *lost, *_misses_not_tuned(spec, outcome)]

        job = running.JobRequest(
            command="sweep",
            subject=file.path.name,
            sources=sources,
            spec=spec,
            options=options,
            store=store,
            dry_run=dry_run,
            started=started,
            extra_options={"sweep": sweep_id, "threshold": file.threshold, lost_models.ON_CLUSTER_OPTION: on_cluster},
            recorded=recorded,
            start_from=[path for _, entry in entries for path in entry.settings.start_from],
            more_findings=more_findings,
        )
        if gate is not None:
            job = gating.as_gate(job, database, remeasure=gate.remeasure, watcher=watcher)
        try:
            result = running.run(job, watcher)
        finally:
            for note in file.notes_on_rows:
                watcher.note(note)
        if is_night and result.job is not None:
            _tell_of_events(database, sweep_id, job=result.job, tag=options.tag, watcher=watcher)
            _review_regressions(database, job=result.job, tag=options.tag, watcher=watcher)
        return result


def _tell_of_events(database: Database, sweep_id: str, *, job: int, tag: str, watcher: Watcher) -> None:
    """Names the bans, rollbacks and new toolchains since this sweep's last run ended."""
    listed = [each for each in database.read(jobs.list_jobs, []) if each.tag == tag]
    earlier = [each for each in listed if each.options.get("sweep") == sweep_id and each.id != job]
    if not earlier:
        return
    last = max(earlier, key=lambda each: each.started_at)
    since = datetime.datetime.fromisoformat(last.started_at) + datetime.timedelta(seconds=last.duration_s)
    found = database.read(lambda connection: events.recent(connection, tag, listed, since.replace(tzinfo=None)), [])
    for event in found[:_EVENTS_TOLD]:
        watcher.note(str(event))
    if len(found) > _EVENTS_TOLD:
        watcher.note(f"and {len(found) - _EVENTS_TOLD:,} more such changes: see `tunefleet report`")


def _review_regressions(database: Database, *, job: int, tag: str, watcher: Watcher) -> None:
    still_open, gone = database.read(lambda connection: regressions.open_and_gone(connection, tag), ([], []))
    if gone:
        database.write(lambda connection: regressions.close_gone(connection, job, gone))
        watcher.note(f"gone: {count(len(gone), 'regression')} of earlier nights")
    if older := [each for each in still_open if each.job != job]:
        watcher.note(f"still open: {count(len(older), 'regression')} of earlier nights. See `tunefleet accept --list`.")


def _entry_for_each_kernel(entry: SweepEntry, calls: Mapping[Case, float]) -> list[tuple[str, SweepEntry]]:
    """A recording's average case has the weight 1, as a listed case does."""
    mean_calls = statistics.fmean(calls.values()) if calls else 1.0
    rows: dict[str, list[dict[str, Any]]] = {}
    for case, its_calls in calls.items():
        rows.setdefault(case.workload, []).append({**case.params, "weight": its_calls / mean_calls})
    return [
        (address, SweepEntry(address, entry.settings, cases=cases, grid={}, shapes=None, misses=None))
        for address, cases in rows.items()
    ]


def _sweep_id(file: sweep_file.SweepFile, options: Options) -> str:
    """The same for every run of one sweep. It leaves out the file's folder, which differs between pods or Ray jobs."""
    workloads = sorted({entry.workload for entry in file.entries})
    return digest(file.path.resolve().name, options.tag, sorted(options.arch), workloads)


@contextlib.contextmanager
def _sole_run(database: Database, sweep_id: str, file_name: str) -> Iterator[None]:
    """Holds the sweep's lock, or raises if another run has it."""
    with locks.locked(database, sweep_id) as acquired:
        if not acquired:
            message = f"another sweep of {file_name} is running on this store"
            if unended := _unended_jobs(database, sweep_id):
                other = unended[-1]
                message += f" (job {other.id} on {other.host}, since {other.started_at})"
            raise Unavailable(message)
        yield


def _runs_of(database: Database, sweep_id: str) -> list[jobs.Job]:
    return [job for job in database.read(jobs.list_jobs, []) if job.options.get("sweep") == sweep_id]


def _unended_jobs(database: Database, sweep_id: str) -> list[jobs.Job]:
    """This sweep's jobs since the last one that reached its end."""
    unended: list[jobs.Job] = []
    for job in _runs_of(database, sweep_id):
        if job.status in jobs.RAN_TO_COMPLETION:
            unended.clear()
        else:
            unended.append(job)
    return unended


def _unreported_regressions(database: Database, sweep_id: str) -> list[Finding]:
    """A regression is reported once. If the sweep that found it was killed first, the next one does that."""
    ids = [job.id for job in _unended_jobs(database, sweep_id)]
    if not ids:
        return []
    database.write(lambda connection: jobs.mark_lost(connection, ids))
    found = database.read(lambda connection: findings.of_jobs(connection, ids), [])
    return [finding for finding in found if finding.kind == "regression"]


def _misses_not_tuned(spec: SweepSpec, outcome: JobOutcome) -> list[Finding]:
    return spec.misses_not_tuned((study.target, study.plan.kernel_key) for study in outcome.studies)
