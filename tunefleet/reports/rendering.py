"""A report as one page that needs no network, and as Markdown. Names and messages stay text in both."""

from __future__ import annotations

import base64
import collections
import hashlib
import importlib.resources
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tunefleet.model import VERSION
from tunefleet.reports.overview import Overview
from tunefleet.wording import count, duration, micros, short_key

_MARKDOWN_ROWS = 20
_KINDS = {
    "regression": "regression",
    "newly_wrong": "newly wrong config",
    "unavailable": "missing device",
    "mistake": "broken case",
    "broken": "broken case",
    "failed": "key with no valid config",
    "unanswered": "unanswered case",
    "cut_off": "unfinished job",
    "slow_device": "slow device",
    "skipped": "skipped miss",
    "unfinished": "unfinished search",
}


def headline(overview: Overview) -> str:
    counts = collections.Counter(_KINDS[finding.kind] for finding in overview.attention)
    return "; ".join(f"{kind}: {number:,}" for kind, number in counts.items()) or "Nothing needs attention."


def _run_lines(overview: Overview) -> list[str]:
    return [
        f"Job {job.id}, {job.command} {job.subject}, began {job.started_at} and took {duration(job.duration_s)}: "
        f"{count(job.measured, 'trial')} measured, {job.reused:,} reused."
        for job in sorted(overview.runs, key=lambda job: -job.id)[:3]
    ]


def _attention_rows(overview: Overview) -> list[dict[str, Any]]:
    return [
        dict(
            kind=f.kind, label=_KINDS[f.kind], kernel=f.kernel, key=short_key(f.key), device=f.device, message=f.message
        )
        for f in overview.attention
    ]


def page(overview: Overview) -> str:
    import jinja2
    from plotly.offline import get_plotlyjs

    files = importlib.resources.files("tunefleet.reports") / "page"
    scripts = [get_plotlyjs(), *((files / name).read_text("utf-8") for name in ("table.js", "charts.js", "report.js"))]
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    data = {name: getattr(overview, name) for name in ("nights", "winners", "groups", "failures", "hours")}
    environment = jinja2.Environment(autoescape=True)
    environment.policies["json.dumps_function"] = lambda value, **_: json.dumps(value, separators=(",", ":"))
    return environment.from_string((files / "report.html").read_text("utf-8")).render(
        overview=overview,
        headline=headline(overview),
        runs=_run_lines(overview),
        version=VERSION,
        data={**data, "attention": _attention_rows(overview)},
        style=(files / "report.css").read_text("utf-8"),
        scripts=scripts,
        script_sources=" ".join(f"'sha256-{digest}'" for digest in digests),
    )


def _code(value: Any) -> str:
    """In a code span nothing is markup, a link or a mention."""
    text = " ".join(str(value).split())[:300].replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else text and f"`{text}`"


def _table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    listed = list(rows)
    lines = ["| " + " | ".join(row) + " |" for row in (headers, ["---"] * len(headers), *listed[:_MARKDOWN_ROWS])]
    more = ["", f"And {len(listed) - _MARKDOWN_ROWS:,} more on the page."] * (len(listed) > _MARKDOWN_ROWS)
    return ["", f"### {title}", "", *lines, *more] if listed else []


def markdown(overview: Overview) -> str:
    def named(row: dict[str, Any], *names: str) -> list[str]:
        return [_code(row[name]) for name in names]

    total_s = 3600 * sum(row["hours"] for row in overview.hours)
    lines = ["## tunefleet report", "", f"**{headline(overview)}**", ""]
    lines += [f"- {_code(line)}" for line in _run_lines(overview)]
    lines.append(f"- {count(len(overview.winners), 'winner')}, from {duration(total_s)} on devices in all.")
    lines += _table(
        "Needs attention",
        ("What", "Kernel", "Key", "Device", "Detail"),
        ([row["label"], *named(row, "kernel", "key", "device", "message")] for row in _attention_rows(overview)),
    )
    latest = {job.id for job in overview.runs}
    lines += _table(
        "Changed winners",
        ("Kernel", "Key", "Device", "Config", "Time"),
        (
            [*named(row, "kernel", "key", "device", "config"), micros(row["time_us"])]
            for row in overview.winners
            if row["replaced"] and row["history"][-1][0] in latest
        ),
    )
    lines += _table(
        "Winners",
        ("Kernel", "Device", "Keys", "Speed over the baseline"),
        (
            [*named(row, "kernel", "device"), f"{row['keys']:,}", f"{row['baseline']:.2f}×" if row["baseline"] else ""]
            for row in overview.groups
        ),
    )
    return "\n".join(lines) + "\n"
