"""What several commands print: JSON, winners, operations, changes and failures."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tunefleet.cli.terminal import printable as printable
from tunefleet.cli.terminal import say as say
from tunefleet.cli.terminal import shortened
from tunefleet.cli.terminal import show as show
from tunefleet.cli.terminal import show_markdown as show_markdown
from tunefleet.cli.terminal import table as table
from tunefleet.errors import BadInput, NoAnswer, Unavailable
from tunefleet.findings import Finding
from tunefleet.labels import Labels, short_names
from tunefleet.model import Answer, Operation, jsonable
from tunefleet.wording import cause_of, compared, count, micros, one_line, short_config, short_key

# A command that exits with one of these prints nothing on stdout, even with --json.
EXIT_CODES_WITHOUT_JSON = (BadInput.exit_code, Unavailable.exit_code)

_CAUSES_SHOWN = 8


def show_json(value: Any) -> None:
    json.dump(jsonable(value), sys.stdout, indent=2)
    print()


@contextlib.contextmanager
def empty_without_answer(as_json: bool) -> Iterator[None]:
    """With ``as_json``, prints an empty list if the block raises ``NoAnswer``, so that stdout is still valid JSON."""
    try:
        yield
    except NoAnswer:
        if as_json:
            show_json([])
        raise


def short_fingerprint(fingerprint: str) -> str:
    """The first six digits of a fingerprint's hash, which follow a two-character prefix."""
    return fingerprint[2:8]


def heading(*parts: str | None) -> None:
    """Prints the parts that are not empty, on one line."""
    if any(parts):
        show(", ".join(filter(None, parts)))


def only(values: Iterable[Any]) -> Any:
    """The value that they all have, which belongs in a heading and not in a column. None if they differ."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def _time_and_spread(answer: Answer) -> str:
    if answer.time_us and answer.spread_us is not None:
        return f"{micros(answer.time_us)} ±{answer.spread_us / answer.time_us:.1%}"
    return micros(answer.time_us)


def device_name(row: Any) -> str:
    return f"{row.target.device} ({row.target.arch})"


def _remarks(answer: Answer) -> list[str]:
    remarks = [] if answer.match == "exact" else [answer.match]
    return [*remarks, *([] if answer.verified else ["unverified"]), *answer.flags]


def show_answers(answers: Sequence[Answer], explain: bool = False) -> None:
    """Prints answers as one table. What they all have in common goes on a line above it, and not in a column."""
    if not answers:
        return
    labels = Labels(answers)
    device = only(map(device_name, answers))
    timer = only(answer.timer for answer in answers)
    shared_remarks = [each for each in _remarks(answers[0]) if all(each in _remarks(other) for other in answers)]
    kernel = labels.kernel(answers[0]) if labels.is_one_kernel else ""
    heading(f"{kernel} {labels.shared}".strip(), device, timer and f"timer: {timer}", *shared_remarks)
    rows = [
        (
            "" if kernel else labels.kernel(answer),
            "" if device else device_name(answer),
            labels.key(answer),
            short_config(answer.config),
            _time_and_spread(answer),
            f"{answer.tflops:.4g}" if answer.tflops else None,
            f"{answer.gbps:.4g}" if answer.gbps and not answer.tflops else None,
            compared(answer.time_us, answer.baseline_us),
            "" if timer else answer.timer,
            "; ".join(each for each in _remarks(answer) if each not in shared_remarks),
        )
        for answer in answers
    ]
    numbers = ("time", "TFLOP/s", "GB/s", "than baseline")
    table(("kernel", "device", "key", "config", *numbers, "timer", "note"), rows, right=numbers)
    for answer in answers:
        if explain or answer.match == "default":
            show(f"{labels.key(answer) or labels.kernel(answer)}: {answer.why}")


def operation_line(operation: Operation, *, with_device: bool = False) -> str:
    """The time of a whole workload with its winners, and how that compares with the other times of its round."""
    words = [operation.workload, str(operation.case), f"on {operation.target.device}" if with_device else ""]
    line = f"{' '.join(filter(None, words))} as a whole: {micros(operation.time_us)} ({operation.timer})"
    for name, other_us in (("with the default configs", operation.default_us), ("the baseline", operation.baseline_us)):
        if other_us:
            line += f", {compared(operation.time_us, other_us)} than {name} ({micros(other_us)})"
    return line


def show_operations(answers: Sequence[Answer]) -> None:
    """Prints a line for each whole operation that was timed with one of these winners."""
    several_devices = len({answer.target.device for answer in answers}) > 1
    for operation in dict.fromkeys(operation for answer in answers for operation in answer.operations):
        show(operation_line(operation, with_device=several_devices))


def show_changes(changes: Sequence[Any], tell: Callable[[str], None]) -> None:
    """Prints a line for each winner that was replaced or withdrawn."""
    names = short_names(change.kernel for change in changes)
    for change in changes:
        gain = f", {compared(1, 1 + change.gain)}" if change.gain else ""
        where = f"{names[change.kernel]} {short_key(change.key)} on {change.target.device}"
        after = short_config(change.config) if change.config else "no winner"
        tell(f"changed: {where}: {short_config(change.before)} to {after}{gain}")


def finding_line(finding: Finding) -> str:
    """A library's kernel goes without its module."""
    is_librarys = "." in finding.kernel.partition(":")[0]
    kernel = short_names([finding.kernel])[finding.kernel] if is_librarys else finding.kernel
    return str(dataclasses.replace(finding, kernel=kernel))


def by_cause(rows: Iterable[Any]) -> list[list[Any]]:
    """Groups rows whose statuses and messages are alike. The largest group comes first."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row.status, cause_of(row.message)].append(row)
    return sorted(groups.values(), key=len, reverse=True)


def failure_lines(trials: Sequence[Any]) -> list[str]:
    """A summary of the trials that failed: a line for each of the commonest causes, with a trial to look into."""
    groups = by_cause(trial for trial in trials if trial.status != "ok")
    if not groups:
        return []
    lines = [f"{count(sum(map(len, groups)), 'trial')} failed. To run one again: tunefleet repro ID"]
    for first, *others in groups[:_CAUSES_SHOWN]:
        start, end = f"  {1 + len(others):>4} × {first.status}: ", f" [ID {first.id}]"
        lines.append(start + shortened(one_line(first.message), beside=len(start + end)) + end)
    if len(groups) > _CAUSES_SHOWN:
        lines.append(f"  and {count(len(groups) - _CAUSES_SHOWN, 'other cause')}: see tunefleet trials --json")
    return lines
