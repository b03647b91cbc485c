"""Prints text and tables to fit the terminal. Text from users is never read as markup, and loses its control codes.

Output that is piped is not wrapped, unless ``COLUMNS`` is set, so that other programs can read it line by line.
"""

from __future__ import annotations

import os
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, TextIO

# Colour sequences, and all control characters but tab and newline.
_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_GAP = "  "
_LEAST_WIDTH = 40
_NO_REAL_WIDTH = ("0", "80")  # Any program that loads readline with no terminal passes COLUMNS=80 to its children.
_LEAST_COLUMN = 8


def printable(text: str) -> str:
    """The text without control codes, and with any lone surrogates escaped."""
    return _CONTROL.sub("", text).encode("utf-8", "backslashreplace").decode()


def width_of(stream: TextIO) -> int | None:
    """None if lines are not to be wrapped."""
    columns = os.environ.get("COLUMNS", "")
    if stream.isatty() and (width := os.get_terminal_size(stream.fileno()).columns):
        return max(width, _LEAST_WIDTH)
    if columns.isdecimal() and columns not in _NO_REAL_WIDTH:
        return max(int(columns[:6]), _LEAST_WIDTH)
    return None


def _wrapped(line: str, width: int, indent: str = "") -> list[str]:
    if len(line) <= width:
        return [line]
    return textwrap.wrap(line, width, subsequent_indent=indent, break_on_hyphens=False)


def _print(text: str, stream: TextIO) -> None:
    text = printable(text)
    if width := width_of(stream):
        text = "\n".join(part for line in text.expandtabs().split("\n") for part in _wrapped(line, width, "    "))
    print(text, file=stream, flush=stream is sys.stderr)


def say(text: str) -> None:
    """Prints to stderr."""
    _print(text, sys.stderr)


def show(text: str) -> None:
    """Prints to stdout."""
    _print(text, sys.stdout)


def show_markdown(text: str) -> None:
    """Prints to stdout. A file or a pipe gets whole lines whatever ``COLUMNS`` says: wrapping would break a table."""
    if sys.stdout.isatty():
        show(text.rstrip())
    else:
        print(printable(text.rstrip()))


def shortened(text: str, *, beside: int) -> str:
    """Cuts out the middle of a text that would not fit on one line with ``beside`` other characters."""
    width = width_of(sys.stdout)
    if width is None or len(text) + beside <= width:
        return text
    room = max(width - beside, _LEAST_WIDTH) - 1
    return f"{text[: room - room // 4]}…{text[-(room // 4) :]}"


def _widths(columns: Sequence[Sequence[str]], fixed: Sequence[bool]) -> list[int]:
    """Narrows the widest columns until the table fits: first as far as their longest words, and then further."""
    widths = [max(map(len, column)) for column in columns]
    room = width_of(sys.stdout)
    if room is None:
        return widths
    room -= len(_GAP) * (len(columns) - 1)
    longest_words = [max((len(word) for cell in column for word in cell.split()), default=0) for column in columns]
    whole_numbers = [
        width if is_fixed else word for width, word, is_fixed in zip(widths, longest_words, fixed, strict=True)
    ]
    for floors in (whole_numbers, longest_words, [_LEAST_COLUMN] * len(widths), [1] * len(widths)):
        while sum(widths) > room and (loose := [at for at, width in enumerate(widths) if width > floors[at]]):
            widths[max(loose, key=widths.__getitem__)] -= 1
    return widths


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]], right: Sequence[str] = ()) -> None:
    """Prints a table, without the columns that are empty throughout. ``right`` names the right-aligned columns."""
    cells = [["" if cell is None else " ".join(printable(str(cell)).split()) for cell in row] for row in rows]
    columns = [column for column in zip(headers, *cells, strict=True) if any(column[1:])]
    is_right = [column[0] in right for column in columns]
    widths = _widths(columns, is_right)
    for row in zip(*columns, strict=True):
        for line in zip_longest(*map(_wrapped, row, widths), fillvalue=""):
            layout = zip(line, widths, is_right, strict=True)
            print(
                _GAP.join(cell.rjust(width) if flush else cell.ljust(width) for cell, width, flush in layout).rstrip()
            )
