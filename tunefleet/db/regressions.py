"""Which of a tag's regressions are still open.

A regression is a finding of a sweep. It closes when a person accepts it, or when a later sweep shows it to be gone.
The job that closes it lists the finding's digest in its options, which is the same in any copy of the store.
"""

from __future__ import annotations

import datetime
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from tunefleet import nights
from tunefleet.db import cases, findings, jobs, operations, trials
from tunefleet.db import tables as t
from tunefleet.db.conditions import is_of_kernel, is_of_keys
from tunefleet.db.database import clean, shown_time
from tunefleet.findings import Finding
from tunefleet.model import Case, CaseTime, Fields, Key, Record, Timing, canonical
from tunefleet.wording import shown_name

ACCEPT = "accept"  # the command of an acceptance's job
_CLOSED = "closed"  # the option

Subject = tuple[str, Key, str]  # a kernel and a key, or a workload and a case; then a device model
_Measure = tuple[str, str, str, str]  # Times compare if these are the same: workload, parameters, inputs and timer.


@dataclass(frozen=True)
class Regression(Record):
    """A regression, with the sweep that found it first."""

    kernel: str
    key: Key
    device: str
    message: str
    changed: tuple[str, ...]
    job: int
    since: str
    # Of every finding that reports it. One that leaves a key with no winner is reported each night.
    reports: dict[str, int] = field(repr=False, compare=False)  # the job's id, by the finding's digest

    @property
    def finding(self) -> Finding:
        return Finding("regression", self.kernel, self.key, self.device, self.message, self.changed)


@dataclass
class _Final:
    """What one job measured of one subject."""

    job: int
    command: str
    started_at: datetime.datetime  # of its job
    target: int
    version: object
    config: str  # empty for an operation
    alarm: str
    times: dict[_Measure, CaseTime] = field(default_factory=dict)
    retired: set[_Measure] = field(default_factory=set)

    @property
    def what_ran(self) -> object:
        return self.version, self.config

    @property
    def times_us(self) -> dict[_Measure, float]:
        return {measure: time.timing.time_us for measure, time in self.times.items()}


@dataclass(frozen=True)
class _Assessed:
    regression: Regression
    has_final: bool  # The sweep that found it left its key with a winner.
    gone_at: datetime.datetime | None


def still_open(connection: sa.Connection, tag: str, only: Collection[Subject] | None = None) -> list[Regression]:
    """The oldest first. ``only`` limits them to some of the ``unclosed_subjects``, and no other history is read."""
    return [each.regression for each in _not_closed(connection, tag, only) if each.gone_at is None]


def unclosed_subjects(connection: sa.Connection, tag: str) -> set[Subject]:
    """What the regressions that no job has closed are about. Some may be gone, which only their histories show."""
    return {_subject_of(found) for _, found in _unclosed_reports(connection, tag)}


def close_gone(connection: sa.Connection, job: int, regressions: Sequence[Regression]) -> None:
    """Notes in a sweep's job that they are gone, so that their histories need not be read again."""
    options = json.loads(connection.execute(sa.select(t.jobs.c.options).where(t.jobs.c.id == job)).scalar_one())
    jobs.update(connection, job, options=canonical({**options, _CLOSED: _digests(regressions)}))


def open_and_gone(connection: sa.Connection, tag: str) -> tuple[list[Regression], list[Regression]]:
    """The second list has those that are gone, and that no job has closed yet."""
    assessed = _not_closed(connection, tag)
    return (
        [each.regression for each in assessed if each.gone_at is None],
        [each.regression for each in assessed if each.gone_at is not None],
    )


def accept(connection: sa.Connection, uid: str, *, tag: str, regressions: Sequence[Regression], reason: str) -> None:
    """A retry with the same ``uid`` adds nothing."""
    subject = " ".join(dict.fromkeys(each.kernel for each in regressions))
    accepted = [
        dict(kernel=each.kernel, key=each.key, device=each.device, message=each.message) for each in regressions
    ]
    options = {_CLOSED: _digests(regressions), "accepted": accepted, "reason": reason}
    job = jobs.begin(connection, uid=uid, command=ACCEPT, subject=subject, tag=tag, options=options)
    jobs.update(connection, job, status="done")


def _digests(regressions: Sequence[Regression]) -> list[str]:
    return [digest for each in regressions for digest in each.reports]


