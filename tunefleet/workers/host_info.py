"""What this host is and what it has installed, found without importing torch or touching a device."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import socket
import tempfile
import threading
import uuid
from pathlib import Path

import psutil

from tunefleet.backends.registry import BACKENDS
from tunefleet.model import Fields, digest
from tunefleet.runtime.hardware import cpu_model, installed_version
from tunefleet.workers.protocol import Hello

DEVICE_VARIABLE = "TUNEFLEET_DEVICE"  # names a Device class of the user's own
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "/dev/davinci_manager")  # NVIDIA, WSL, AMD and Ascend
_TEST_FILE_BYTES = 16 << 20  # more than a compile writes
_hello_lock = threading.Lock()


def may_have_accelerator() -> bool:
    return DEVICE_VARIABLE in os.environ or any(map(os.path.exists, _DRIVER_FILES))


def accelerator_needs_torch() -> bool:
    """Whether opening an accelerator will import torch. A device class of the user's own may not."""
    return DEVICE_VARIABLE not in os.environ


def usable_cores() -> int:
    """The cores that this process may run on, or its container's quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else (os.cpu_count() or 1)
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = file.read().split()
        cores = min(cores, max(1, int(quota) // int(period)))
    return cores


@functools.cache
def memory_limit_bytes() -> int:
    """The host's memory, or its container's limit if that is less."""
    limits = [psutil.virtual_memory().total]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError), open(path) as file:
            limits.append(int(file.read()))
    return int(min(limits))


def disks_are_sound() -> bool:
    """Whether a file can be written wherever the compilers write theirs."""
    folders = [Path(tempfile.gettempdir()), *(Path(each.cache_folder()).expanduser() for each in BACKENDS.values())]
    try:
        for folder in folders:
            if folder.is_dir():
                with tempfile.TemporaryFile(dir=folder) as file:
                    file.write(bytes(_TEST_FILE_BYTES))
    except OSError:
        return False
    return True


def toolchain() -> Fields:
    """The version of everything here that builds or runs kernels."""
    versions: dict[str, str | None] = {"python": ".".join(platform.python_version_tuple()[:2])}
    for package in ("torch", "torch-npu"):
        versions[package] = installed_version(package)
    for backend in BACKENDS.values():
        installed = {package: installed_version(package) for package in backend.packages}
        versions.update(installed)
        if any(installed.values()):
            versions.update(backend.tool_versions())
    return Fields({name: version for name, version in sorted(versions.items()) if version})


def _cache_id() -> str:
    """Equal for two processes only if a kernel that one compiles is in the other's cache."""
    parts = [socket.gethostname()]
    for backend in BACKENDS.values():
        folder = Path(backend.cache_folder()).expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Containers can agree in host name and paths and still have their own files, so each folder gets a random
            # id. It is kept as a symbolic link, which is created with its content in one step.
            with contextlib.suppress(FileExistsError):
                (folder / "tunefleet-cache-id").symlink_to(uuid.uuid4().hex)
            parts.append(os.readlink(folder / "tunefleet-cache-id"))
        except OSError:
            parts.append(str(folder))
    return digest(parts)


@functools.cache
def _hello() -> Hello:
    return Hello(host=socket.gethostname(), cache=_cache_id(), toolchain=toolchain(), cpu=cpu_model())


def hello() -> Hello:
    """How a worker of this host introduces itself. All the workers' threads ask at once, and only one works it out."""
    with _hello_lock:
        return _hello()
