"""``check`` with no GPU: what it finds, and what it must not call a fault."""

import shutil

import pytest

import tunefleet
from tunefleet.workers import blame
from tunefleet.workers.tasks.lack_of_gpu import excuse_for

TRITON = """
import torch, triton, triton.language as tl, tunefleet
from triton.language.extra import libdevice

@triton.jit
def kernel(a, b, c, K, BM: tl.constexpr, BK: tl.constexpr, HOW: tl.constexpr):
    rows = tl.arange(0, BM)
    total = tl.zeros((BM, BM), tl.float32)
    for step in range(K // BK):
        depth = step.to(tl.int32) * BK + tl.arange(0, BK)
        left = tl.load(a + rows[:, None] * K + depth[None, :], rows[:, None] < 16)
        right = tl.load(b + depth[:, None] * 16 + rows[None, :], rows[None, :] < 16)
        total = tl.dot(left * 2, right, total)
    if HOW == "assembly":
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, is_pure=True, pack=1)
    inside = (rows[:, None] < 16) & (rows[None, :] < 16)
    tl.store(c + rows[:, None] * 16 + rows[None, :], libdevice.tanh(total / 64), inside)

SPACE = [
    dict(BM=24, BK=32, HOW=""),  # It is no power of two, and comes first.
    dict(BM=16, BK=32, HOW=""),
    dict(BM=16, BK=64, HOW=""),  # It leaves out the end of K.
    dict(BM=256, BK=256, HOW="", num_stages=3, num_warps=16),
    dict(BM=16, BK=32, HOW="assembly"),
]

@tunefleet.tunable(space=SPACE)
def matmul(a, b, *, config):
    {first_line}
    c = a.new_empty(16, 16)
    kernel[(1,)](a, b, c, a.shape[1], **config)
    return c

@tunefleet.workload(matmul, reference=lambda a, b: (a.float() @ b.float() / 32).tanh())
def work():
    return torch.randn(16, 96).bfloat16(), torch.randn(96, 16).bfloat16()
"""


@pytest.mark.backend
@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_planted_faults_are_found_and_a_bfloat16_product_is_right(cli, write, where):
    write(TRITON.format(first_line="pass"))
    found = cli.json("check work.py:work --all-configs --arch sm_90", code=1)["configs"]
    last = "compiled" if where == "cpu" else "ok"
    assert [each["status"] for each in found] == ["compile_error", "ok", "wrong", "out_of_resources", last]
    uneven, right, _, _, assembly = found
    assert "power of 2" in uneven["message"] and 'work.py", line 7' in uneven["message"]
    assert right["registers"] > 0 and right["spills"] == 0 and right["shared_bytes"] > 0 and right["verified"]
    assert ("interpreter can't run kernel" in assembly["message"]) == (where == "cpu")


@pytest.mark.backend
@pytest.mark.slow_backend
@pytest.mark.parametrize("arch, is_known", [("gfx942", True), ("gfx1100", False)])
def test_a_check_says_when_it_does_not_know_what_fits_an_architecture(write, arch, is_known):
    write(TRITON.format(first_line="pass").replace("BM=24", "BM=32"))
    notes = []
    tunefleet.check("work.py:work", arch=arch, note=notes.append)
    assert any(f"does not know {arch}" in note for note in notes) != is_known


@pytest.mark.backend
@pytest.mark.slow_backend
def test_a_right_config_that_could_not_be_compiled_says_so(cli, write):
    needs_a_gpu = "assert config['BM'] != 16 or triton.knobs.runtime.interpret, 'No CUDA GPUs are available'"
    write(TRITON.format(first_line=needs_a_gpu).replace("BM=24", "BM=32"))
    shown = cli("check work.py:work --all-configs --arch sm_90", code=1).out
    assert "1 config right, but it was not compiled for sm_90: its host code needs a GPU" in shown


@pytest.mark.backend
@pytest.mark.slow_backend
def test_host_code_that_insists_on_a_gpu_is_checked_all_the_same(cli, write):
    write(TRITON.format(first_line="assert a.is_cuda and torch.cuda.get_device_capability(a.device) == (9, 0)"))
    shown = cli("check work.py:work --all-configs", code=1).out
    assert "1 compile_error, 1 right, 1 wrong, 1 out_of_resources, 1 compiled but not run" in shown


