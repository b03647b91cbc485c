"""Names the device and the compilers of a running process, as the tuner's workers name theirs.

It never imports torch: a program that has a device has loaded torch already.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import threading
from typing import Any

from tunefleet.model import Fields, Target

# Reading a package's metadata imports modules. A child that was forked in the middle of an import would wait for ever
# for that module, so a fork waits for this lock.
_importing = threading.RLock()
os.register_at_fork(before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release)


@functools.cache
def cpu_model() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        fields = re.findall(r"^(model name|cpu family|model)\s*:\s*(.+)$", file.read(), re.MULTILINE)
        first_core = dict(reversed(fields))  # Every core repeats the fields.
        name = " ".join(first_core.get("model name", "").split())
        if name:
            # A virtual machine may give several generations one name, with no model number in it.
            if not re.search(r"\d{3}", name) and "model" in first_core:
                return f"{name} (family {first_core.get('cpu family')}, model {first_core['model']})"
            return name
    with _importing:
        import platform

    return platform.processor() or platform.machine()


def cuda_arch(card: Any) -> str:
    """The architecture, such as ``sm_90`` or ``gfx942``, from torch's properties of an NVIDIA or AMD device."""
    is_rocm = getattr(sys.modules["torch"].version, "hip", None) is not None
    if is_rocm:
        return str(card.gcnArchName.partition(":")[0])
    return f"sm_{card.major}{card.minor}"


@functools.cache
def target_of(device: Any) -> Target:
    """The target of a torch device, or of the CPU if ``device`` is None. Its toolchain is left empty."""
    kind = getattr(device, "type", "cpu")
    if kind == "cpu":
        return Target(cpu_model(), "cpu", Fields())
    if kind == "cuda":
        card = sys.modules["torch"].cuda.get_device_properties(device)
        return Target(card.name, cuda_arch(card), Fields())
    if kind == "npu":
        name = sys.modules["torch"].npu.get_device_name(device.index)
        return Target(name, name, Fields())
    return Target(kind, kind, Fields())


def current_accelerator() -> Any:
    """The device that a call with no tensors will use, if torch has one."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    for kind in ("cuda", "npu"):
        api = getattr(torch, kind, None)
        if api is not None and api.is_available():
            return torch.device(kind, api.current_device())
    return None


def is_capturing_graph() -> bool:
    """Whether this thread's launches are going into a graph. The device can't be asked for anything meanwhile."""
    torch = sys.modules.get("torch")
    apis = (getattr(torch, kind, None) for kind in ("cuda", "npu"))
    return any(api is not None and api.is_initialized() and api.is_current_stream_capturing() for api in apis)


@functools.cache
def installed_version(package: str) -> str | None:
    with _importing:
        import importlib.metadata

        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(package)
    return None
