"""Decides which copy of a recorded program is today's code, on a host that may have several checkouts of it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path


def came_with(recording: str, root: str) -> bool:
    """Whether a folder of code holds the recording, or lies beside it."""
    folder = Path(os.path.abspath(recording)).parent
    return folder.is_relative_to(root) or Path(root).is_relative_to(folder)


def is_here(root: str) -> bool:
    return Path(os.path.abspath(root)).is_relative_to(os.getcwd())


def search_order(recording: str, *, beside: str, old: str, on_path: Sequence[str]) -> list[str]:
    """The folders from which a module may be imported, the likeliest first.

    Args:
        beside: where the module's folder is if it has moved with the recording.
        old: where it was.
        on_path: where Python would look now.
    """
    first = [beside] if came_with(recording, beside) else []
    return [*first, *sorted((beside, old, *on_path), key=lambda root: not is_here(root))]
