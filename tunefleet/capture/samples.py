"""Writes what a replay needs: each kernel's definition, and samples of its calls."""

from __future__ import annotations

import contextlib
import inspect
import json
import math
import os
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunefleet.backends.kernel_call import KernelCall
from tunefleet.capture import functions, pickling
from tunefleet.capture.log import writing
from tunefleet.capture.tensors import NotReplayable, Tensors, unobserved
from tunefleet.errors import BadInput
from tunefleet.recording import folder, serving_facts
from tunefleet.recording.code_files import CodeFiles
from tunefleet.recording.launches import launch_file
from tunefleet.runtime.fingerprint import fingerprint as fingerprint_of
from tunefleet.runtime.fingerprint import is_installed
from tunefleet.workers.accuracy import pytree
from tunefleet.workers.sources import PRELOADABLE, Sources

_MAX_BYTES = folder.MAX_BYTES // 2  # Other processes write meanwhile, so this leaves them room.
_BYTES_BETWEEN_SIZE_CHECKS = 64 << 20
_MAX_COMPRESSED_BYTES = 64 << 20  # of one blob. A larger one is values that would hardly shrink.

LaunchArguments = tuple[tuple[Any, ...], Mapping[str, Any]]  # of a kernel that a factory has returned


class SampleWriter:
    """Holds how large the recording has grown, and which of the project's files are in it. Any thread may use it."""

    def __init__(self, recording: Path, *, with_values: bool) -> None:
        self._recording = recording
        self._with_values = with_values
        self._bytes = 0
        self._bytes_at_last_check = -math.inf
        self._sources: dict[str, dict[str, Any]] = {}  # by module
        self.code_files = CodeFiles(recording)

    def keep(self, content: bytes) -> str:
        name = folder.blob_name(content)
        path = self._recording / "blobs" / name
        if not path.exists():
            packed = zlib.compress(content, level=1 if len(content) <= _MAX_COMPRESSED_BYTES else 0)
            self._make_room(len(packed))
            self._write(f"blobs/{name}", packed)
        return name

    def _make_room(self, size: int) -> None:
        if self._bytes + size - self._bytes_at_last_check > _BYTES_BETWEEN_SIZE_CHECKS:
            self._bytes = self._bytes_at_last_check = folder.size_of(self._recording)
        if self._bytes + size > _MAX_BYTES:
            raise NotReplayable(f"the recording had reached its limit of {_MAX_BYTES >> 30} GB")
        self._bytes += size

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        self._write(name, json.dumps(content, separators=(",", ":")).encode())

    def _write(self, name: str, content: bytes) -> None:
        with writing():
            (self._recording / folder.HEADER).stat()  # If the recording has been moved, nothing is put in its place.
            folder.write(self._recording / name, content)

    def existing_definition(self, kernel: str) -> dict[str, Any]:
        with contextlib.suppress(BadInput):
            return folder.Folder(str(self._recording)).json(folder.kernel_file(kernel))
        return {}

    def has_launch(self, name: str) -> bool:
        """Whether the launch is described, and with the source files as they are now."""
        with contextlib.suppress(BadInput, KeyError, TypeError):
            described = folder.Folder(str(self._recording)).json(launch_file(name))
            return not self.code_files.edited(described.get("files", ()))
        return False

    def existing_samples(self, kernel: str, fingerprint: str) -> Iterable[dict[str, Any]]:
        """Those that other processes have written, and that need not be taken again."""
        reader = folder.Folder(str(self._recording))
        for file in (self._recording / folder.samples_folder(kernel)).glob("*.json"):
            try:
                sample = reader.json(str(file))
            except BadInput:
                continue
            if sample.get("fingerprint") == fingerprint and (sample.get("with_values") or not self._with_values):
                yield sample

    def _packed(self, value: Any, tensors: Tensors) -> dict[str, Any]:
        pickler = pickling.Pickler(tensors)
        pickled = pickler.dumps(value)
        modules = sorted(pickler.modules)
        return {
            "pickle": self.keep(pickled),
            **tensors.describe(),
            "sources": [source for module in modules if (source := self._source_of(module))],
            "import_first": sorted({package for module in modules if (package := _package_around(module))}),
        }

    def _source_of(self, name: str) -> dict[str, Any]:
        """Where a module that is not installed was found. If it is the program's own, a copy of it and its imports."""
        module = sys.modules.get(name)
        file = getattr(module, "__file__", None)
        if module is None or file is None or is_installed(file) or name.partition(".")[0] == "tunefleet":
            return {}
        root = pickling.import_root(module)
        path = [os.path.abspath(entry) for entry in sys.path]
        if root not in path:  # It is installed in editable mode.
            return {}
        if name not in self._sources:
            roots = [root, *(entry for entry in path if entry != root and not is_installed(entry + os.sep))]
            source = {"module": name, "roots": roots, "from_recording": os.path.relpath(root, self._recording)}
            own = [entry for entry in roots if Path(entry).is_relative_to(os.getcwd()) or entry == path[0]]
            if root in own:
                copy = Sources()
                copy.add(name, own)
                source["copy"] = self.keep(json.dumps(copy.files).encode())
            self._sources[name] = source
        return self._sources[name]

    def definition(self, call: KernelCall) -> dict[str, Any]:
        """The part of a kernel.json from which the kernel is found or rebuilt."""
        tensors = Tensors(self.keep, with_values=self._with_values)
        with unobserved():
            packed = self._packed((call.owner, call.override_arguments()), tensors)
        return {
            **packed,
            "imported": pickling.place_of(call.owner) is not None,
            "own_fingerprint": fingerprint_of(*call.without_override().code),
            "parameters": _parameters(call),
            "libraries": [name for name in PRELOADABLE if name in sys.modules],
            **self._for_warm(call),
        }

    def _for_warm(self, call: KernelCall) -> dict[str, Any]:
        with contextlib.suppress(Exception):  # A kernel can be tuned without these.
            return {"files": self.code_files.describe(*call.code), "serving": serving_facts.describe(call)}
        return {}

    def has_varied(self, call: KernelCall, launch: LaunchArguments | None, numbers: Sequence[int]) -> bool:
        """Whether any of these tensors, which held one value throughout in a sample, now holds several."""
        tensors = Tensors(self.keep, with_values=False)
        with unobserved():
            pickling.Pickler(tensors).dumps(_arguments(call, launch))
            return len(tensors.uniform_among(numbers)) < len(numbers)

    def begin_sample(self, call: KernelCall, launch: LaunchArguments | None) -> PendingSample:
        """To be called before the call runs, as that may change its arguments."""
        tensors = Tensors(self.keep, with_values=self._with_values)
        with unobserved():
            packed = self._packed(_arguments(call, launch), tensors)
            arguments, _ = call.key_parts()
            if launch is not None:
                arguments = {**{str(index): value for index, value in enumerate(launch[0])}, **launch[1]}
            for (name, *steps), leaf in pytree.leaves(dict(arguments)):
                if (number := tensors.number_of(leaf)) is not None:
                    packed["tensors"][number].setdefault("name", name + "".join(f"[{step!r}]" for step in steps))
            sample = {**packed, "entry": call.entry, "parameters": _parameters(call), "with_values": self._with_values}
            sample["object_fields"] = serving_facts.object_fields(call)
            return PendingSample(sample, tensors)


