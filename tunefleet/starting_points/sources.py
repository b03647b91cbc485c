"""Reads the files and folders that ``--start-from`` names. Only JSON is ever parsed, so no pickle is loaded."""

from __future__ import annotations

import gzip
import importlib.util
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tunefleet.errors import BadInput
from tunefleet.starting_points import formats
from tunefleet.starting_points.formats import Choice

MAX_FILE_BYTES = 256 << 20
MAX_FILES = 500_000  # of any kind, in a folder and those below it
# `tunefleet submit` ships starting points in a package of this name. A path that starts with it is looked up there.
SHIPPED_PACKAGE = "tunefleet_submitted_starts"

_PICKLE_ENDINGS = (".pkl", ".pickle", ".pt", ".pth")
_PICKLE_MAGIC = b"\x80"
_TILELANG_COMPANIONS = ("latency.json", "out_idx.json", "params.json", "manifest.json")
_TRITON_GROUP = "__grp__"  # With a kernel's name, the list of a compile's files. The name alone has its metadata.


@dataclass
class Source:
    """What one path holds. ``read`` fills it in."""

    name: str  # as the user gave it
    is_folder: bool
    choices: dict[str, list[Choice]] = field(default_factory=dict)  # by file
    unreadable: dict[str, str] = field(default_factory=dict)  # why, for each of a folder's JSON files that gives none


def read(name: str) -> Source:
    """Raises ``BadInput`` if the path gives no config at all."""
    path = locate(name)
    source = Source(name, is_folder=path.is_dir())
    if not source.is_folder:
        try:
            source.choices[name] = _read_file(path, named_by_user=True)
        except formats.Unusable as error:
            raise BadInput(f"can't start from {name}: {error}") from None
        return source
    for file in json_files(path):
        shown = os.path.join(name, file.relative_to(path))
        try:
            source.choices[shown] = _read_file(file, named_by_user=False)
        except formats.Unusable as error:
            source.unreadable[shown] = str(error)
    if not source.choices:
        example = next((f" Of {file}: {reason}" for file, reason in source.unreadable.items()), "")
        raise BadInput(f"can't start from {name}: no JSON file in that folder has configs.{example}")
    return source


def locate(name: str) -> Path:
    package, _, rest = name.partition("/")
    shipped = importlib.util.find_spec(SHIPPED_PACKAGE) if package == SHIPPED_PACKAGE else None
    if shipped is not None and shipped.submodule_search_locations:
        return Path(next(iter(shipped.submodule_search_locations)), rest)
    if not os.path.exists(os.path.expanduser(name)):
        raise BadInput(f"can't start from {name}: there is no such file or folder")
    return Path(os.path.expanduser(name))


def json_files(folder: Path) -> Iterator[Path]:
    """In order, without those that the compilers' caches keep for other purposes."""

    def refuse(error: OSError) -> None:
        raise BadInput(f"can't start from {folder}: can't read {error.filename}: {error.strerror}")

    seen = 0
    for parent, folders, names in os.walk(folder, onerror=refuse):
        seen += len(names) + len(folders)
        if seen > MAX_FILES:
            raise BadInput(f"can't start from {folder}: it has over {MAX_FILES:,} files, so name a folder within it")
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        groups = [name for name in names if name.startswith(_TRITON_GROUP)]
        passed_over = {*_TILELANG_COMPANIONS, *groups, *(name.removeprefix(_TRITON_GROUP) for name in groups)}
        for name in sorted(names):
            if name.lower().endswith((".json", ".json.gz")) and name not in passed_over:
                yield Path(parent, name)


def _read_file(path: Path, *, named_by_user: bool) -> list[Choice]:
    try:
        if not path.is_file():
            raise formats.Unusable("it is not a plain file")
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:  # T4 files are shared packed.
            content = stream.read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise formats.Unusable(f"it can't be read ({getattr(error, 'strerror', None) or error})") from None
    if len(content) > MAX_FILE_BYTES:
        raise formats.Unusable(f"it has more than the limit of {MAX_FILE_BYTES >> 20} MB")
    if path.suffix.lower() in _PICKLE_ENDINGS or content.startswith(_PICKLE_MAGIC):
        raise formats.Unusable(
            "it is a pickle, which is never loaded because that could run any code. "
            "In TileLang's cache, name best_config.json or its folder"
        )
    return formats.parse(path.with_name(path.name.removesuffix(".gz")), content, named_by_user=named_by_user)
