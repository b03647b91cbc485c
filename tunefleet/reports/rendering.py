"""Renders a report as one HTML page that needs no network, and as Markdown. Both escape all names and messages."""

from __future__ import annotations

import base64
import collections
import hashlib
import importlib.resources
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from tunefleet.labels import short_names
from tunefleet.model import VERSION, jsonable
from tunefleet.reports.markdown import code, table_lines
from tunefleet.reports.overview import Overview
from tunefleet.wording import compared, count, duration, micros, short_key

_MARKDOWN_ROWS = 20
_RUNS_SHOWN = 3
_PROGRAMS_SHOWN = 3
# What a report calls each kind of finding.
_LABELS = {
    "regression": "regression",
    "newly_wrong": "newly wrong config",
    "unavailable": "missing device",
    "mistake": "broken case",
    "broken": "broken case",
    "failed": "key with no valid config",
    "suspect": "suspect config",
    "caveat": "caveat",
    "unanswered": "unanswered case",
    "cut_off": "unfinished job",
    "uncovered": "version with fewer keys",
    "slow_device": "slow device",
    "skipped": "skipped item",
    "unfinished": "unfinished search",
}


def headline(overview: Overview) -> str:
    """How many findings there are of each kind."""
    counts = collections.Counter(_LABELS[finding.kind] for finding in overview.attention)
    return "; ".join(f"{kind}: {number:,}" for kind, number in counts.items()) or "Nothing needs attention."


def _run_lines(overview: Overview) -> list[str]:
    return [
        f"Job {job.id}, {job.command} {job.subject}, began {job.started_at} and took {duration(job.duration_s)}: "
        f"{count(job.measured, 'trial')} measured, {job.reused:,} reused."
        for job in sorted(overview.runs, key=lambda job: -job.id)[:_RUNS_SHOWN]
    ]


def _attention_rows(overview: Overview) -> list[dict[str, Any]]:
    since = {each.finding: f", open since job {each.job} of {each.since[:10]}" for each in overview.regressions}
    return [
        dict(
            kind=finding.kind,
            label=_LABELS[finding.kind] + since.get(finding, ""),
            kernel=finding.kernel,
            key=short_key(finding.key),
            device=finding.device,
            message=finding.message,
        )
        for finding in overview.attention
    ]


def _event_rows(overview: Overview) -> list[dict[str, Any]]:
    return [{**event.to_json(), "key": short_key(event.key), "day": event.created_at[:10]} for event in overview.events]


def _short_names(overview: Overview) -> dict[str, str]:
    """Of every kernel that has winners. A finding may be about a workload instead, whose name stays whole."""
    return short_names(row["kernel"] for row in overview.groups)


def page(overview: Overview) -> str:
    import jinja2
    from plotly.offline import get_plotlyjs

    files = importlib.resources.files("tunefleet.reports") / "page"
    scripts = [get_plotlyjs(), *((files / name).read_text("utf-8") for name in ("table.js", "charts.js", "report.js"))]
    # The page's content security policy lets only the scripts with these hashes run.
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    data = {
        name: getattr(overview, name) for name in ("nights", "winners", "operations", "groups", "failures", "hours")
    }
    data |= {"shares": jsonable(overview.shares), "names": _short_names(overview)}
    environment = jinja2.Environment(autoescape=True)
    # Compact JSON keeps a large page small.
    environment.policies["json.dumps_function"] = lambda value, **_: json.dumps(value, separators=(",", ":"))
    return environment.from_string((files / "report.html").read_text("utf-8")).render(
        overview=overview,
        headline=headline(overview),
        runs=_run_lines(overview),
        version=VERSION,
        data={**data, "attention": _attention_rows(overview), "events": _event_rows(overview)},
        style=(files / "report.css").read_text("utf-8"),
        scripts=scripts,
        script_sources=" ".join(f"'sha256-{digest}'" for digest in digests),
    )


