"""Pickles Triton kernels by value, so that a compile worker needs neither the user's module nor its device.

Libraries pick constants and helpers at import time by looking at the GPU. A copy keeps what the device's process saw.
Recordings hold such pickles, so the functions that those name must keep their names and arguments.
"""

import ast
import io
import sys
import threading
import types
from typing import Any

import cloudpickle
from triton.runtime.jit import JITCallable

from tunefleet.backends.attachment import ATTRIBUTE
from tunefleet.naming import kernels

# A kernel's attributes that are not pickled: caches and launch-time hooks, which a compile doesn't need.
# Its hash is pickled, because Triton's hash depends on the order in which a process met its kernels.
_LEFT_OUT = {"fn", "__globals__", "_hash_lock", "device_caches", "compile", "CompiledKernel", "ASTSource", "run"}
_LEFT_OUT |= {"used_global_vals", ATTRIBUTE, kernels.ATTRIBUTE}
_ALIGNMENT = 64
# Modules that a compile worker can import for itself.
_EVERYWHERE = ("triton", "torch", *sys.stdlib_module_names)
# Attributes that are replaced by these empty values.
_RESET: dict[str, Any] = {"kernel": None, "launch_metadata": None, "pre_run_hooks": ()}


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _fill(kernel: Any, state: tuple[Any, ...]) -> None:
    """Restores a kernel into an object from ``_blank``. Two steps let kernels refer to each other."""
    attributes, code, scope, defaults, cells = state
    closure = tuple(types.CellType(value) for value in cells)
    function = types.FunctionType(code, scope, code.co_name, defaults, closure or None)
    function.__qualname__ = attributes["__qualname__"]
    vars(kernel).update(attributes, fn=function, __globals__=scope, _hash_lock=threading.RLock(), used_global_vals={})


def _valueless(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, offset: int) -> Any:
    """A tensor with no memory. Its address is its offset, so a compile finds it aligned as the real one was."""
    import torch

    elements = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty(elements, dtype=dtype, device="meta").as_strided(shape, strides, offset)


def _detached(value: Any, members: list[str], depth: int = 4) -> Any:
    """For one of the user's modules, a stand-alone copy with only the members that a kernel names. Else the value."""
    if not isinstance(value, types.ModuleType) or value.__name__.partition(".")[0] in _EVERYWHERE or not depth:
        return value
    module = types.ModuleType(f"{value.__name__}.<copy>")
    vars(module).update(
        {name: _detached(vars(value)[name], members, depth - 1) for name in members if name in vars(value)}
    )
    return module


class _Pickler(cloudpickle.Pickler):
    """Pickles a jitted function with its code and the globals that it names. Triton's own go by name."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            address = value.data_ptr() % _ALIGNMENT
            return _valueless, (tuple(value.shape), value.stride(), value.dtype, address // value.itemsize)
        if not isinstance(value, JITCallable):
            return super().reducer_override(value)
        if value.__module__.startswith("triton."):
            return getattr, (__import__(value.__module__, fromlist=["_"]), value.__name__)
        function = value.fn
        nodes = list(ast.walk(value.parse()))
        names = {node.id for node in nodes if isinstance(node, ast.Name)} - set(function.__code__.co_varnames)
        members = sorted({node.attr for node in nodes if isinstance(node, ast.Attribute)})
        known = sorted((names | {"__name__"}) & value.__globals__.keys())
        scope = {name: _detached(value.__globals__[name], members) for name in known}
        attributes = {name: _RESET.get(name, item) for name, item in vars(value).items() if name not in _LEFT_OUT}
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        state = (attributes, function.__code__, scope, function.__defaults__, cells)
        return _blank, (type(value),), state, None, None, _fill


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()
