"""Writes the files that users ask for, such as tables and reports."""

from __future__ import annotations

import os
from pathlib import Path

from tunefleet.db.database import Database
from tunefleet.errors import BadInput


def refuse_store(database: Database, *outputs: str | os.PathLike[str] | None) -> None:
    """Raises ``BadInput`` if writing one of the outputs would overwrite the store."""
    for output in outputs:
        if output is not None and database.address.path and Path(output).resolve() == database.address.path.resolve():
            raise BadInput(f"{output} is the store itself: name another file")


def write_whole(path: Path, text: str) -> None:
    """Replaces a file atomically, so that a server which starts meanwhile never reads half of it."""
    try:
        if path.exists() and not path.is_file() and not path.is_dir():  # such as /dev/stdout
            path.write_text(text, encoding="utf-8")
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".tunefleet-{os.getpid()}.part")
        try:
            temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise BadInput(f"can't write {path}: {error.strerror}") from None
