"""A compiled kernel's cache folder: packing it for another host, and the note of its cost that we keep in it."""

import contextlib
import dataclasses
import io
import json
import zipfile
from pathlib import Path

from tunefleet.model import Resources

_NOTE = "tunefleet.resources"


def write_note(folder: Path, resources: Resources) -> None:
    if folder.is_dir():
        (folder / _NOTE).write_text(json.dumps(dataclasses.asdict(resources)))


def read_note(folder: Path) -> Resources:
    """Empty for a kernel that something other than tunefleet compiled."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Resources(**json.loads((folder / _NOTE).read_text()))
    return Resources()


def pack(folder: Path) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path in sorted(folder.iterdir()):
            # Triton's group file holds this host's absolute paths.
            if path.is_file() and not path.name.startswith("__grp__"):
                archive.writestr(path.name, path.read_bytes())
    return packed.getvalue()


def unpack(artifact: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(artifact)) as archive:
        return {Path(name).name: archive.read(name) for name in archive.namelist()}
