"""Takes every config of triton_vector_add through Triton-Ascend's front end. `.ci/ascend` runs this.

Each goes the way of a trial, with a worker's hooks in place, up to the stage that needs CANN.
"""

import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import MLIRCompilationError

from tunefleet.backends import interception
from tunefleet.backends.registry import BACKENDS
from tunefleet.kernels.triton_vector_add import exp_add
from tunefleet.model import Target
from tunefleet.workers import blame, host_info

SOC, N = "Ascend910B3", 100_003


class Observer:
    max_shared_bytes, stop_at_launch, compiles = None, False, 0

    def require_accelerator(self, advice):
        assert "Triton" in advice

    def compile(self, build, here):
        self.compiles += 1
        return here()


def front_end(config, dtype):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        try:
            exp_add(torch.zeros(N, dtype=dtype), torch.zeros(N, dtype=dtype), config=config)
        except MLIRCompilationError as error:
            assert "ASCEND_HOME_PATH" in str(error) and blame.machine_fault(error), error
        else:
            raise AssertionError("this check is for a host without CANN")
        (ttir,), (linalg,) = (list(Path(cache).glob(f"*/*.{stage}")) for stage in ("ttir", "ttadapter"))
        assert "tt.load" in ttir.read_text() and "math.exp" in linalg.read_text()
        assert f"{config['BLOCK']}xf32" in linalg.read_text() and "tt.load" not in linalg.read_text()


def main():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("npu", SOC, 0),
        )
    )
    observer = Observer()
    interception.set_observer(observer)
    BACKENDS["triton"].observe()
    configs = [*exp_add.space_for(dict(N=N), Target(SOC, SOC, host_info.toolchain())), exp_add.default]
    for config in configs:
        for dtype in (torch.float32, torch.float16):
            front_end(config, dtype)
    assert observer.compiles == 2 * len(configs) > 2
    print(f"{observer.compiles} compiles went through ttir and ttadapter")


if __name__ == "__main__":
    main()
