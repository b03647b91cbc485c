"""Up to version 3.6, Triton follows a compile with a C module for the kernel's signature, which takes as long.

Here that module is built beside the compile, wherever the compile is done.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any

_builders: dict[str, threading.Thread] = {}  # by signature


def _build(source: Any) -> None:
    """Once the module is in the cache, this fails for want of the compile's metadata. A launch reports real errors."""
    from triton.backends.nvidia import driver

    if hasattr(driver, "make_launcher"):
        with contextlib.suppress(Exception):
            driver.CudaLauncher(source, metadata=None)


def start(source: Any, target: Any) -> None:
    signature = repr(source.signature)
    if target.backend == "cuda" and signature not in _builders:
        builder = threading.Thread(target=_build, args=(source,), daemon=True)
        builder.start()
        _builders[signature] = builder


def wait(source: Any) -> None:
    if builder := _builders.get(repr(source.signature)):
        builder.join()
