"""Finds the git commit of the user's code, which jobs store and tables show."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

VARIABLE = "TUNEFLEET_COMMIT"  # stands in for git where the code is a copy, as in a container or a Ray job
_DIRTY = "-dirty"
_GIT_TIMEOUT_S = 10


def _git(folder: Path, *arguments: str) -> str | None:
    """None if git is not installed, is slow or fails."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-C", str(folder), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_TIMEOUT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout)


def describe(files: Sequence[str], folder: Path) -> str:
    """The commit of the first of some source files, or with none of ``folder``. Empty outside a repository.

    It ends in ``-dirty`` if any Python file has an edit that is not committed, or one of ``files`` is not tracked.
    """
    if VARIABLE in os.environ:
        return os.environ[VARIABLE].strip()
    paths = [Path(file).resolve() for file in files]
    found = _git(paths[0].parent if paths else folder, "rev-parse", "--show-toplevel", "HEAD")
    if found is None:
        return ""
    top_name, _, commit = found.rstrip("\n").rpartition("\n")
    top = Path(top_name)
    edited = _git(top, "status", "--porcelain", "--untracked-files=no", "--", "*.py")
    tracked = set((_git(top, "ls-files", "-z", "--recurse-submodules", "--", "*.py") or "").split("\0"))
    within = (str(path.relative_to(top)) for path in paths if path.is_relative_to(top) and path.suffix == ".py")
    return commit if edited == "" and tracked.issuperset(within) else commit + _DIRTY


def job_options(files: Sequence[str]) -> dict[str, Any]:
    """What a job stores of the commit. ``files`` are its sources, with the workload's first."""
    described = describe(files, Path())
    return dict(commit=described.removesuffix(_DIRTY), dirty=described.endswith(_DIRTY)) if described else {}
