"""Tables and messages for a terminal. Text from users is never read as markup, and its control codes are removed."""

from __future__ import annotations

import collections
import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tunefleet.errors import BadInput, NoAnswer, Unavailable
from tunefleet.model import Answer, Key, Operation, is_size, jsonable
from tunefleet.wording import cause_of, count, micros, short_key

# A command that exits with one of these prints nothing on stdout, even with --json.
EXIT_CODES_WITHOUT_JSON = (BadInput.exit_code, Unavailable.exit_code)

# Colour sequences, and all control characters but tab and newline.
_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CAUSES_SHOWN = 8
_MAX_MESSAGE_CHARS = 200
_MAX_RICH_ROWS = 500  # Rich is slow to lay out longer tables.


def printable(text: str) -> str:
    """The text without control codes, and with any lone surrogates escaped."""
    return _CONTROL.sub("", text).encode("utf-8", "backslashreplace").decode()


def say(text: str) -> None:
    """Prints to stderr."""
    print(printable(text), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Prints to stdout."""
    print(printable(text))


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


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]], right: Sequence[str] = ()) -> None:
    """Prints a table, without the columns that are empty throughout. ``right`` names the right-aligned columns."""
    cells = [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    kept = [index for index in range(len(headers)) if any(row[index] for row in cells)]
    kept_headers = [headers[index] for index in kept]
    kept_cells = [[row[index] for index in kept] for row in cells]
    if sys.stdout.isatty() and len(cells) <= _MAX_RICH_ROWS:
        _rich_table(kept_headers, kept_cells, right)
    else:
        _plain_table(kept_headers, kept_cells, right)


def _plain_table(headers: list[str], rows: list[list[str]], right: Sequence[str]) -> None:
    """One line for each row, with nothing wrapped or cut, so that other programs can read it."""
    lines = [headers, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = [
            cell.rjust(width) if header in right else cell.ljust(width)
            for cell, width, header in zip(line, widths, headers, strict=True)
        ]
        print("  ".join(padded).rstrip())


def _rich_table(headers: list[str], rows: list[list[str]], right: Sequence[str]) -> None:
    """Wraps cells to fit the terminal."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        drawn.add_column(
            header, justify="right" if header in right else "left", no_wrap=header in right, overflow="fold"
        )
    for row in rows:
        drawn.add_row(*map(Text, row))
    Console().print(drawn)


def _time_and_speedup(other_us: float | None, time_us: float | None) -> str:
    return f"{micros(other_us)} ({other_us / time_us:.2f}×)" if other_us and time_us else ""


def _time_and_spread(answer: Answer) -> str:
    if answer.time_us and answer.spread_us is not None:
        return f"{micros(answer.time_us)} ±{answer.spread_us / answer.time_us:.1%}"
    return micros(answer.time_us)


def _device_name(answer: Answer) -> str:
    return f"{answer.target.device} ({answer.target.arch})"


def show_answers(answers: Sequence[Answer], explain: bool = False) -> None:
    """Prints answers as one table. What they all have in common goes on a line above it, and not in a column."""
    if not answers:
        return
    first = answers[0]
    one_kernel = len({answer.kernel for answer in answers}) == 1
    one_device = len({_device_name(answer) for answer in answers}) == 1
    one_timer = len({answer.timer for answer in answers}) == 1
    common_fields = {
        name: value
        for name, value in first.key.items()
        if not is_size(value) and all((name, value) in answer.key.items() for answer in answers)
    }
    heading = [
        first.kernel if one_kernel else "",
        _device_name(first) if one_device else "",
        f"timer: {first.timer}" if one_timer and first.timer else "",
        short_key(Key(common_fields)),
    ]
    show(", ".join(part for part in heading if part))
    rows = [
        (
            "" if one_kernel else answer.kernel,
            "" if one_device else _device_name(answer),
            short_key(Key({name: value for name, value in answer.key.items() if name not in common_fields})),
            answer.config,
            _time_and_spread(answer),
            f"{answer.tflops:.4g}" if answer.tflops else None,
            f"{answer.gbps:.4g}" if answer.gbps and not answer.tflops else None,
            _time_and_speedup(answer.baseline_us, answer.time_us),
            "" if one_timer else answer.timer,
            "; ".join(_remarks(answer)),
        )
        for answer in answers
    ]
    headers = ("kernel", "device", "key", "config", "time", "TFLOP/s", "GB/s", "baseline", "timer", "note")
    table(headers, rows, right=("time", "TFLOP/s", "GB/s", "baseline"))
    for answer in answers:
        if explain or answer.match == "default":
            show(f"{short_key(answer.key) or answer.kernel}: {answer.why}")


def operation_line(operation: Operation, *, with_device: bool = False) -> str:
    """The time of a whole workload with its winners, and the speedup over each time that it was compared with."""
    words = [operation.workload, str(operation.case), f"on {operation.target.device}" if with_device else ""]
    line = f"{' '.join(filter(None, words))} as a whole: {micros(operation.time_us)} ({operation.timer})"
    for name, other_us in (("the library's own choice", operation.default_us), ("baseline", operation.baseline_us)):
        if other_us:
            line += f", {name} {_time_and_speedup(other_us, operation.time_us)}"
    return line


def show_operations(answers: Sequence[Answer]) -> None:
    """Prints a line for each whole operation that was timed with one of these winners."""
    several_devices = len({answer.target.device for answer in answers}) > 1
    for operation in dict.fromkeys(operation for answer in answers for operation in answer.operations):
        show(operation_line(operation, with_device=several_devices))


def show_changes(changes: Sequence[Any], tell: Callable[[str], None]) -> None:
    """Prints a line for each winner that was replaced or withdrawn."""
    for change in changes:
        gain = f", {1 + change.gain:.2f}× as fast" if change.gain else ""
        where = f"{change.kernel} {short_key(change.key)} on {change.target.device}"
        tell(f"changed: {where}: {change.before} to {change.config or 'no winner'}{gain}")


def _remarks(answer: Answer) -> list[str]:
    remarks = []
    if answer.match != "exact":
        remarks.append(answer.match)
    if not answer.verified:
        remarks.append("unverified")
    return [*remarks, *answer.flags]


def failure_lines(trials: Sequence[Any]) -> list[str]:
    """A summary of the trials that failed: the most common causes, each with an example."""
    groups = collections.defaultdict(list)
    for trial in trials:
        if trial.status != "ok":
            groups[trial.status, cause_of(trial.message)].append(trial)
    lines = [f"{count(sum(map(len, groups.values())), 'trial')} failed:"] if groups else []
    for (status, _), members in sorted(groups.items(), key=lambda group: -len(group[1]))[:_CAUSES_SHOWN]:
        first = members[0]
        message = first.message.strip().partition("\n")[0][:_MAX_MESSAGE_CHARS]
        lines.append(f"  {len(members):>4} × {status}: {message}")
        lines.append(f"         e.g. {first.config} (tunefleet repro {first.id})")
    if len(groups) > _CAUSES_SHOWN:
        lines.append(f"  and {count(len(groups) - _CAUSES_SHOWN, 'other cause')}: see tunefleet trials --json")
    return lines
