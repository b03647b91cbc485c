"""Gathers what a report shows, as plain data."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefleet.db import cases, jobs, operations, prunes, regressions, summaries, winners
from tunefleet.db import history as history_rows
from tunefleet.db.database import now, shown_time
from tunefleet.db.versions import Shelf
from tunefleet.findings import Finding, by_urgency
from tunefleet.labels import key_labels
from tunefleet.model import Answer, Config, Key, geomean, key_family, key_position
from tunefleet.reports import attention, retention, shares
from tunefleet.reports.events import Event, recent
from tunefleet.wording import cause_of, one_line, short_config, short_key

_HISTORY_LENGTH = 30  # how many of each key's finals the page charts

Row = dict[str, Any]  # The page's scripts read these by their field names.


@dataclass
class Overview:
    """All that a report shows. ``gather`` fills it, and ``rendering`` reads it."""

    tag: str
    written_at: str
    runs: list[jobs.Job]  # the latest run of each sweep file and workload
    attention: list[Finding]
    nights: dict[int, str]  # when each job began, by its id
    regressions: list[regressions.Regression]  # those that are open
    events: list[Event]
    shares: list[shares.Share] = field(default_factory=list)
    winners: list[Row] = field(default_factory=list)
    operations: list[Row] = field(default_factory=list)  # one for each case that is timed whole, and device model
    groups: list[Row] = field(default_factory=list)  # one for each kernel and device model
    failures: list[Row] = field(default_factory=list)  # one for each kernel, device model and cause
    hours: list[Row] = field(default_factory=list)  # the time on devices, for each day and device model


def _rounded(value: float | None) -> float | None:
    """To four significant digits, which keeps the page small."""
    return None if value is None else float(f"{value:.4g}")


def _progress(trials: Sequence[Any]) -> list[tuple[float | None, float | None]]:
    """Points of (seconds of compiling and measuring, best time so far), at each improvement and at the last trial."""
    points: list[tuple[float | None, float | None]] = []
    spent_s = 0.0
    best_us = math.inf
    for trial in trials:
        spent_s += trial.device_s + (trial.compile_s or 0.0)
        time_us = trial.time_us or math.inf
        if time_us < best_us or (trial is trials[-1] and points):
            best_us = min(best_us, time_us)
            points.append((_rounded(spent_s), _rounded(best_us)))
    return points


def _parameter_slowdowns(trials: Sequence[Any]) -> dict[str, float]:
    """For each parameter, how much slower its other values are than its best, each with its own best config."""
    fastest: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for trial in sorted((trial for trial in trials if trial.time_us), key=lambda trial: trial.time_us):
        for name, value in Config.parse(trial.config).items():
            fastest[name].setdefault(repr(value), trial.time_us)
    ranked = {name: list(times.values()) for name, times in fastest.items() if len(times) > 1}
    return {name: geomean(others) / best for name, (best, *others) in ranked.items()}


def _rate(answer: Answer) -> str:
    if answer.tflops:
        return f"{answer.tflops:.4g} TFLOP/s"
    return f"{answer.gbps:.4g} GB/s" if answer.gbps else ""


def _speedup(other_us: float | None, time_us: float) -> float | None:
    return None if other_us is None else _rounded(other_us / time_us)


def _winner_row(stored: winners.StoredWinner, history: Sequence[winners.StoredWinner]) -> Row:
    answer = stored.answer()
    earlier = [past for past in history if past.id != stored.id and past.created_at <= stored.created_at]
    notes = answer.flags if answer.verified else ("unverified", *answer.flags)
    return dict(
        kernel=stored.kernel,
        device=stored.target.device,
        arch=stored.target.arch,
        key=short_key(stored.key),
        config=short_config(answer.config),
        time_us=_rounded(stored.time_us),
        timer=answer.timer,
        rate=_rate(answer),
        baseline=_speedup(answer.baseline_us, stored.time_us),
        default=_speedup(answer.default_us, stored.time_us),
        change=_rounded(stored.time_us / earlier[-1].time_us - 1) if earlier else None,
        replaced=stored.reason not in ("new", "kept"),
        notes="; ".join(notes),
        edges=tuple(edge for edge in stored.winner.edges if edge.endswith(("(largest)", "(smallest)"))),
        history=[(past.job, _rounded(past.time_us), past.reason, past.winner.alarm) for past in history],
        progress=[],  # `_add_group` fills this in.
    )


def _count_failures(failures: dict[tuple[str, str], Row], trials: Sequence[Any], head: winners.Head) -> None:
    """Adds failed trials to the rows in ``failures``, by status and cause. The first of each is the row's example."""
    for trial in trials:
        if trial.status == "ok":
            continue
        cause = (trial.status, cause_of(trial.message))
        if cause not in failures:
            failures[cause] = dict(
                kernel=head.kernel,
                device=head.target.device,
                arch=head.target.arch,
                status=trial.status,
                count=0,
                message=one_line(trial.message),
                config=short_config(Config.parse(trial.config)),
                trial=trial.id,
            )
        failures[cause]["count"] += 1


def _group_row(head: winners.Head, rows: Sequence[Row], slowdowns: dict[str, list[float]]) -> Row:
    """Sums up one kernel on one device model, from its winners' rows and each parameter's slowdown on each key."""
    speedups = [row["baseline"] for row in rows if row["baseline"]]
    costs = [(name, _rounded(geomean(by_key) - 1)) for name, by_key in slowdowns.items()]
    return dict(
        kernel=head.kernel,
        device=head.target.device,
        arch=head.target.arch,
        keys=len(rows),
        baseline=_rounded(geomean(speedups)) if speedups else None,
        parameters=sorted(costs, key=lambda pair: -(pair[1] or 0)),
        toolchain=str(head.target.toolchain),
    )


