"""Reads what a recording lists: its kernels, the shapes that they were called with, and its samples.

A *shape* is a key together with the sizes that the key leaves out. Every shape is counted, and some have a *sample*,
from which the call can be replayed. Nothing here runs any of the recording's code.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.model import Key, key_family
from tunefleet.recording import folder as files
from tunefleet.recording.folder import Folder

COUNT = struct.Struct("<q")
_MAX_LOG_BYTES = 512 << 20  # of all processes' logs together
_NO_SAMPLE = "no call of it was kept: the call failed, the program ended first, or the recording was full"


@dataclass
class Shape:
    """One shape of one kernel, summed over processes. Only ``read`` changes it."""

    id: str
    key: Key
    sizes: tuple[float, ...]  # on a log scale: its tensors' elements, and its integer arguments
    calls: int = 0
    hits: int = 0  # calls that a table had the very key for
    misses: int = 0  # calls that a table was asked about, and had not
    sample: Mapping[str, Any] | None = None
    reason: str | None = None  # why an attempt to take a sample failed


@dataclass
class Kernel:
    """One kernel of a recording. Only ``read`` changes it."""

    name: str
    definition: Mapping[str, Any]  # its kernel.json
    shapes: dict[str, Shape] = field(default_factory=dict)  # by id, in the order of their first calls

    def by_key(self) -> dict[Key, list[Shape]]:
        shapes: dict[Key, list[Shape]] = {}
        for shape in self.shapes.values():
            shapes.setdefault(shape.key, []).append(shape)
        return shapes

    def reasons(self) -> dict[Key, str]:
        """Why, for each key that can't be tuned. A key with no sample of its own is covered by others of its family."""
        by_key = self.by_key()
        if self.definition.get("reason"):
            return dict.fromkeys(by_key, str(self.definition["reason"]))
        covered = {key_family(key) for key, shapes in by_key.items() if any(shape.sample for shape in shapes)}
        of_family = {key_family(shape.key): shape.reason for shape in self.shapes.values() if shape.reason}
        reasons = {}
        for key, shapes in by_key.items():
            own = next((shape.reason for shape in shapes if shape.reason), None)
            if own is not None and not any(shape.sample for shape in shapes):
                reasons[key] = own
            elif key_family(key) not in covered:
                reasons[key] = of_family.get(key_family(key), _NO_SAMPLE)
        return reasons


def open_folder(path: Path) -> Folder:
    """Checks the recording's version and size, and takes a copy of its kernels' definitions and samples."""
    files.check_header(path)
    for part, limit in (
        (path, files.MAX_BYTES),
        (path / "processes", _MAX_LOG_BYTES),
        (path / "kernels", _MAX_LOG_BYTES),
    ):
        if (size := files.size_of(part)) > limit:
            raise BadInput(f"{part} has {size >> 20:,} MB, and the limit is {limit >> 20:,} MB: record to a new path")
    folder = Folder(str(path))
    folder.copy_in("kernels/*/kernel.json", "kernels/*/samples/*.json")
    return folder


def read(folder: Folder) -> list[Kernel]:
    """The kernels, in the order of their first calls."""
    kernels: dict[str, Kernel] = {}
    for log in sorted(Path(folder.path).glob("processes/*.jsonl")):
        name = f"processes/{log.name}"
        for number, line, counts in _lines(folder, name):
            try:
                _add_line(folder, kernels, json.loads(line), counts)
            except BadInput:
                raise
            except (ValueError, TypeError, KeyError, struct.error, RecursionError) as error:
                raise files.damaged(folder.path, name, f"line {number} can't be read ({error})") from None
    for kernel in kernels.values():
        for shape in kernel.shapes.values():
            _add_sample(folder, kernel, shape)
    return list(kernels.values())


def _lines(folder: Folder, log: str) -> Iterator[tuple[int, bytes, bytes]]:
    """Each line with its number, and the process's counts. A line with no end was cut off by a kill or a full disk."""
    *lines, _ = folder.read(log).split(b"\n")
    counts = folder.read(log.removesuffix(".jsonl") + ".counts")  # Read second, so that it has every line's slot.
    for number, line in enumerate(lines, 1):
        yield number, line, counts


def _add_line(folder: Folder, kernels: dict[str, Kernel], line: Mapping[str, Any], counts: bytes) -> None:
    name = str(line["kernel"])
    if name not in kernels:
        kernels[name] = Kernel(name, _with_field(folder, files.kernel_file(name), "fingerprint"))
    shapes = kernels[name].shapes
    if "reason" in line:
        shapes[line["shape"]].reason = str(line["reason"])
        return
    if line["shape"] not in shapes:
        elements, integers = map(float, line["sizes"])
        shapes[line["shape"]] = Shape(str(line["shape"]), Key(line["key"]), (elements, integers))
    shape = shapes[line["shape"]]
    (calls,) = COUNT.unpack_from(counts, COUNT.size * line["slot"])
    if calls < 0:
        raise ValueError("its count is negative")
    shape.calls += calls
    if line["match"] == "exact":
        shape.hits += calls
    elif line["match"] is not None:
        shape.misses += calls


def _add_sample(folder: Folder, kernel: Kernel, shape: Shape) -> None:
    """A sample outlives an edit of its kernel, as long as that takes the same arguments."""
    name = files.sample_file(kernel.name, shape.id)
    if name not in folder.copies:
        return
    try:
        sample = _with_field(folder, name, "parameters")
    except BadInput as error:
        shape.reason = str(error)
        return
    if sample["parameters"] == kernel.definition.get("parameters"):
        shape.sample = sample
    else:
        shape.reason = "it was called only when it had other parameters"


def _with_field(folder: Folder, name: str, field: str) -> dict[str, Any]:
    content = folder.json(name)
    if field not in content:
        raise files.damaged(folder.path, name, f"it has no {field}")
    return content
