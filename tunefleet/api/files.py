"""Writing the files that users ask for."""

from __future__ import annotations

import os
from pathlib import Path

from tunefleet.db.database import Database
from tunefleet.errors import BadInput


def refuse_store(database: Database, *outputs: str | os.PathLike[str] | None) -> None:
    for output in outputs:
        if output is not None and database.address.path and Path(output).resolve() == database.address.path.resolve():
            raise BadInput(f"{output} is the store itself: name another file")


def write_whole(path: Path, text: str) -> None:
    """In one step, so that a server which starts meanwhile never reads half a file."""
    try:
        if path.exists() and not path.is_file() and not path.is_dir():  # such as /dev/stdout
            path.write_text(text, encoding="utf-8")
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        part = path.with_name(f".tunefleet-{os.getpid()}.part")
        try:
            part.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
            part.replace(path)
        finally:
            part.unlink(missing_ok=True)
    except OSError as error:
        raise BadInput(f"can't write {path}: {error.strerror}") from None