def _add_group(overview: Overview, connection: Any, *, head: winners.Head, finals: list[winners.StoredWinner]) -> None:
    """Adds the rows of one kernel on one device model. ``finals`` is the kernel's history on all device models."""
    history = collections.defaultdict(list)
    for stored in finals:
        if stored.target.device == head.target.device:
            history[stored.key].append(stored)
    current = winners.find_winners(connection, overview.tag, version=head.version)
    current.sort(key=lambda stored: (key_family(stored.key), key_position(stored.key)))
    # By the search of each key's first case, which is the one whose times are shown.
    rows = {stored.winner.times[0].search: _winner_row(stored, history[stored.key]) for stored in current}
    labels = key_labels(stored.key for stored in current) if current else {}
    for stored in current:
        rows[stored.winner.times[0].search]["label"] = labels[stored.key]
    slowdowns = collections.defaultdict(list)
    failures: dict[tuple[str, str], Row] = {}
    for search, trials in summaries.trials_by_search(connection, head.version):
        if search in rows:
            rows[search]["progress"] = _progress(trials)
            for name, slowdown in _parameter_slowdowns(trials).items():
                slowdowns[name].append(slowdown)
        _count_failures(failures, trials, head)
    overview.winners += rows.values()
    overview.failures += failures.values()
    overview.groups.append(_group_row(head, list(rows.values()), slowdowns))


def _operation_row(history: Sequence[operations.StoredOperation]) -> Row:
    """``history`` has one case's latest times on one device model, the oldest first."""
    *earlier, last = history
    shown = last.time.shown()
    same_method = earlier and earlier[-1].time.timing.timer == shown.timer
    return dict(
        workload=shown.workload,
        case=short_key(shown.case),
        kernels=list(dict.fromkeys(part.kernel for part in last.time.parts)),
        device=shown.target.device,
        time_us=_rounded(shown.time_us),
        timer=shown.timer,
        baseline_us=_rounded(shown.baseline_us),
        baseline=_speedup(shown.baseline_us, shown.time_us),
        default=_speedup(shown.default_us, shown.time_us),
        change=_rounded(shown.time_us / earlier[-1].time.timing.time_us - 1) if same_method else None,
        notes="" if last.current else "a winner has changed since it was timed",
    )


def _operation_rows(connection: Any, tag: str, devices: set[str]) -> list[Row]:
    retired = cases.retired(connection)
    by_case = collections.defaultdict(list)
    for stored in operations.history(connection, tag, latest=2):
        time = stored.time
        if time.target.device in devices and time.case not in retired:
            by_case[time.case.workload, time.target.device, key_family(time.params), time.params].append(stored)
    in_order = sorted(by_case, key=lambda each: (*each[:-1], key_position(each[-1])))
    return [_operation_row(by_case[each]) for each in in_order]


def gather(connection: Any, tag: str, arch: str | None) -> Overview:
    """Reads the overview of one tag, for the device models that ``arch`` names or for all."""
    listed = [job for job in jobs.list_jobs(connection) if job.tag == tag]
    targets = summaries.version_targets(connection)
    devices = {target.device for target in targets.values() if arch is None or target.matches(arch)}
    runs = attention.latest_runs(listed)
    still_open = regressions.still_open(connection, tag)
    uncovered = (finding for each in Shelf(connection, tag).lineages() for finding in retention.findings(each))
    findings = by_urgency([*attention.gather(connection, runs, still_open), *uncovered])
    events = recent(connection, tag, listed)
    if arch:
        still_open = [each for each in still_open if each.device in devices]
        shown = [target for target in targets.values() if target.device in devices]
        events = [each for each in events if not each.device or any(target.matches(each.device) for target in shown)]
        findings = [finding for finding in findings if not finding.device or finding.device in devices]
    overview = Overview(
        tag=tag,
        written_at=shown_time(now()),
        runs=runs,
        attention=findings,
        nights={job.id: job.started_at for job in listed},
        regressions=still_open,
        events=events,
    )

    heads = [head for head in winners.heads(connection, tag) if head.target.device in devices]
    for kernel in dict.fromkeys(head.kernel for head in heads):
        keys = history_rows.keys_with_finals(connection, tag, kernel, Key())
        finals = history_rows.latest_finals(connection, tag, kernel, keys, count=_HISTORY_LENGTH)
        for head in heads:
            if head.kernel == kernel:
                _add_group(overview, connection, head=head, finals=finals)
    overview.shares = shares.gather(connection, tag, heads)
    overview.failures.sort(key=lambda row: -row["count"])
    overview.operations = _operation_rows(connection, tag, devices)

    seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
    horizon = prunes.horizon(connection)
    last_pruned_day = "" if horizon is None else horizon.date().isoformat()
    for job, version, spent_s in summaries.device_seconds(connection, tag):
        device = targets[version].device
        day = overview.nights[job].partition("T")[0]
        if device in devices and day > last_pruned_day:
            seconds[day, device] += spent_s
    overview.hours = [
        dict(day=day, device=device, hours=total_s / 3600) for (day, device), total_s in sorted(seconds.items())
    ]
    return overview
