"""What this host is and what it has installed, found without importing torch or touching a device."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import shutil
import socket
import subprocess
import threading
import uuid
from pathlib import Path

from tunefleet.model import Fields, digest
from tunefleet.runtime.hardware import cpu_model, installed_version
from tunefleet.workers.protocol import Hello

DEVICE_VARIABLE = "TUNEFLEET_DEVICE"
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "/dev/davinci_manager")
_PACKAGES = ("torch", "torch-npu", "triton", "triton-ascend", "triton-rocm", "pytorch-triton-rocm", "tilelang")
_lock = threading.Lock()


def may_have_accelerator() -> bool:
    return DEVICE_VARIABLE in os.environ or any(map(os.path.exists, _DRIVER_FILES))


def needs_torch() -> bool:
    """Whether opening an accelerator will import torch. A device of the user's own may not."""
    return DEVICE_VARIABLE not in os.environ


def _program_version(candidates: list[str | None], pattern: str) -> str | None:
    path = next(filter(None, (shutil.which(name) for name in candidates if name)), None)
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        said = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=20).stdout if path else ""
        if found := re.search(pattern, said):
            return found[1]
    return None


def toolchain() -> Fields:
    """The version of everything here that builds or runs kernels."""
    versions: dict[str, str | None] = {"python": ".".join(platform.python_version_tuple()[:2])}
    for package in _PACKAGES:
        versions[package] = installed_version(package)
    if versions["tilelang"]:
        home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
        nvcc = [home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"]
        versions["nvcc"] = _program_version(nvcc, r"V(\d+\.\d+\.\d+)")
        versions["c++"] = _program_version([os.environ.get("CXX"), "g++", "clang++", "c++"], r"(\d+\.\d+\.\d+)")
    return Fields({name: version for name, version in sorted(versions.items()) if version})


def _cache_id() -> str:
    """Equal for two processes only if a kernel that one compiles is in the other's cache."""
    marks = [socket.gethostname()]
    triton_home = os.environ.get("TRITON_HOME", "~")
    defaults = {"TRITON_CACHE_DIR": f"{triton_home}/.triton/cache", "TILELANG_CACHE_DIR": "~/.tilelang/cache"}
    for variable, default in defaults.items():
        folder = Path(os.environ.get(variable) or default).expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Containers can agree in host name and paths and still have their own files.
            with contextlib.suppress(FileExistsError):
                (folder / "tunefleet-cache-id").symlink_to(uuid.uuid4().hex)
            marks.append(os.readlink(folder / "tunefleet-cache-id"))
        except OSError:
            marks.append(str(folder))
    return digest(marks)


@functools.cache
def _hello() -> Hello:
    return Hello(socket.gethostname(), _cache_id(), toolchain(), cpu_model())


def hello() -> Hello:
    with _lock:
        return _hello()
