"""Tables and messages for a terminal. Users' text is never read as markup, and can't send it control codes."""

from __future__ import annotations

import collections
import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tunefleet.errors import NoAnswer
from tunefleet.model import Answer, Key, is_size, jsonable
from tunefleet.wording import cause_of, count, micros, short_key

_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CAUSES_SHOWN = 8


def printable(text: str) -> str:
    return _CONTROL.sub("", text).encode("utf-8", "backslashreplace").decode()


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def show(text: str) -> None:
    print(printable(text))


def show_json(value: Any) -> None:
    json.dump(jsonable(value), sys.stdout, indent=2)
    print()


@contextlib.contextmanager
def empty_without_answer(as_json: bool) -> Iterator[None]:
    try:
        yield
    except NoAnswer:
        if as_json:
            show_json([])
        raise


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]], right: Sequence[str] = ()) -> None:
    """Columns that are empty throughout are left out. Piped, nothing is wrapped or cut."""
    cells = [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    kept = [index for index in range(len(headers)) if any(row[index] for row in cells)]
    lines = [[row[index] for index in kept] for row in (headers, *cells)]
    if not sys.stdout.isatty() or len(cells) > 500:
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            padded = zip(line, widths, lines[0], strict=True)
            print("  ".join(cell.rjust(w) if head in right else cell.ljust(w) for cell, w, head in padded).rstrip())
        return
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in lines[0]:
        drawn.add_column(
            header, justify="right" if header in right else "left", no_wrap=header in right, overflow="fold"
        )
    for line in lines[1:]:
        drawn.add_row(*map(Text, line))
    Console().print(drawn)


def _against(other_us: float | None, time_us: float | None) -> str:
    return f"{micros(other_us)} ({other_us / time_us:.2f}×)" if other_us and time_us else ""


def show_answers(answers: Sequence[Answer], explain: bool = False) -> None:
    """One table. What all its rows share goes above it."""
    if not answers:
        return
    shared: dict[str, list[Any]] = {
        "kernel": [answer.kernel for answer in answers],
        "device": [f"{answer.target.device} ({answer.target.arch})" for answer in answers],
        "timer": [answer.timer and f"timer: {answer.timer}" for answer in answers],
    }
    above = [values[0] for values in shared.values() if values[0] and len(set(values)) == 1]
    varying = {name: values if len(set(values)) > 1 else [""] * len(answers) for name, values in shared.items()}
    same = dict(
        item for item in answers[0].key.items() if not is_size(item[1]) and all(item in a.key.items() for a in answers)
    )
    show(", ".join(filter(None, [*above, short_key(Key(same))])))
    rows = [
        (
            varying["kernel"][index],
            varying["device"][index],
            short_key(Key({name: value for name, value in answer.key.items() if name not in same})),
            answer.config,
            micros(answer.time_us)
            + (f" ±{answer.spread_us / answer.time_us:.1%}" if answer.time_us and answer.spread_us is not None else ""),
            answer.tflops and f"{answer.tflops:.4g}",
            (answer.gbps and not answer.tflops and f"{answer.gbps:.4g}") or None,
            _against(answer.baseline_us, answer.time_us),
            (varying["timer"][index] or "").removeprefix("timer: "),
            "; ".join(_remarks(answer)),
        )
        for index, answer in enumerate(answers)
    ]
    headers = ("kernel", "device", "key", "config", "time", "TFLOP/s", "GB/s", "baseline", "timer", "note")
    table(headers, rows, right=("time", "TFLOP/s", "GB/s", "baseline"))
    for answer in answers:
        if explain or answer.match == "default":
            show(f"{short_key(answer.key) or answer.kernel}: {answer.why}")


def show_changes(changes: Sequence[Any], tell: Callable[[str], None]) -> None:
    for change in changes:
        gain = f", {1 + change.gain:.2f}× as fast" if change.gain else ""
        where = f"{change.kernel} {short_key(change.key)} on {change.target.device}"
        tell(f"changed: {where}: {change.before} to {change.config or 'no winner'}{gain}")


def _remarks(answer: Answer) -> list[str]:
    remarks = [] if answer.match == "exact" else [answer.match]
    return [*remarks, *([] if answer.verified else ["unverified"]), *answer.flags]


def failure_lines(trials: Sequence[Any]) -> list[str]:
    groups = collections.defaultdict(list)
    for trial in trials:
        if trial.status != "ok":
            groups[trial.status, cause_of(trial.message)].append(trial)
    lines = [f"{count(sum(map(len, groups.values())), 'trial')} failed:"] if groups else []
    for (status, _), members in sorted(groups.items(), key=lambda group: -len(group[1]))[:_CAUSES_SHOWN]:
        first = members[0]
        lines.append(f"  {len(members):>4} × {status}: {first.message.strip().partition(chr(10))[0][:200]}")
        lines.append(f"         e.g. {first.config} (tunefleet repro {first.id})")
    if len(groups) > _CAUSES_SHOWN:
        lines.append(f"  and {count(len(groups) - _CAUSES_SHOWN, 'other cause')}: see tunefleet trials --json")
    return lines
