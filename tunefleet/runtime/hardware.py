"""Names the device and the compilers of a running process, as the tuner's workers name theirs."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from typing import Any

from tunefleet.model import Fields, Target


@functools.cache
def cpu_model() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        found = dict(reversed(re.findall(r"^(model name|cpu family|model)\s*:\s*(.+)$", file.read(), re.MULTILINE)))
        name = " ".join(found.get("model name", "").split())
        # A virtual machine may give one name to several generations.
        vague = not re.search(r"\d{3}", name) and "model" in found
        if name:
            return f"{name} (family {found.get('cpu family')}, model {found['model']})" if vague else name
    import platform

    return platform.processor() or platform.machine()


def cuda_arch(card: Any) -> str:
    rocm = getattr(sys.modules["torch"].version, "hip", None) is not None
    return str(card.gcnArchName.partition(":")[0]) if rocm else f"sm_{card.major}{card.minor}"


@functools.cache
def target_of(device: Any) -> Target:
    """For a torch device, or None for the CPU. The toolchain is left empty."""
    kind = getattr(device, "type", "cpu")
    if kind == "cuda":
        card = sys.modules["torch"].cuda.get_device_properties(device)
        return Target(card.name, cuda_arch(card), Fields())
    name = sys.modules["torch"].npu.get_device_name(device.index) if kind == "npu" else kind
    return Target(cpu_model() if kind == "cpu" else name, name, Fields())


def current_accelerator() -> Any:
    """The device that a call with no tensors will use, if torch has one."""
    torch = sys.modules.get("torch")
    for kind in ("cuda", "npu"):
        api = getattr(torch, kind, None)
        if torch is not None and api is not None and api.is_available():
            return torch.device(kind, api.current_device())
    return None


@functools.cache
def installed_version(package: str) -> str | None:
    import importlib.metadata

    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None
