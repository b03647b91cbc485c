"""A gate's verdicts, and their summary for a pull request."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from tunefleet.findings import Finding
from tunefleet.model import Config, Key, Record, Target
from tunefleet.reports.markdown import code, table_lines
from tunefleet.wording import count, micros, short_key

# The most urgent first.
VERDICTS = (
    "regression",
    "failed",  # No config is valid.
    "not judged",  # The device was slow or noisy, the inputs changed, or the job ended before the key had a winner.
    "faster",
    "same",  # within the threshold
    "new",  # The tag has no time for this key.
    "unchanged",  # It was not measured.
)
# With these, the summary fits a comment on GitHub, which may have 65,536 characters.
_KEYS_SHOWN = 25
_FINDINGS_SHOWN = 15


@dataclass(frozen=True)
class Verdict(Record):
    """What a gate says of one kernel, key and target. Of several cases, the times are of the one that fared worst."""

    kernel: str
    key: Key
    target: Target
    verdict: str  # one of VERDICTS
    before_us: float | None = None  # the time to beat
    time_us: float | None = None
    config: Config | None = None  # what would win with today's code
    detail: str = ""
    verified: bool | None = None  # `config` was checked against a reference. None if nothing was measured.

    @property
    def change(self) -> float | None:
        """How much longer it takes, as a fraction."""
        return self.time_us / self.before_us - 1 if self.time_us and self.before_us else None


def by_urgency(verdicts: Sequence[Verdict]) -> list[Verdict]:
    def order(each: Verdict) -> tuple[int, float, str, str]:
        return VERDICTS.index(each.verdict), -abs(each.change or 0), each.kernel, each.key.text

    return sorted(verdicts, key=order)


def markdown(against: str, verdicts: Sequence[Verdict], others: Sequence[Finding], *, passed: bool) -> str:
    """``others`` are the findings that no verdict tells of. It names no job or date, so a retry prints the same."""
    counts = collections.Counter(each.verdict for each in verdicts)
    tally = "; ".join(f"{verdict}: {counts[verdict]:,}" for verdict in VERDICTS if counts[verdict])
    outcome = "passed" if passed else "failed"
    if passed and counts["not judged"]:
        outcome += f", with {count(counts['not judged'], 'key')} not judged"
    lines = [f"## tunefleet gate against {code(against)}: {outcome}", ""]
    lines.append(f"{count(len(verdicts), 'key')}. {tally.capitalize()}." if verdicts else "No key was judged.")
    if any(each.kind == "broken" for each in others):
        lines += ["", "**A workload is broken or gives a wrong result**, so its kernels were not judged on it."]
    judged = [each for each in verdicts if each.verdict != "unchanged"]
    if judged:
        headers = ("Verdict", "Kernel", "Key", "Device", "Before", "Now", "Change", "Config", "Detail")
        lines += ["", *table_lines(headers, map(_row, judged[:_KEYS_SHOWN])), *_left_out(len(judged) - _KEYS_SHOWN)]
    if unverified := sum(each.verified is False for each in verdicts):
        lines += ["", f"{count(unverified, 'key')} had no reference. An edit that makes every config wrong would pass."]
    if others:
        rows = (
            [
                _marked(each.kind.replace("_", " ")),
                *map(code, (each.kernel, short_key(each.key), each.device, each.message)),
            ]
            for each in others[:_FINDINGS_SHOWN]
        )
        lines += ["", "Whole operations, and other findings:"]
        lines += ["", *table_lines(("What", "Where", "Key or case", "Device", "Detail"), rows)]
        lines += _left_out(len(others) - _FINDINGS_SHOWN)
    return "\n".join(lines) + "\n"


def _marked(word: str) -> str:
    """In bold if it fails the gate."""
    return f"**{word}**" if word in ("regression", "failed", "broken") else word


def _row(each: Verdict) -> list[str]:
    return [
        _marked(each.verdict),
        *map(code, (each.kernel, short_key(each.key), each.target.device)),
        micros(each.before_us),
        micros(each.time_us),
        "" if each.change is None else f"{each.change:+.1%}",
        code(each.config or ""),
        code(each.detail),
    ]


def _left_out(number: int) -> list[str]:
    return ["", f"And {number:,} more: see `--json`."] if number > 0 else []
