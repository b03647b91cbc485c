"""Loads a recording's kernel in the child, and makes the calls of its samples."""

from __future__ import annotations

import importlib
import inspect
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from tunefleet.backends import registry
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.errors import BadInput
from tunefleet.model import digest
from tunefleet.naming.kernels import give_name
from tunefleet.naming.summaries import layers
from tunefleet.recording import folder as files
from tunefleet.runtime.fingerprint import first_fingerprint
from tunefleet.runtime.override import override
from tunefleet.runtime.tunable import Tunable
from tunefleet.workers.replay.tensors import Rebuilt


class Replayed(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    launch: tuple[tuple[Any, ...], dict[str, Any]] | None  # for the kernel that a factory returns
    tensors: dict[str, Any]  # all those within the others, by the names that messages give them


class RecordedKernel:
    """Holds a kernel that has been imported or rebuilt. Making one may run any code."""

    def __init__(self, folder: files.Folder, name: str, device: str) -> None:
        self.name = name
        self._folder = folder
        self._device = device
        if not folder.has(files.kernel_file(name)):
            raise BadInput(f"the recording {folder.path} does not have it")
        self._definition = definition = folder.json(files.kernel_file(name))
        _prepare_imports(definition)
        self.owner, overridden = Rebuilt(folder, definition, device=device).load()
        function = next(layer for layer in layers(self.owner) if isinstance(layer, types.FunctionType))
        parameters = list(inspect.signature(getattr(self.owner, "function", function)).parameters)
        if parameters != definition["parameters"]:
            then, now = (", ".join(names) for names in (definition["parameters"], parameters))
            raise BadInput(f"it has changed: it took ({then}), and now takes ({now}). Record the program again.")
        if overridden is not None:
            override(self.owner, **overridden)
        if not definition["imported"]:
            give_name(self.owner, name)
        for backend in registry.imported():
            backend.prepare_replay(device)

    @property
    def is_host_code(self) -> bool:
        """Only a tunable can give its result in anything but a tensor."""
        return isinstance(self.owner, Tunable)

    def has_changed(self, call: KernelCall) -> bool:
        """Whether its code differs from what was recorded. What is rebuilt from the recording can't."""
        if not self._definition["imported"]:
            return False
        return bool(first_fingerprint(*call.without_override().code) != self._definition["own_fingerprint"])

    def predates_edit(self, sample: Mapping[str, Any]) -> bool:
        return bool(sample["fingerprint"] != self._definition["fingerprint"])

    def fingerprint(self, call: KernelCall) -> str:
        """The one that the program will have. Rebuilt code lacks the rest of its file, and so may give another."""
        return first_fingerprint(*call.code) if self.has_changed(call) else str(self._definition["fingerprint"])

    def sample(self, shape: str) -> dict[str, Any]:
        file = files.sample_file(self.name, shape)
        if not self._folder.has(file):
            raise BadInput(f"the recording {self._folder.path} no longer has this call")
        return self._folder.json(file)

    def arguments(self, sample: Mapping[str, Any], *, scale_down: bool) -> Replayed:
        _prepare_imports(sample)
        rebuilt = Rebuilt(self._folder, sample, device=self._device, scale_down=scale_down)
        args, kwargs, launch = rebuilt.load()
        tensors = {}
        for number, described in enumerate(sample["tensors"]):
            name = f"argument {described.get('name', number)}"
            tensors[name] = rebuilt.tensors[number]
            if described.get("block") in rebuilt.surroundings:
                tensors[f"the memory around {name}"] = rebuilt.surroundings.pop(described["block"])
        return Replayed(args, kwargs, launch, tensors)

    def call(self, entry: str, arguments: Replayed) -> Any:
        """Makes the call, and returns its output. A launch returns only a handle."""
        result = getattr(self.owner, entry)(*arguments.args, **arguments.kwargs)
        if arguments.launch is not None:
            args, kwargs = arguments.launch
            return result(*args, **kwargs)
        return None if entry == "run" else result


def inputs_digest(sample: Mapping[str, Any]) -> str:
    """Identifies the inputs that a sample gives, wherever the program was."""
    return digest(
        {name: value for name, value in sample.items() if name not in ("sources", "fingerprint", "object_fields")}
    )


def _prepare_imports(packed: Mapping[str, Any]) -> None:
    for source in packed["sources"]:  # The job's own copy comes first, but one that began with the program has none.
        sys.path += [root for root in source["roots"] if root not in sys.path]
    for package in packed["import_first"]:
        importlib.import_module(package)