def _table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """The lines of a Markdown section with the first rows and no empty column, or no lines if there are no rows."""
    listed = list(rows)
    if not listed:
        return []
    lines = ["", f"### {title}", ""]
    columns = [column for column in zip(headers, *listed[:_MARKDOWN_ROWS], strict=True) if any(column[1:])]
    header_row, *shown = zip(*columns, strict=True)
    lines += table_lines(header_row, shown)
    if len(listed) > _MARKDOWN_ROWS:
        lines += ["", f"And {len(listed) - _MARKDOWN_ROWS:,} more on the page."]
    return lines


def _code_cells(row: dict[str, Any], *names: str) -> list[str]:
    return [code(row[name]) for name in names]


def _share_lines(overview: Overview, names: dict[str, str]) -> list[str]:
    lines = []
    grouped = itertools.groupby(overview.shares, key=lambda each: (each.program, each.device))
    programs = {where: list(kernels) for where, kernels in grouped}
    for (program, device), kernels in itertools.islice(programs.items(), _PROGRAMS_SHOWN):
        rows = (
            [
                code(names[each.kernel]),
                f"{each.calls:,.0f}",
                micros(each.time_us),
                f"{each.share:.1%}",
                _saved(each.saved_us),
            ]
            for each in kernels
        )
        title = f"Time in {code(program)} on {code(device)}"
        lines += _table(title, ("Kernel", "Calls", "Time", "Share", "Saved against untuned"), rows)
    if len(programs) > _PROGRAMS_SHOWN:
        lines += ["", f"The page has such figures for {len(programs) - _PROGRAMS_SHOWN:,} more."]
    return lines


def _saved(time_us: float | None) -> str:
    return "" if time_us is None else micros(time_us) if time_us > 0 else "nothing"


def _change(change: float | None) -> str:
    return "" if change is None else f"{abs(change):.1%} {'slower' if change > 0 else 'faster'}"


def _last_job(winner_row: dict[str, Any]) -> int:
    job, _time_us, _reason, _alarm = winner_row["history"][-1]
    return int(job)


def markdown(overview: Overview) -> str:
    """A short summary, for a chat message or a CI job's page."""
    names = _short_names(overview)
    total_s = 3600 * sum(row["hours"] for row in overview.hours)
    lines = ["## tunefleet report", "", f"**{headline(overview)}**", ""]
    lines += [f"- {code(line)}" for line in _run_lines(overview)]
    lines.append(f"- {count(len(overview.winners), 'winner')}, from {duration(total_s)} on devices in all.")
    lines += _table(
        "Needs attention",
        ("What", "Kernel", "Key", "Device", "Detail"),
        ([row["label"], *_code_cells(row, "kernel", "key", "device", "message")] for row in _attention_rows(overview)),
    )
    lines += _share_lines(overview, names)
    lines += _table(
        "Bans, rollbacks, upgrades and accepted regressions",
        ("When", "What", "Kernel", "Key", "Device", "Detail"),
        (
            [row["day"], row["kind"], *_code_cells(row, "kernel", "key", "device", "message")]
            for row in _event_rows(overview)
        ),
    )
    latest = {job.id for job in overview.runs}
    lines += _table(
        "Changed winners",
        ("Kernel", "Key", "Device", "Config", "Time"),
        (
            [code(names[row["kernel"]]), *_code_cells(row, "key", "device", "config"), micros(row["time_us"])]
            for row in overview.winners
            if row["replaced"] and _last_job(row) in latest
        ),
    )
    lines += _table(
        "Winners",
        ("Kernel", "Device", "Keys", "Than the baseline"),
        (
            [
                code(names[row["kernel"]]),
                code(row["device"]),
                f"{row['keys']:,}",
                compared(1, row["baseline"]),
            ]
            for row in overview.groups
        ),
    )
    lines += _table(
        "Whole operations",
        ("Workload", "Case", "Device", "Time", "Than the baseline", "Than last time"),
        (
            [
                *_code_cells(row, "workload", "case", "device"),
                micros(row["time_us"]) + (f" ({row['notes']})" if row["notes"] else ""),
                f"{compared(1, row['baseline'])} ({micros(row['baseline_us'])})" if row["baseline"] else "",
                _change(row["change"]),
            ]
            for row in overview.operations
        ),
    )
    return "\n".join(lines) + "\n"
