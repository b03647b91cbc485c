"""Tables under torch.compile. With no GPU, Inductor's program runs on the CPU, and the kernel in Triton's interpreter."""

import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

import tunefleet

# Serves tables that give each of three shapes its own tile, and prints the tiles that ran.
CHECK = """
import sys, torch, triton, tunefleet
from triton.runtime import Autotuner

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
benchmarks, bench = [], Autotuner._bench
Autotuner._bench = lambda *args, **kwargs: benchmarks.append(1) or bench(*args, **kwargs)
if DEVICE == "cpu":
    import interpreted
else:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    inductors = CachingAutotuner.bench
    CachingAutotuner.bench = lambda self, *a, **k: benchmarks.extend([1] * ("gemm" in self.fn.__name__)) or inductors(self, *a, **k)

import compiled
from tunefleet.model import Config, Fields, Target
from tunefleet.runtime import hardware, table
from tunefleet.runtime.fingerprint import fingerprint
from tunefleet.runtime.lookup import Entry, Section
from tunefleet.backends.triton.calls import AutotunerCall

SHAPES = (40, 200, 1000)

def use(tiles, dtypes="float32,float32,float32,int32"):
    key = dict(OUT="float32", bias=None, dtype="float32", dtypes=dtypes, layout="contiguous")
    configs = [Config(TILE=tile, num_warps=4, num_ctas=1, num_stages=3) for tile in tiles]
    entries = [Entry.of(Fields(key, M=M), config, 1.0, True, {}) for M, config in zip(SHAPES, configs)]
    version = fingerprint(*AutotunerCall(compiled.gemm, (), {}, launch=None).code)
    section = Section.of("compiled:gemm", version, hardware.target_of(torch.device(DEVICE)), None, entries, {})
    open("t.json", "w").write(table.dumps([section]))
    tunefleet.use("t.json")

def tiles_run(function):
    ran = []
    for M in SHAPES:
        a, b = torch.randn(M, 32, device=DEVICE), torch.randn(32, 32, device=DEVICE)
        for _ in range(3):
            c, tile = function(a, b)
        torch.testing.assert_close(c, compiled.reference(a, b)[0], rtol=1e-3, atol=1e-3)
        ran.append(tile.item())
    return tuple(ran)

for how in sys.argv[1:]:
    name, options = how.split(" ", 1)
    torch.compiler.reset()
    operator = getattr(compiled, name)
    function = torch.compile(lambda a, b: operator(a, b), fullgraph=True, **eval(f"dict({options})"))
    if DEVICE == "cuda" and how == sys.argv[1]:  # It is compiled and cached before there is any table.
        tunefleet.use(None)
        tiles_run(function)
        assert benchmarks
    benchmarks.clear()
    for tiles in ((16, 32, 64), (64, 16, 32)):
        use(tiles)
        assert tiles_run(function) == tiles, (how, tiles)
    assert not benchmarks, how
    print("served", how, dict(torch._dynamo.utils.counters["stats"]), dict(torch._dynamo.utils.counters["aot_autograd"]), flush=True)
use((16, 16, 16), dtypes="int8")
tiles_run(function)
assert benchmarks  # With no entry that fits, it tunes as Inductor would: once for each graph.
benchmarks.clear()
tiles_run(function)
assert not benchmarks
"""

# Makes torch take Triton for usable, and has each jitted function run in the interpreter.
INTERPRETED = """
import torch.utils._triton, triton
from triton.runtime.interpreter import InterpretedFunction

torch.utils._triton.has_triton = lambda: True
triton.JITFunction.run = lambda self, *args, **kwargs: InterpretedFunction(self.fn).run(*args, **kwargs)
triton.runtime.Autotuner.do_bench = staticmethod(lambda call, quantiles: call() or [1.0] * 3)
"""


@pytest.fixture(autouse=True)
def program(write, monkeypatch, tmp_path):
    shutil.copy(ROOT / "tests" / "programs" / "compiled.py", ".")
    write(CHECK, "check.py")
    write(INTERPRETED, "interpreted.py")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))


