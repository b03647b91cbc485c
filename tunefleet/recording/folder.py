"""The files of a recording.

    recording.json                    the format and its version
    kernels/ID/kernel.json            how to find or rebuild a kernel, as it was last recorded
    kernels/ID/samples/SHAPE.json     a sample: enough to replay one call
    processes/UID.jsonl               a line for each shape that one process has called
    processes/UID.counts              how often it called each, as little-endian 64-bit integers
    processes/UID.launches            a line for each binary that each of those shapes has used, or that had no config
    launches/ID.json                  what is needed to compile one of those binaries again
    blobs/HASH                        pickles, source files and kept values, compressed with zlib

Any number of processes write at once, with no lock. Each has its own log and counts. Other files are replaced whole.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import uuid
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.model import digest

FORMAT = "tunefleet-recording"
VERSION = 1
HEADER = "recording.json"
MAX_BYTES = 8 << 30  # A larger recording is refused.
MAX_BLOB_BYTES = 2 << 30  # unpacked

_ID_DIGITS = 16
_HASH_DIGITS = 32


def kernel_file(kernel: str) -> str:
    return f"kernels/{digest(kernel)[:_ID_DIGITS]}/kernel.json"


def samples_folder(kernel: str) -> str:
    return f"{os.path.dirname(kernel_file(kernel))}/samples"


def sample_file(kernel: str, shape: str) -> str:
    return f"{samples_folder(kernel)}/{shape}.json"


def blob_name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_HASH_DIGITS]


def size_of(path: Path) -> int:
    total = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # A writer has just renamed it.
                total += os.path.getsize(os.path.join(folder, name))
    return total


def write(path: Path, content: bytes) -> None:
    """A reader sees all of the file or none, whenever the writer is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def create(path: Path) -> None:
    """Makes an empty recording, unless there is one. It never writes into a folder that holds anything else."""
    holds_files = path.is_dir() and any(not entry.name.endswith(".part") for entry in path.iterdir())
    if holds_files or path.is_file():
        check_header(path)
    else:
        write(path / HEADER, json.dumps({"format": FORMAT, "version": VERSION}).encode())


def check_header(path: Path) -> None:
    if not path.exists():
        raise BadInput(f"there is no recording {path}: make one with `tunefleet record -o {path.name} -- COMMAND`")
    if not (path / HEADER).is_file():
        raise BadInput(f"{path} is not a recording, which is a folder with a {HEADER} in it")
    header = Folder(str(path)).json(HEADER)
    if header.get("format") != FORMAT or type(header.get("version")) is not int:
        raise damaged(path, HEADER, "it does not name the format and its version")
    if header["version"] > VERSION:
        raise BadInput(f"the recording {path} has version {header['version']}, from a newer tunefleet: upgrade")


def damaged(path: str | Path, name: str, cause: object) -> BadInput:
    return BadInput(f"the recording {path} is damaged: {name}: {cause}. Delete it, and record again.")


@dataclass
class Folder:
    """Reads a recording's files. It can hold copies of some, so that a worker on another host has them too."""

    path: str
    copies: dict[str, bytes] = field(default_factory=dict)  # by the name within the folder

    def read(self, name: str) -> bytes:
        if name in self.copies:
            return self.copies[name]
        try:
            return Path(self.path, name).read_bytes()
        except OSError as error:
            raise damaged(self.path, name, error.strerror) from None

    def has(self, name: str) -> bool:
        return name in self.copies or os.path.isfile(os.path.join(self.path, name))

    def json(self, name: str) -> dict[str, Any]:
        content = self.read(name)
        try:
            found = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise damaged(self.path, name, f"it is not JSON ({error})") from None
        if not isinstance(found, dict):
            raise damaged(self.path, name, "it is not a JSON object")
        return found

    def blob(self, name: str) -> bytes:
        try:
            content = zlib.decompressobj().decompress(self.read(f"blobs/{name}"), MAX_BLOB_BYTES)
        except zlib.error:
            content = b""
        if blob_name(content) != name:
            raise damaged(self.path, f"blobs/{name}", "it does not match its checksum")
        return content

    def copy_in(self, *patterns: str) -> None:
        """Keeps copies of the files that match, so that later changes to the folder are not seen."""
        for pattern in patterns:
            for file in Path(self.path).glob(pattern):
                if not file.name.startswith("."):
                    name = str(file.relative_to(self.path))
                    self.copies[name] = self.read(name)
