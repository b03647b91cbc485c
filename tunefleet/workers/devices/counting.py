"""Lets torch count GPUs without starting the driver in this process.

Once the driver has started, a process can't choose another GPU, and its forked children can't use any. torch counts
through NVML or amdsmi where it can. With MIG slices, or with neither library, it asks the driver instead.
"""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Iterator

from tunefleet.errors import Unavailable

_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_COUNT = "import torch; print(torch._C._cuda_getDeviceCount())"
_TIMEOUT_S = 120


@functools.cache
def _ask_another_process(visibility: tuple[str | None, ...]) -> int:
    """``visibility`` is only the cache's key. The fork server's children inherit its answer."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _COUNT], capture_output=True, text=True, timeout=_TIMEOUT_S, check=True
        )
        return int(done.stdout.split()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        raise Unavailable(f"can't count this host's GPUs: {error}") from None


def _count() -> int:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if listed.startswith("MIG-"):  # The driver may show a process only one of the slices, but each can have a worker.
        return len([name for name in listed.split(",") if name.strip()])
    return _ask_another_process(tuple(os.environ.get(name) for name in _VISIBILITY_VARIABLES))


@contextlib.contextmanager
def without_starting_the_driver() -> Iterator[None]:
    """Covers ``torch.cuda.device_count`` and ``is_available``, if torch has been imported and was built for GPUs."""
    native = getattr(sys.modules.get("torch"), "_C", None)
    if native is None or not hasattr(native, "_cuda_getDeviceCount"):
        yield
        return
    ask_the_driver = native._cuda_getDeviceCount
    native._cuda_getDeviceCount = _count
    try:
        yield
    finally:
        native._cuda_getDeviceCount = ask_the_driver
