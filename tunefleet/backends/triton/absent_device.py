"""Compiles Triton kernels for a GPU that is not there, and reads what they would use of it."""

from __future__ import annotations

import dataclasses
import functools
import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

import triton
from triton.runtime.jit import JITFunction

from tunefleet.backends.base import CompileFailure
from tunefleet.model import Resources, Status

_MOST_THREADS = 1024  # of one block, on NVIDIA's GPUs and on AMD's
_stock_run = JITFunction.run


@dataclasses.dataclass
class _AbsentDevice:
    """Takes the place of Triton's driver, with only what a compile asks of one."""

    target: Any

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return self.target

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"Triton's driver has no {name} without a GPU")


def compile_only(arch: str, compiled: Callable[[Any], None]) -> None:
    """From now on, a launch in this process compiles for ``arch``, gives ``compiled`` its binary, and runs nothing."""
    from triton.backends.compiler import GPUTarget

    if arch.startswith("sm_"):
        target = GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
    else:
        warp_size = 64 if arch.startswith("gfx9") else 32
        target = GPUTarget("hip", arch, warp_size)
    triton.runtime.driver.set_active(_AbsentDevice(target))

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        kernel = _stock_run(self, *args, **{**kwargs, "warmup": True})
        compiled(kernel)
        return kernel

    JITFunction.run = run


def _number_after(label: str, text: str) -> int | None:
    found = re.search(rf"{label}:\s*(\d+)", text)
    return int(found[1]) if found else None


@functools.lru_cache(maxsize=4096)
def registers_and_spills(kernel: Any) -> Resources:
    """As the driver would report them when it loads the binary. Raises if it would refuse the block's threads."""
    threads = kernel.metadata.num_warps * kernel.metadata.target.warp_size
    if threads > _MOST_THREADS:
        raise CompileFailure(Status.OUT_OF_RESOURCES, f"threads: needs {threads}, and a block has {_MOST_THREADS}")
    if assembly := kernel.asm.get("amdgcn"):
        return Resources(_number_after(r"\.vgpr_count", assembly), _number_after(r"\.vgpr_spill_count", assembly))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    stack_bytes = _number_after("STACK", usage)
    return Resources(_number_after("REG", usage), None if stack_bytes is None else stack_bytes // 4)
