"""Rebuilds a sample's tensors: laid out and aliased as they were, and filled as the recording describes."""

from __future__ import annotations

import io
import math
import pickle
import sys
from collections.abc import Mapping
from typing import Any

import numpy

from tunefleet.recording.folder import Folder
from tunefleet.recording.values import ALIGNMENT, PROBABILITIES

_TABLE_SIZE = 4096
# A larger tensor repeats these values. The number is a prime, so that no wrong stride or tile lands on equal ones.
_MOST_DRAWN = 4_194_301
SCALED_DOWN_TO = 4.0  # Floats of this size overflow no exponential, even in half precision.


def has_large_floats(packed: Mapping[str, Any]) -> bool:
    """Whether ``scale_down`` changes anything."""
    return any(_scale(each.get("values", {})) < 1 for each in (*packed["blocks"], *packed["tensors"]))


def _scale(values: Mapping[str, Any]) -> float:
    if values.get("kind") != "quantiles" or values["whole"]:
        return 1.0
    return SCALED_DOWN_TO / max(SCALED_DOWN_TO, *map(abs, values["points"]))


class Rebuilt:
    """Holds the tensors of one pickle. The values are drawn from the libraries' own generators, so seed those first."""

    def __init__(self, folder: Folder, packed: Mapping[str, Any], *, device: str, scale_down: bool = False) -> None:
        self._folder = folder
        self._packed = packed
        self._device = device
        self._scale_down = scale_down
        self._blocks = [self._allocate(block["place"], block["lead"] + block["bytes"]) for block in packed["blocks"]]
        self.tensors = [self._view(tensor) for tensor in packed["tensors"]]
        # Where the tensors leave some of a block out, a view of all of it shows what a kernel writes there.
        self.surroundings: dict[int, Any] = {}
        for number, block in enumerate(packed["blocks"]):
            self._fill_block(number, block)
        for tensor, described in zip(self.tensors, packed["tensors"], strict=True):
            if "values" in described:
                self._fill(
                    tensor[(*(slice(None) if each else slice(1) for each in described["strides"]), ...)], described
                )

    def load(self) -> Any:
        """Unpickles, which imports modules and may run any code."""
        return _Unpickler(self._folder.blob(self._packed["pickle"]), self.tensors, self._device).load()

    def _allocate(self, place: str, size: int) -> Any:
        if place == "numpy":
            padded = numpy.zeros(size + ALIGNMENT, "uint8")
            start = -padded.ctypes.data % ALIGNMENT
            return numpy.frombuffer(padded.data[start : start + size], "uint8")
        import torch

        block = torch.zeros(size, dtype=torch.uint8, device=self._device if place == "device" else "cpu")
        return block.pin_memory() if place == "pinned" and self._device != "cpu" else block

    def _view(self, described: Mapping[str, Any]) -> Any:
        shape, strides, offset = described["shape"], described["strides"], described.get("offset", 0)
        block = self._blocks[described["block"]] if "block" in described else self._allocate(described["place"], 0)
        if described["place"] == "numpy":
            return numpy.ndarray(shape, described["dtype"], block, offset, strides if math.prod(shape) else None)
        torch = sys.modules["torch"]
        view = torch.empty(0, dtype=getattr(torch, described["dtype"]), device=block.device)
        return view.set_(block.untyped_storage(), offset // view.itemsize, shape, [s // view.itemsize for s in strides])

    def _fill_block(self, number: int, described: Mapping[str, Any]) -> None:
        if "blob" in described:
            self._copy_bytes(self._blocks[number][described["lead"] :], self._folder.blob(described["blob"]))
        if described["covered"]:
            return
        size = next(
            t for t, d in zip(self.tensors, self._packed["tensors"], strict=True) if d.get("block") == number
        ).itemsize
        layout = dict(block=number, offset=described["lead"], shape=[described["bytes"] // size], strides=[size])
        self.surroundings[number] = self._view({**described, **layout})
        if "values" in described:
            self._fill(self.surroundings[number], described)

    @staticmethod
    def _copy_bytes(array: Any, content: bytes) -> None:
        if isinstance(array, numpy.ndarray):
            array[...] = numpy.frombuffer(content, array.dtype).reshape(array.shape)
        else:
            array.copy_(sys.modules["torch"].frombuffer(bytearray(content), dtype=array.dtype).view(array.shape))

    def _fill(self, array: Any, described: Mapping[str, Any]) -> None:
        values = described["values"]
        if values["kind"] == "kept":
            self._copy_bytes(array, self._folder.blob(values["blob"]))
        elif values["kind"] == "constant":
            array[...] = values["value"]
        elif values["kind"] == "bits":
            drawn = numpy.frombuffer(numpy.random.bytes(_drawn_count(array) * array.itemsize), "uint8")
            self._copy_bytes(array, numpy.resize(drawn, math.prod(array.shape) * array.itemsize).tobytes())
        else:
            self._fill_from_quantiles(array, values)

    def _fill_from_quantiles(self, array: Any, values: Mapping[str, Any]) -> None:
        scale = _scale(values) if self._scale_down else 1.0
        table: Any = scale * numpy.interp(numpy.linspace(0, 1, _TABLE_SIZE + 1), PROBABILITIES, values["points"])
        count = math.prod(array.shape)
        if isinstance(array, numpy.ndarray):
            drawn = numpy.interp(_TABLE_SIZE * numpy.random.random(_drawn_count(array)), range(len(table)), table)
            array[...] = numpy.resize(drawn.round() if values["whole"] else drawn, array.shape)
            return
        torch = sys.modules["torch"]
        precision = torch.float64 if array.itemsize == 8 or array.dtype is torch.int32 else torch.float32
        table = torch.as_tensor(table, dtype=precision, device=array.device)
        places = _TABLE_SIZE * torch.rand(_drawn_count(array), dtype=precision, device=array.device)
        below = places.long()
        drawn = torch.lerp(table[below], table[below + 1], places - below)
        drawn = (drawn.round() if values["whole"] else drawn).to(array.dtype)
        if len(drawn) < count:
            drawn = drawn.view(torch.uint8).repeat(math.ceil(count / len(drawn))).view(array.dtype)[:count]
        array.copy_(drawn.view(array.shape))


def _drawn_count(array: Any) -> int:
    return min(math.prod(array.shape), _MOST_DRAWN)


class _Unpickler(pickle.Unpickler):
    """Holds the tensors that a pickle refers to by number, each with its class and attributes once it has been met."""

    def __init__(self, pickled: bytes, tensors: list[Any], device: str) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors
        self._device = device

    def persistent_load(self, reference: Any) -> Any:
        match reference:
            case ("floats", number, kind):
                return kind(self._tensors[number].tolist())
            case ("meta", shape, strides, dtype):
                import torch

                return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="meta")
            case ("device",):
                import torch

                return torch.empty(0, device=self._device).device
            case ("tensor", number, kind, attributes):
                if kind is not None:
                    self._tensors[number] = _with_class(self._tensors[number], kind)
                for name, value in attributes.items():
                    setattr(self._tensors[number], name, value)
                return self._tensors[number]
        raise pickle.UnpicklingError(f"{reference!r} is nothing that a recording holds")


def _with_class(array: Any, kind: type) -> Any:
    if type(array) is kind:
        return array
    if isinstance(array, numpy.ndarray):
        return array.view(kind)
    return sys.modules["torch"].Tensor._make_subclass(kind, array, False)