def _subject_of(found: Finding) -> Subject:
    return found.kernel, found.key, found.device


def _unclosed_reports(connection: sa.Connection, tag: str) -> list[tuple[Any, Finding]]:
    """Each with its row, which has its job's start too. The oldest comes first."""
    job = t.jobs.c
    query = sa.select(t.findings, job.started_at).join(t.jobs)
    query = query.where(job.tag == clean(tag), job.command == "sweep", t.findings.c.kind == "regression")
    # By time and not by id, since a merged store numbers the other store's jobs last.
    rows = connection.execute(query.order_by(job.started_at, t.findings.c.id)).all()
    if not rows:
        return []
    closing = sa.select(job.options).where(job.tag == clean(tag), job.options.contains(f'"{_CLOSED}":'))
    closed = {digest for text in connection.scalars(closing) for digest in json.loads(text).get(_CLOSED, ())}
    return [(row, findings.finding_of(row)) for row in rows if row.digest not in closed]


def _not_closed(connection: sa.Connection, tag: str, only: Collection[Subject] | None = None) -> list[_Assessed]:
    reported = _unclosed_reports(connection, tag)
    if only is not None:
        reported = [(row, found) for row, found in reported if _subject_of(found) in only]
    if not reported:
        return []
    reporting = {row.job_id for row, _ in reported}
    thresholds = {job: trials.job_options(connection, job).get("threshold", 0.0) for job in reporting}
    subjects = {_subject_of(found) for _, found in reported}
    finals = _finals(connection, tag, subjects)
    finals |= _times_of_operations(connection, tag, subjects - finals.keys())

    assessed = []
    of_subject: dict[Subject, list[_Assessed]] = defaultdict(list)
    for row, found in reported:
        subject = _subject_of(found)
        own = [final for final in finals[subject] if final.job == row.job_id]
        first = next((each for each in of_subject[subject] if _is_repeated(each, found, row.started_at, own)), None)
        if first is not None:
            first.regression.reports[row.digest] = row.job_id
            continue
        final = max(own, key=lambda each: each.alarm == "regression", default=None)
        regression = Regression(
            *subject,
            message=found.message,
            changed=found.changed,
            job=row.job_id,
            since=shown_time(row.started_at),
            reports={row.digest: row.job_id},
        )
        gone_at = _gone_at(finals[subject], final, row.started_at, threshold=thresholds[row.job_id])
        assessed.append(_Assessed(regression, has_final=final is not None, gone_at=gone_at))
        of_subject[subject].append(assessed[-1])
    return assessed


def _is_repeated(first: _Assessed, found: Finding, found_at: datetime.datetime, finals: Sequence[_Final]) -> bool:
    """A sweep repeats the findings of one that was killed, and reports each night a key that has no winner."""
    if first.gone_at is not None and first.gone_at < found_at:
        return False
    return found == first.regression.finding or not (first.has_final or finals)


def _gone_at(
    finals: Sequence[_Final], final: _Final | None, found_at: datetime.datetime, *, threshold: float
) -> datetime.datetime | None:
    """When the first sweep began that shows a regression to be gone. ``final`` is of the sweep that found it."""
    if final is not None:
        if final.retired == final.times_us.keys():
            return found_at
        finals = _one_for_each_job(finals, final.target)
    before = _usual_times_us([each for each in finals if each.started_at < found_at])
    limits_us = {measure: time_us * (1 + threshold) for measure, time_us in before.items()}
    if final is not None:
        # A case must win back half of its loss at least, or noise would close what was just over the threshold.
        limits_us = {
            measure: min(limits_us[measure], (before[measure] + time_us) / 2)
            for measure, time_us in final.times_us.items()
            if time_us > limits_us.get(measure, math.inf) and measure not in final.retired
        }
    for later in finals:
        if later.started_at <= found_at or later.command != "sweep":
            continue
        if final is not None and final.alarm != "regression" and later.what_ran == final.what_ran:
            continue  # It only stands in for a winner that failed, and nothing has been mended.
        if_missing_us = 0.0 if final is None else math.inf
        later_us = later.times_us
        if all(later_us.get(measure, if_missing_us) <= limit_us for measure, limit_us in limits_us.items()):
            return later.started_at
    return None


