"""Markdown in which names and messages stay text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

_MAX_CODE_CHARS = 300


def code(value: Any) -> str:
    """A value as a Markdown code span, in which nothing is markup, a link or a mention."""
    text = " ".join(str(value).split())[:_MAX_CODE_CHARS].replace("|", "\\|")
    if not text:
        return ""
    if "`" not in text:
        return f"`{text}`"
    # The fence must be longer than any run of backticks inside it.
    fence = "`" * (1 + max(map(len, re.findall("`+", text))))
    return f"{fence} {text} {fence}"


def table_lines(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return ["| " + " | ".join(row) + " |" for row in (headers, ["---"] * len(headers), *rows)]
