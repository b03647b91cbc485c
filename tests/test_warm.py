"""`warm`, with no GPU: what it compiles is what a program under the table would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from test_recording import record

import tunefleet
from tunefleet.api import warming
from tunefleet.model import Config, Fields, Key, Target
from tunefleet.runtime import table
from tunefleet.runtime.lookup import Entry, Section
from tunefleet.workers import protocol as p

pytestmark = pytest.mark.backend

# Triton compiles for an H100 and launches nothing, so that a program can be recorded and run here.
ABSENT_GPU = """
    import triton
    from tunefleet.backends.triton import absent_device

    absent_device._stock_run = triton.JITFunction.run  # with the recorder's watch on it
    absent_device.compile_only("sm_90", lambda binary: None)
"""

H100 = Target("NVIDIA H100 80GB HBM3", "sm_90", Fields())

LIBRARY = """
    import triton, triton.language as tl

    @triton.autotune([triton.Config({"BLOCK": block}, num_warps=block // 32) for block in (32, 64)], key=["n"])
    @triton.jit
    def edited(x, n, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), n)
"""

PROGRAM = """
    import sys, torch, triton, triton.language as tl, tunefleet
    from triton.tools.tensor_descriptor import TensorDescriptor
    import absent_gpu, library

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

    def prune(configs, arguments, **_):
        return [config for config in configs if config.kwargs["BLOCK"] <= arguments["n"]]

    @triton.autotune([triton.Config({"BLOCK": block}, num_warps=block // 32) for block in (32, 64, 128)], key=["n"], prune_configs_by=dict(early_config_prune=prune))
    @triton.jit
    def pruned(x, n, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), n)

    @tunefleet.tunable(space=tunefleet.grid(BLOCK=[256, 512]), key=lambda x, act: dict(n=len(x)), default=dict(BLOCK=256))
    def around(x, act, *, config):
        plain[(1,)](x, 5, config["BLOCK"])

    x = torch.zeros(1024)
    plain[(1,)](x[1:], 1, 16)
    for n in (16, 17):
        tuned[(1,)](TensorDescriptor.from_tensor(x, [8]), x, n)
    around(x, torch.relu)
    pruned[(1,)](x, 96)
    library.edited[(1,)](x, 8)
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


def config(block):
    return Config(BLOCK=block, **({} if block >= 256 else dict(num_warps=block // 32, num_ctas=1, num_stages=3)))


def definition_file(name):
    files = Path("m.rec").glob("kernels/*/kernel.json")
    return next(file for file in files if json.loads(file.read_text())["kernel"].endswith(f":{name}"))


def section(name, winners, *, target=H100, as_released=False):
    """``winners`` has the block for each n. A block of 64 is the runner-up."""
    definition = json.loads(definition_file(name).read_text())
    key = next(row.key for row in tunefleet.show("m.rec") if row.kernel == definition["kernel"])
    fields = {field: value for field, value in key.items() if not (as_released and field == "act")}
    entries = [
        Entry.of(Key(fields, n=n), config(block), 1.0, False, {config(64).text: 1.2}) for n, block in winners.items()
    ]
    fingerprint = definition["serving"]["version"]["fingerprints"][-1 if as_released else 0]
    return Section.of(definition["kernel"], fingerprint, target, None, entries, {})


def save(*sections):
    path = f"table{len(os.listdir())}.json"
    Path(path).write_text(table.dumps(sections))
    return path


def planned(*tables, **options):
    """With workers that can't import any kernel: the blocks compiled by kernel, those asked about, and the findings."""
    blocks, asked = {}, set()

    def run(plan, options, most_workers):
        while plan.waiting:
            step = plan.waiting.popleft()
            name, task = step.title.rpartition(":")[2], step.task
            if step.asks_about:
                asked.add(name)
                plan.hear(step, p.Warmed("ImportError: no GPU"))
            elif chosen := task.config or task.what.recorded:
                blocks.setdefault(name, set()).add(chosen["BLOCK"])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(warming, "_run", run)
        findings = tunefleet.warm("m.rec", *tables, **{"arch": "sm_90", **options}).findings
    return blocks, asked, "\n".join(map(str, findings))


def check_that_it_chooses_as_serving_does():
    old_triton = Target(H100.device, H100.arch, Fields(triton="3.0.0"))
    newer = save(section("tuned", {16: 128, 17: 128}), section("pruned", {96: 64}))
    for first in (
        section("tuned", {99: 64}),
        section("tuned", {16: 64}),
        section("tuned", {16: 64}, target=old_triton),
    ):
        blocks, asked, _ = planned(save(first), newer)
        assert (blocks["tuned"], blocks["pruned"], asked) == ({128}, {64}, set())
    assert "stale, as it was tuned with triton 3.0.0" in planned(save(first))[2]

    released = save(
        section("tuned", {16: 64, 17: 64}, as_released=True), section("around", {1024: 512}, as_released=True)
    )
    blocks, _, _ = planned(released, exact_only=True)
    assert (blocks["tuned"], blocks["around"]) == ({64}, {512})

    nearby = save(section("tuned", {99: 128}), section("pruned", {128: 128}))
    blocks, asked, findings = planned(nearby)
    assert (blocks["tuned"], blocks["pruned"], asked) == ({128}, {128, 64}, {"pruned"})
    assert (
        "pruned: on 1 key with no winner" in findings
        and "ImportError: no GPU" in findings
        and ":tuned:" not in findings
    )
    blocks, _, findings = planned(nearby, exact_only=True)
    assert blocks["tuned"] == {32} and "tuned: no table answers for 2 keys, so it will tune itself" in findings

    before = definition_file("tuned").read_text()
    definition_file("tuned").write_text(before.replace('"has_reference":false', '"has_reference":true'))
    assert "checks each shape against a reference" in planned(nearby)[2]
    definition_file("tuned").write_text(before)

    assert "no table has anything for sm_80, only for sm_90" in planned(nearby, arch="sm_80")[2]
    assert "any of the recording's kernels" in planned(save(Section.of("other", "", H100, None, [], {})))[2]


def test_triton_kernels_with_and_without_configs(cli, write, monkeypatch):
    write(ABSENT_GPU, "absent_gpu.py")
    library, script = write(LIBRARY, "library.py"), write(PROGRAM)
    monkeypatch.setenv("TRITON_CACHE_DIR", os.path.abspath("recorded"))
    recorded = record(sys.executable, script)
    assert recorded.returncode == 0, recorded.stderr
    check_that_it_chooses_as_serving_does()

    winners = dict(tuned={16: 64, 17: 128}, around={1024: 512}, pruned={128: 128}, edited={8: 64})
    path = save(*(section(name, blocks) for name, blocks in winners.items()))
    assert "--arch sm_90" in cli(f"warm m.rec --table {path}", code=2).err
    assert "--arch sm_90" in cli("warm m.rec --arch cpu", code=2).err
    library.write_text("\n" + library.read_text())  # A kernel's line is part of Triton's cache key.
    monkeypatch.setenv("TRITON_CACHE_DIR", os.path.abspath("warmed"))
    warmed = tunefleet.warm("m.rec", path, arch="h100")
    assert (warmed.compiled, warmed.findings) == (6, [])
    assert {b"libcuda.so.1" in helper.read_bytes() for helper in Path("warmed").glob("*/cuda_utils*.so")} == {True}

    monkeypatch.setenv("TRITON_CACHE_DIR", os.path.abspath("needed"))
    subprocess.run([sys.executable, script, path], check=True)
    assert binaries("warmed") == binaries("needed") != binaries("recorded")

    script.write_text("\n" + script.read_text())
    findings = planned(path)[2]
    assert all(f"{name}: {script.name} changed since it was recorded" in findings for name in ("plain", "tuned"))

    for log in Path("m.rec").glob("processes/*.jsonl"):  # What is left is as from a program of plain kernels.
        log.write_text("")
    assert "`tunefleet warm` can compile" in cli("show m.rec").err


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
    script.write_text(script.read_text().replace("= 1", "= 2"))
    monkeypatch.setattr(warming, "_run", lambda *args, **kwargs: None)
    assert ["changed since" in each.message for each in tunefleet.warm("m.rec", "t.json").findings] == [True, True]