def _one_for_each_job(finals: Sequence[_Final], target: int) -> list[_Final]:
    """Where a job ran two toolchains on one device model, each speaks only for itself."""
    with_target = {final.job for final in finals if final.target == target}
    return [final for final in finals if final.target == target or final.job not in with_target]


def _usual_times_us(finals: Sequence[_Final]) -> dict[_Measure, float]:
    """For each case, the time to beat after these finals."""
    finals = nights.without_experiments(finals)
    usual = {}
    for measure in {measure for final in finals for measure in final.times}:
        compared = nights.to_compare([final for final in reversed(finals) if measure in final.times])
        times = [final.times[measure] for final in compared]
        position, _ = nights.usual_time(times, threshold=0.0)
        usual[measure] = times[position].timing.time_us
    return usual


def _time_of(row: Any) -> CaseTime:
    timing = Timing(row.time_us, row.spread_us, row.samples, row.timer)
    return CaseTime(search=0, timing=timing, controls_us=tuple(json.loads(row.controls_us)))


def _finals(connection: sa.Connection, tag: str, subjects: Collection[Subject]) -> dict[Subject, list[_Final]]:
    """The whole history of each subject, the oldest first."""
    times = t.winner_times.c
    winner, search, version, job = t.winners.c, t.searches.c, t.versions.c, t.jobs.c
    query = sa.select(
        *(winner.id, winner.job_id, winner.version_id, winner.key, winner.config, winner.alarm),
        *(search.workload, search.given, search.params, search.inputs, search.timer.label("job_timer")),
        *(job.command, job.started_at, version.kernel, version.target_id, t.targets.c.device),
        *(times.time_us, times.spread_us, times.samples, times.timer, times.controls_us),
    )
    joined = t.winners.join(t.versions).join(t.targets).join(t.winner_times).join(t.jobs, job.id == winner.job_id)
    query = query.select_from(joined.join(t.searches, search.id == times.search_id))
    retired = cases.retired(connection)
    found: dict[Subject, list[_Final]] = defaultdict(list)
    for kernel in {kernel for kernel, _, _ in subjects}:
        keys = [key for name, key, _ in subjects if name == kernel]
        of_keys = query.where(winner.tag == clean(tag), is_of_kernel(t.winners, kernel), is_of_keys(t.winners, keys))
        rows = connection.execute(of_keys.order_by(job.started_at, winner.id))
        for _, group in itertools.groupby(rows, key=lambda row: row.id):
            first, *others = group
            of_job = (first.job_id, first.command, first.started_at, first.target_id)
            final = _Final(*of_job, version=first.version_id, config=first.config, alarm=first.alarm)
            for row in (first, *others):
                measure = (row.workload, row.params, row.inputs, row.job_timer)
                final.times[measure] = _time_of(row)
                if Case(row.workload, Fields.parse(row.given)) in retired:
                    final.retired.add(measure)
            found[first.kernel, Key.parse(first.key), first.device].append(final)
    return found


def _times_of_operations(
    connection: sa.Connection, tag: str, subjects: Collection[Subject]
) -> dict[Subject, list[_Final]]:
    """As ``_finals``, for the subjects that are whole operations."""
    if not subjects or not operations.have_tables(connection):
        return {}
    operation, job = t.operations.c, t.jobs.c
    names = {name for name, _, _ in subjects}
    stored = connection.scalars(sa.select(operation.workload).where(operation.tag == clean(tag)).distinct())
    workloads = [workload for workload in stored if shown_name(workload) in names]
    query = sa.select(t.operations, job.command, job.started_at, t.targets.c.device)
    query = query.select_from(t.operations.join(t.jobs).join(t.targets))
    query = query.where(operation.tag == clean(tag), operation.workload.in_(workloads))
    retired = cases.retired(connection)
    found = defaultdict(list)
    for row in connection.execute(query.order_by(job.started_at, operation.id)):
        case = Case(row.workload, Fields.parse(row.given))
        subject = (shown_name(case.workload), case.params, row.device)
        if subject in subjects:
            measure = (row.workload, row.params, row.inputs, row.job_timer)
            of_job = (row.job_id, row.command, row.started_at, row.target_id)
            final = _Final(*of_job, version=(row.function, row.target_id), config="", alarm=row.alarm)
            final.times[measure] = _time_of(row)
            if case in retired:
                final.retired.add(measure)
            found[subject].append(final)
    return found