@pytest.mark.backend
@pytest.mark.slow_backend
def test_the_interpreter_agrees_with_torch_on_bfloat16_and_refuses_fp8(write):
    write("""
        import torch, triton, triton.language as tl, tunefleet

        @triton.jit
        def kernel(x, out, OP: tl.constexpr):
            at = tl.arange(0, 64)
            v = tl.load(x + at)
            if OP == 0: v = tl.where(v > 0.5, v * v - 1, -v)
            if OP == 1: v = tl.maximum(v, 0) + tl.sum(v) + tl.max(v)
            if OP == 2: v = (v * 8).to(tl.int32).to(tl.bfloat16) + v.to(tl.float16).to(tl.bfloat16)
            if OP == 3: v = tl.cumsum(tl.abs(v), 0) + tl.argmax(v, 0)
            if OP == 4: v = v.to(tl.float8e4nv).to(tl.bfloat16)
            tl.store(out + at, v)

        @tunefleet.tunable(space=[dict(num_warps=1)])
        def run(x, op, *, config):
            out = torch.empty_like(x)
            kernel[(1,)](x, out, op, **config)
            return out

        def reference(v, op):
            return [
                torch.where(v > 0.5, v * v - 1, -v),
                v.relu() + v.sum() + v.max(),
                (v * 8).int().bfloat16() + v,
                v.abs().float().cumsum(0) + v.argmax(),
                v.to(torch.float8_e4m3fn).bfloat16(),
            ][op]

        @tunefleet.workload(run, reference=reference)
        def work(op): return torch.randn(64).bfloat16(), op
    """)
    found = tunefleet.check("work.py:work", [dict(op=op) for op in range(5)], "sm_90", all_configs=True)
    assert [each.status for each in found.configs] == ["ok"] * 4 + ["compiled"]


@pytest.mark.backend
@pytest.mark.slow_backend
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_tilelang_kernels_are_compiled_for_an_absent_gpu(cli, write):
    write(f"""
        import sys, tilelang, torch, tunefleet
        sys.path.append({str(__file__).replace("tests/test_check_spaces.py", "benchmarks")!r})
        from race_tilelang_kernel import tl_gemm

        @tunefleet.tunable(space=[dict(bm=64, bk=32), dict(bm=128, bk=32), dict(bm=256, bk=512)])
        def matmul(a, *, config):
            c = torch.empty_like(a)
            tilelang.jit(tl_gemm)(512, 512, 512, bn=64, stages=2, threads=128, **config)(a, a, c)
            return c

        @tunefleet.workload(matmul, reference=lambda a: a.float() @ a.float().T)
        def work(): return torch.randn(512, 512).half()
    """)
    found = cli.json("check work.py:work --all-configs --arch sm_90", code=1)["configs"]
    assert [each["status"] for each in found] == ["compiled", "compiled", "out_of_resources"]
    assert found[1]["registers"] > 0 and found[1]["shared_bytes"] > 0 and "no interpreter" in found[1]["message"]


def test_the_one_line_test_passes_only_if_every_config_is_right(write):
    write("""
        import os, time, tunefleet
        spoilt = []
        @tunefleet.tunable(space=lambda: [dict(way=way) for way in os.environ["WAYS"].split()])
        def double(x, *, config):
            if config["way"] == "crashes": os.abort()
            if config["way"] == "hangs": time.sleep(60)
            if config["way"] == "spoils": spoilt.append(1)
            return 2 * x + len(spoilt)
        @tunefleet.workload(double, reference=lambda x: 2 * x)
        def work(): return (1,)
    """)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WAYS", "a b c")
        tunefleet.check("work.py:work", all_configs=True).assert_ok()
        patch.setenv("WAYS", "a spoils b crashes c hangs d")
        found = tunefleet.check("work.py:work", all_configs=True, timeout=1, compile_workers=1)
    assert [each.status for each in found.configs] == ["ok", "wrong", "ok", "crashed", "ok", "not_run", "ok"]
    with pytest.raises(AssertionError, match=r"(?s)3 of 7 configs.*wrong: work:double .* way=spoils"):
        found.assert_ok()
    found.assert_ok(allow=["wrong", "crashed", "not_run"])


SCALED = """
import torch, triton, triton.language as tl, tunefleet

@triton.jit
def kernel(x, out, up, down=1e-3, B: tl.constexpr = 8):
    at = tl.arange(0, B)
    tl.store(out + at, tl.load(x + at) * up * down)

@tunefleet.tunable(space={space})
def scale(x, *, config):
    gpu_tiles = {{8: 8, 6: 6}}
    out, tile = torch.empty_like(x), gpu_tiles[config["B"]]
    kernel[(1,)](x, out, 1e3, **{{**config, "B": tile}})
    return out

@tunefleet.workload(scale, reference=lambda x: x)
def work(): return (torch.full((8,), 500.0).half(),)
"""


