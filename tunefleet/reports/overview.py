"""Gathers what a report shows, as plain data."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefleet.db import jobs, summaries, winners
from tunefleet.db.database import now, shown_time
from tunefleet.findings import Finding
from tunefleet.model import Config, geomean, key_family, key_position
from tunefleet.reports import attention
from tunefleet.wording import cause_of, short_key

_NIGHTS = 30

Row = dict[str, Any]


@dataclass
class Overview:
    tag: str
    written_at: str
    runs: list[jobs.Job]
    attention: list[Finding]
    nights: dict[int, str]  # when each job began
    winners: list[Row] = field(default_factory=list)
    groups: list[Row] = field(default_factory=list)  # one for each kernel and device model
    failures: list[Row] = field(default_factory=list)
    hours: list[Row] = field(default_factory=list)


def _short(value: float | None) -> float | None:
    return value and float(f"{value:.4g}")


def _progress(trials: Sequence[Any]) -> list[tuple[float | None, float | None]]:
    """The best time so far against the seconds of compiling and measuring, at each record and at the end."""
    points: list[tuple[float | None, float | None]] = []
    spent_s, best_us = 0.0, math.inf
    for trial in trials:
        spent_s += trial.device_s + (trial.compile_s or 0.0)
        if (trial.time_us or math.inf) < best_us or (trial is trials[-1] and points):
            best_us = min(best_us, trial.time_us or math.inf)
            points.append((_short(spent_s), _short(best_us)))
    return points


def _regrets(trials: Sequence[Any]) -> dict[str, float]:
    """For each parameter, how much slower its other values are than its best, each with its own best config."""
    fastest: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for trial in sorted((trial for trial in trials if trial.time_us), key=lambda trial: trial.time_us):
        for name, value in Config.parse(trial.config).items():
            fastest[name].setdefault(repr(value), trial.time_us)
    ranked = {name: list(times.values()) for name, times in fastest.items() if len(times) > 1}
    return {name: geomean(others) / best for name, (best, *others) in ranked.items()}


def _winner_row(stored: winners.StoredWinner, history: Sequence[winners.StoredWinner]) -> Row:
    answer, first = stored.answer(), stored.winner.times[0]
    earlier = [w for w in history if w.id != stored.id and w.created_at <= stored.created_at]
    time_us = first.timing.time_us
    return dict(
        kernel=stored.kernel,
        device=stored.target.device,
        arch=stored.target.arch,
        key=short_key(stored.key),
        config=str(answer.config),
        time_us=_short(time_us),
        timer=answer.timer,
        rate=f"{answer.tflops:.4g} TFLOP/s" if answer.tflops else f"{answer.gbps:.4g} GB/s" if answer.gbps else "",
        baseline=_short(answer.baseline_us and answer.baseline_us / time_us),
        default=_short(answer.default_us and answer.default_us / time_us),
        change=_short(time_us / earlier[-1].winner.times[0].timing.time_us - 1) if earlier else None,
        replaced=stored.reason not in ("new", "kept"),
        notes="; ".join([*["unverified"] * (not answer.verified), *answer.flags]),
        edges=stored.winner.edges,
        history=[(w.job, _short(w.winner.times[0].timing.time_us), w.reason, w.winner.alarm) for w in history],
        progress=[],
    )


def _add_section(overview: Overview, connection: Any, head: winners.Head, finals: list[winners.StoredWinner]) -> None:
    history = collections.defaultdict(list)
    for stored in (stored for stored in finals if stored.target.device == head.target.device):
        history[stored.key].append(stored)
    current = winners.find_winners(connection, overview.tag, version=head.version)
    current.sort(key=lambda stored: (key_family(stored.key), key_position(stored.key)))
    rows = {stored.winner.times[0].search: _winner_row(stored, history[stored.key]) for stored in current}
    about = dict(kernel=head.kernel, device=head.target.device, arch=head.target.arch)
    regrets = collections.defaultdict(list)
    failures: dict[tuple[str, str], Row] = {}
    for search, trials in summaries.trials_by_search(connection, head.version):
        if search in rows:
            rows[search]["progress"] = _progress(trials)
            for name, regret in _regrets(trials).items():
                regrets[name].append(regret)
        for trial in (trial for trial in trials if trial.status != "ok"):
            cause = (trial.status, cause_of(trial.message))
            if cause not in failures:
                example = dict(message=trial.message[:600], config=str(Config.parse(trial.config)), trial=trial.id)
                failures[cause] = dict(about, status=trial.status, count=0, **example)
            failures[cause]["count"] += 1
    speeds = [row["baseline"] for row in rows.values() if row["baseline"]]
    matters = sorted(((name, _short(geomean(each) - 1)) for name, each in regrets.items()), key=lambda p: -(p[1] or 0))
    overview.winners += rows.values()
    overview.failures += failures.values()
    overview.groups.append(dict(about, keys=len(rows), baseline=_short(geomean(speeds)) if speeds else None))
    overview.groups[-1].update(parameters=matters, toolchain=str(head.target.toolchain))


def gather(connection: Any, tag: str, arch: str | None) -> Overview:
    listed = [job for job in jobs.list_jobs(connection) if job.tag == tag]
    targets = summaries.version_targets(connection)
    wanted = {target.device for target in targets.values() if arch is None or target.matches(arch)}
    runs = attention.latest_runs(listed)
    found = [finding for finding in attention.gather(connection, runs) if finding.device in {"", *wanted} or not arch]
    overview = Overview(tag, shown_time(now()), runs, found, {job.id: job.started_at for job in listed})
    heads = [head for head in winners.heads(connection, tag) if head.target.device in wanted]
    for kernel in dict.fromkeys(head.kernel for head in heads):
        finals = winners.find_winners(connection, tag, kernel, current=False, latest=_NIGHTS)
        for head in (head for head in heads if head.kernel == kernel):
            _add_section(overview, connection, head, finals)
    overview.failures.sort(key=lambda row: -row["count"])
    seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
    for job, version, total_s in summaries.device_seconds(connection, tag):
        if targets[version].device in wanted:
            seconds[overview.nights[job][:10], targets[version].device] += total_s
    overview.hours = [dict(day=day, device=device, hours=s / 3600) for (day, device), s in sorted(seconds.items())]
    return overview