def _parameters(call: KernelCall) -> list[str]:
    return list(inspect.signature(call.function).parameters)


def _arguments(call: KernelCall, launch: LaunchArguments | None) -> Any:
    grid = call.launch_grid
    kwargs = {name: functions.slim_grid(value) if value is grid else value for name, value in call.kwargs.items()}
    return call.args, kwargs, launch


def _package_around(name: str) -> str | None:
    """A library may put one of its own folders on ``sys.path``. Its modules there are found once it is loaded."""
    module = sys.modules.get(name)
    root = pickling.import_root(module) if module is not None and getattr(module, "__file__", None) else None
    for parent in () if root is None else reversed([Path(root), *Path(root).parents]):
        if getattr(sys.modules.get(parent.name), "__file__", None) == str(parent / "__init__.py"):
            return parent.name
    return None


class PendingSample:
    """Holds a sample from before its call, and which of its tensors seemed then to hold addresses, or one value."""

    def __init__(self, sample: dict[str, Any], tensors: Tensors) -> None:
        self._sample = sample
        self._tensors = tensors
        self._suspects = tensors.holding_addresses()
        self._uniform = tensors.uniform_among(range(len(sample["tensors"])))

    def finish(self) -> dict[str, Any]:
        """To be called after the call. An output may have held leftover addresses, but only a table still does."""
        with unobserved():
            tables = self._tensors.holding_addresses(self._suspects)
            uniform_inputs = self._tensors.uniform_among(self._uniform)
        if tables:
            name = self._sample["tensors"][tables[0]].get("name", "a tensor")
            raise NotReplayable(f"{name} holds memory addresses, which would mean nothing in another process")
        return {**self._sample, "uniform_inputs": uniform_inputs}
