"""Pickles Triton kernels by value, so that a compile worker needs neither the user's module nor its device.

Libraries pick constants and helpers at import time by looking at the GPU. A copy keeps what the device's process saw.
"""

import ast
import io
import threading
import types
from typing import Any

import cloudpickle
from triton.runtime.jit import JITCallable

# Caches and launch-time hooks, which a compile doesn't need.
_LEFT_OUT = {"fn", "__globals__", "_hash_lock", "device_caches", "compile", "CompiledKernel", "ASTSource", "run"}
_RESET: dict[str, Any] = {"hash": None, "kernel": None, "launch_metadata": None, "pre_run_hooks": ()}


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _fill(kernel: Any, state: tuple[Any, ...]) -> None:
    attributes, code, scope, defaults, cells = state
    closure = tuple(types.CellType(value) for value in cells)
    function = types.FunctionType(code, scope, code.co_name, defaults, closure or None)
    function.__qualname__ = attributes["__qualname__"]
    vars(kernel).update(attributes, fn=function, __globals__=scope, _hash_lock=threading.RLock(), used_global_vals={})


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, JITCallable):
            return super().reducer_override(value)
        if value.__module__.startswith("triton."):
            return getattr, (__import__(value.__module__, fromlist=["_"]), value.__name__)
        function = value.fn
        names = {node.id for node in ast.walk(value.parse()) if isinstance(node, ast.Name)}
        names -= set(function.__code__.co_varnames)
        scope = {name: value.__globals__[name] for name in sorted(names | {"__name__"}) if name in value.__globals__}
        attributes = {
            name: _RESET.get(name, item)
            for name, item in vars(value).items()
            if name not in _LEFT_OUT and name != "used_global_vals"
        }
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        state = (attributes, function.__code__, scope, function.__defaults__, cells)
        return _blank, (type(value),), state, None, None, _fill


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()
