"""`warm`, with no GPU: what it compiles is what a program under the table would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from test_recording import record

import tunefleet
from tunefleet.model import Config, Fields, Target
from tunefleet.runtime import table
from tunefleet.runtime.lookup import Entry, Section

pytestmark = pytest.mark.backend

# Triton compiles for an H100 and launches nothing, so that a program can be recorded and run here.
ABSENT_GPU = """
    import triton
    from tunefleet.backends.triton import builds

    builds._stock_run = triton.JITFunction.run  # with the recorder's watch on it
    builds.compile_only("sm_90", lambda binary: None)
"""

PROGRAM = """
    import sys, torch, triton, triton.language as tl, tunefleet
    from triton.tools.tensor_descriptor import TensorDescriptor
    import absent_gpu

    tunefleet.use(*sys.argv[1:], device="sm_90" if sys.argv[1:] else None)

    @triton.jit
    def plain(x, n, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), n)

    def set_box(arguments):
        arguments["box"].block_shape = [arguments["BLOCK"]]

    @triton.autotune([triton.Config({"BLOCK": block}, num_warps=block // 32, pre_hook=set_box) for block in (32, 64, 128)], key=["n"])
    @triton.heuristics({"HALF": lambda meta: meta["BLOCK"] // 2})
    @triton.jit
    def tuned(box, x, n, BLOCK: tl.constexpr, HALF: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), box.load([n]) + HALF)

    @tunefleet.tunable(space=tunefleet.grid(BLOCK=[256, 512]), key=lambda x: dict(n=len(x)))
    def around(x, *, config):
        plain[(1,)](x, 5, config["BLOCK"])

    x = torch.zeros(1024)
    plain[(1,)](x[1:], 1, 16)
    for n in (16, 17):
        tuned[(1,)](TensorDescriptor.from_tensor(x, [8]), x, n)
    around(x)
"""


def binaries(cache):
    return {file.parent.name for file in Path(cache).glob("*/*.cubin")}


def table_for(recording, choose, target):
    sections = []
    for definition in map(json.loads, (file.read_text() for file in Path(recording).glob("kernels/*/kernel.json"))):
        rows = [row for row in tunefleet.show(recording) if row.kernel == definition["kernel"]]
        entries = [Entry.of(row.key, Config(choose(row)), 1.0, False, {}) for row in rows]
        sections.append(Section.of(definition["kernel"], definition["fingerprint"], target, None, entries, {}))
    Path("t.json").write_text(table.dumps(sections))


def test_triton_kernels_with_and_without_configs(cli, write, monkeypatch):
    write(ABSENT_GPU, "absent_gpu.py")
    script = write(PROGRAM)
    monkeypatch.setenv("TRITON_CACHE_DIR", os.path.abspath("recorded"))
    recorded = record(sys.executable, script)
    assert recorded.returncode == 0, recorded.stderr

    def choose(row):
        block = {16: 64, 17: 128, 1024: 512}[row.key["n"]]
        return dict(BLOCK=block, **({} if block == 512 else dict(num_warps=block // 32, num_ctas=1, num_stages=3)))

    table_for("m.rec", choose, Target("NVIDIA H100 80GB HBM3", "sm_90", Fields()))
    assert "--arch sm_90" in cli("warm m.rec --table t.json", code=2).err
    monkeypatch.setenv("TRITON_CACHE_DIR", os.path.abspath("warmed"))
    warmed = tunefleet.warm("m.rec", "t.json", arch="h100")
    assert (warmed.compiled, warmed.findings) == (4, [])
    assert {b"libcuda.so.1" in helper.read_bytes() for helper in Path("warmed").glob("*/cuda_utils*.so")} == {True}

    monkeypatch.setenv("TRITON_CACHE_DIR", os.path.abspath("needed"))
    subprocess.run([sys.executable, script, "t.json"], check=True)
    assert binaries("warmed") == binaries("needed") != binaries("recorded")


@pytest.mark.slow_backend
def test_tilelang_kernels_with_and_without_configs(cli, write, monkeypatch):
    script = write("""
        import tilelang, tilelang.language as T, torch

        def fill(N, step=1):
            @T.prim_func
            def kernel(A: T.Tensor((N,), "float32")):
                with T.Kernel(N // step) as block:
                    for i in T.serial(step):
                        A[block * step + i] = 1
            return kernel

        jit = tilelang.jit(target="c", target_host="c", execution_backend="cython")
        tuned = tilelang.autotune(configs=[dict(step=2), dict(step=4)])(jit(fill))
        jit(fill)(8)(torch.zeros(8))
        tuned(16)(torch.zeros(16))
    """)
    assert record(sys.executable, script).returncode == 0
    table_for("m.rec", lambda row: dict(step=4), tunefleet.runtime.hardware.target_of(None))
    monkeypatch.setenv("TILELANG_CACHE_DIR", os.path.abspath("warmed"))
    warmed = tunefleet.warm("m.rec", "t.json")
    assert (warmed.compiled, warmed.findings) == (2, [])
    before = set(Path("warmed").rglob("*.so"))
    cli(["run", "--table", "t.json", sys.executable, script])
    assert len(before) >= 2 and set(Path("warmed").rglob("*.so")) == before