def check(*ways):
    done = subprocess.run([sys.executable, "check.py", *ways], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    print(done.stdout)


def test_a_compiled_launch_follows_the_table():
    check("as_operator dynamic=True")


FILL = """
import torch, triton, triton.language as tl

@triton.autotune([triton.Config(dict(TILE=tile)) for tile in {tiles}], key=["n"], prune_configs_by={pruning})
@triton.jit
def kernel(out, n, VALUE: tl.constexpr, TILE: tl.constexpr):
    places = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(out + places, {factor} * VALUE, places < n)

@torch.library.triton_op("tests::fill", mutates_args=())
def fill(x: torch.Tensor, value: float) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(kernel)[lambda meta: (triton.cdiv(len(x), meta["TILE"]),)](out, len(x), VALUE=value)
    return out
"""

EDITS = """
import gc, importlib, linecache, sys
import interpreted, pytest, torch, triton, tunefleet
from tunefleet.backends import interception
from tunefleet.model import Config

sys.dont_write_bytecode = True
benchmarks, bench = [], triton.runtime.Autotuner._bench
triton.runtime.Autotuner._bench = lambda *args, **kwargs: benchmarks.append(1) or bench(*args, **kwargs)

def edit(tiles=(16, 32), factor=1, pruning=None):
    open("ops.py", "w").write(open("template").read().format(tiles=tiles, factor=factor, pruning=pruning))
    linecache.clearcache()
    importlib.invalidate_caches()
    sys.modules.pop("ops", None)
    return importlib.import_module("ops")

def filled(ops, value=7.0):
    torch.compiler.reset()
    benchmarks.clear()
    return set(torch.compile(lambda x: ops.fill(x, value), dynamic=False)(torch.zeros(16)).tolist())

tunefleet.use(misses="misses.jsonl")
gc.freeze()
ops = edit()
assert filled(ops) == {7} and len(benchmarks) == 2
assert filled(ops) == {7} and not benchmarks
assert filled(ops, value=8.0) == {8} and len(benchmarks) == 2
with interception.intercepting(lambda call: call.run(Config(TILE=4))), pytest.warns(match="no grid"):
    assert filled(ops, value=9.0) == {9}
assert filled(edit(tiles=(4, 8))) == {7}
assert filled(edit(factor=2)) == {14}
assert filled(edit(pruning="dict(early_config_prune=lambda *_, **__: [triton.Config(dict(TILE=2))])")) == {7}
"""


def test_a_compiled_launch_is_right_after_edits_and_with_configs_that_were_not_listed(write):
    write(FILL, "template")
    done = subprocess.run([sys.executable, write(EDITS, "edits.py")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def test_a_table_does_not_stop_a_tunable_from_being_compiled():
    import torch

    def compiled(function, **options):
        return torch.compile(function, backend="eager", **options)(torch.ones(1))

    space = dict(space=tunefleet.grid(by=[1, 2]), default=dict(by=2))
    scale = tunefleet.tunable(**space)(lambda x, config: config["by"] * x)
    keyless = tunefleet.tunable(**space, key=lambda x: dict(M=x.shape[5]))(lambda x, config: config["by"] * x)
    tunefleet.use(misses="misses.jsonl")
    try:
        with pytest.warns(UserWarning, match="only its default"):
            assert compiled(lambda x: scale(x), fullgraph=True) == 2
        with pytest.warns(UserWarning, match="only its default"):
            assert compiled(lambda x: torch.cond(x.sum() > 0, lambda y: scale(y), lambda y: -y, (x,))) == 2
        assert compiled(lambda x: -scale(x)) == -2
        assert tunefleet.stats()["default"] == 1
        with pytest.warns(UserWarning, match="lookup fails"):
            assert compiled(lambda x: keyless(x)) == 2
        tunefleet.use(misses="misses.jsonl", strict=True)
        with pytest.raises(Exception, match=r"NoAnswer.* only its default"):
            compiled(lambda x: +scale(x), fullgraph=True)
    finally:
        tunefleet.use(None)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["directly", "as_operator"])
def test_a_compiled_launch_follows_the_table_in_every_mode(name, monkeypatch):
    if name == "directly":
        monkeypatch.setenv("NO_PRUNER", "1")
    ways = [f"{name} {options}" for options in ("dynamic=False", "dynamic=True", "mode='reduce-overhead'")]
    check(*ways)
    check(ways[1])  # from Inductor's caches


@pytest.mark.gpu
def test_workloads_and_recordings_see_a_compiled_launch(cli, monkeypatch):
    monkeypatch.setenv("NO_PRUNER", "1")
    assert [winner.kernel for winner in tunefleet.tune("compiled.py:work", [dict(M=256)]).winners] == ["compiled:gemm"]
    code = "import torch, compiled as c; f = torch.compile(c.directly); [f(*torch.randn(2, 32, 32).cuda()) for _ in range(3)]"
    cli(["record", "-o", "m.rec", "--", sys.executable, "-c", code])
    assert [(row.kernel, row.calls, row.tunable) for row in tunefleet.show("m.rec")] == [("compiled:gemm", 3, True)]
