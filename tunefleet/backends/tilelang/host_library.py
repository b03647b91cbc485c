"""Speeds up the last step of a TileLang compile, in which g++ wraps the launch code and the cubin in a library.

Most of that time goes into a header that launch code seldom uses, and into reading the cubin as a list of numbers. The
library's code and data are the same without either.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_CUBIN_FILE = "devc.c"
_BYTE_ARRAY = re.compile(r"\[(\d+)\] = \{([\s,0-9a-fx]*)\}")
_MATH_HEADER = "#include <math.h>\n"


def _as_string(array: re.Match[str]) -> str:
    """A string has one more byte, for its terminator."""
    escapes = "".join(array[2].split()).replace(",", "").replace("0x", r"\x")
    return f'[{int(array[1]) + 1}] = "{escapes}"'


def _quicker_copy(source: Path) -> str:
    text = source.read_text()
    quicker = _BYTE_ARRAY.sub(_as_string, text) if source.name == _CUBIN_FILE else text.replace(_MATH_HEADER, "\n")
    copy = source.with_stem(f"{source.stem}_quick")
    copy.write_text(quicker)
    return str(copy)


def link(stock: Callable[..., None], output: str, objects: Sequence[str], *more: Any, **options: Any) -> None:
    """``stock`` is TVM's function, which takes the other arguments."""
    if any(Path(name).name == _CUBIN_FILE for name in objects):
        with contextlib.suppress(RuntimeError):  # The launch code does use the header.
            quicker = [_quicker_copy(Path(name)) if name.endswith(".c") else name for name in objects]
            return stock(output, quicker, *more, **options)
    return stock(output, objects, *more, **options)