@pytest.mark.backend
@pytest.mark.slow_backend
def test_a_float_argument_is_a_float32_and_a_fault_that_names_a_gpu_is_still_a_fault(write):
    write(SCALED.format(space=[dict(B=8), dict(B=8, num_ctas=2), dict(B=4)]))
    right, clustered, missing = tunefleet.check("work.py:work", arch="sm_80", all_configs=True).configs
    assert (right.status, clustered.status, missing.status) == ("ok", "error", "error")
    assert "num_ctas" in clustered.message and "KeyError" in missing.message


@pytest.mark.backend
@pytest.mark.slow_backend
def test_the_compiler_judges_what_the_interpreter_refuses_on_the_cpu(cli, write):
    write(SCALED.format(space=[dict(B=6)]))
    assert "power of 2" in cli("check work.py:work --arch cpu", code=1).err


@pytest.mark.parametrize(
    ("message", "is_excused"),
    [
        ("AssertionError: Torch not compiled with CUDA enabled", True),
        ("RuntimeError: 0 active drivers ([]). There should only be one.", True),
        ("ValueError: x must be a CUDA tensor", True),
        ("RuntimeError: CUDA is not available", True),
        ('AssertionError\n  File "a.py", line 3, in f\n    assert x.is_cuda and y.is_cuda', True),
        ('KeyError: 4\n  File "/cuda/only/a.py", line 3, in f\n    tiles[4]  # only on a GPU', False),
        ("NameError: name 'gpu_tiles' is not defined", False),
        ("ValueError: num_ctas > 1 requires NVIDIA SM90+ (Hopper)", False),
        ("ValueError: this tile needs a GPU with more shared memory", False),
    ],
)
def test_only_the_lack_of_a_gpu_excuses_an_error(message, is_excused):
    assert bool(excuse_for(message)) == is_excused


def test_the_one_line_test_fails_if_a_case_was_never_checked(write):
    write("""
        import tunefleet
        @tunefleet.tunable(space=[dict(way=1), dict(way=2)])
        def double(x, *, config): return 2 * x
        @tunefleet.workload(double, reference=lambda x: 2 * x)
        def work(x):
            assert x == 1, "No CUDA GPUs are available"
            return (x,)
    """)
    found = tunefleet.check("work.py:work", [dict(x=1), dict(x=2)], all_configs=True)
    assert [each.status for each in found.configs] == ["ok", "ok"]
    with pytest.raises(AssertionError, match=r"(?s)not every kernel was checked.*needs a GPU"):
        found.assert_ok()
    found.assert_ok(allow="not_run")


def test_the_one_line_test_fails_if_a_kernel_was_skipped(write):
    write("""
        import functools, tunefleet
        @tunefleet.tunable(space=[dict(way=1), dict(way=2)])
        def double(x, *, config): return 2 * x
        @tunefleet.tunable(space=[dict(way=1), dict(way=2)])
        def halve(x, *, config): return x / 2
        half = functools.cache(lambda: halve(1.0))  # Only the first run calls it.
        def both(x): return double(x) * half()
        @tunefleet.workload(both, reference=lambda x: x)
        def work(): return (1.0,)
    """)
    found = tunefleet.check("work.py:work", all_configs=True)
    assert [each.status for each in found.configs] == ["ok", "ok"] and len(found.unchecked) == 1
    with pytest.raises(AssertionError, match="halve is skipped"):
        found.assert_ok()


def test_a_sample_of_a_huge_space_does_not_pass_for_all_its_configs(write):
    write("""
        import tunefleet
        space = tunefleet.grid(**{name: range(100) for name in "abcde"})
        @tunefleet.tunable(space=space, where=lambda config: sum(config.values()) % 400 == 50)
        def double(x, *, config): return 2 * x
        @tunefleet.workload(double, reference=lambda x: 2 * x)
        def work(): return (1,)
    """)
    with pytest.raises(tunefleet.BadInput, match="too many configs"):
        tunefleet.check("work.py:work", all_configs=True)


def test_a_compilers_errors_come_before_its_warnings():
    warnings = "common.h(621): warning #1444-D: type was declared deprecated\n    longlong4 result;\n    ^\n" * 40
    errors = '/tmp/x/k.cu(30): error: identifier "foo" is undefined\n    foo();\n/tmp/x/k.cu(31): error #20: more\n'
    lines = blame.message_of(RuntimeError(f"source\nCompilation error:\n{warnings}{errors}")).splitlines()
    assert lines[0].endswith('error: identifier "foo" is undefined') and "#20" in lines[2] and len(lines) == 3
