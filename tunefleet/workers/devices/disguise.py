"""For ``check`` with no GPU: host code that insists on CUDA tensors gets the CPU's, and is told they are CUDA's."""

from __future__ import annotations

import contextlib
import sys
import types
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tunefleet.model import Target

_MULTIPROCESSORS = 132  # An H100's. Host code sizes its grids by this, so any number will do.
_SEE_THROUGH = ("torch", "triton", "tilelang", "tunefleet")


def _is_cuda(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


def _is_asked_by_host_code() -> bool:
    """The built-in kernels count as a user's."""
    frame = sys._getframe(2)
    while frame.f_code.co_name == "__torch_function__" and frame.f_back is not None:  # another mode's
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] not in _SEE_THROUGH or module.startswith("tunefleet.kernels.")


class _AsCuda(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = getattr(getattr(function, "__self__", None), "__name__", None)
        if attribute in ("device", "is_cuda", "is_cpu") and _is_asked_by_host_code():
            return {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}[attribute]
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.to:
            args = tuple("cpu" if _is_cuda(arg) else arg for arg in args)
        kwargs = dict(kwargs or {})
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


def disguise_as(target: Target) -> None:
    """It holds for the rest of this thread's life."""
    number = target.arch.removeprefix("sm_")
    major, minor = divmod(int(number), 10) if number.isdigit() else (9, 0)
    card = types.SimpleNamespace(
        name=target.device,
        major=major,
        minor=minor,
        multi_processor_count=_MULTIPROCESSORS,
        shared_memory_per_block_optin=target.shared_bytes,
    )
    vars(torch.cuda).update(
        get_device_properties=lambda device=None: card,
        get_device_capability=lambda device=None: (major, minor),
        get_device_name=lambda device=None: card.name,
        current_device=lambda: 0,
        device=lambda device: contextlib.nullcontext(),
        set_device=lambda device: None,
        synchronize=lambda device=None: None,
    )
    _AsCuda().__enter__()
