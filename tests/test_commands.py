"""The commands and the Python API, end to end."""

import subprocess
import sys
from pathlib import Path

import pytest

import tunefleet
from tunefleet.api.queries import trials


@pytest.fixture(params=["local", pytest.param("ray", marks=pytest.mark.slow_backend)])
def pool(request):
    if request.param == "local":
        return ""
    cluster = request.getfixturevalue("ray_cluster")
    cluster.add_node(num_cpus=2)
    return f"--ray {cluster.address}"


def test_both_pools_tune_resume_and_survive_a_crash(cli, workloads, pool):
    result = cli.json(f"tune plain.py:sums N=4,8 {pool}")
    assert (result["job"], result["measured"], result["reused"]) == (1, 9, 0)  # `where` prunes three
    assert [(w["key"], w["config"]["wait_ms"], w["match"], w["verified"]) for w in result["winners"]] == [
        ({"N": n}, 1, "exact", True) for n in (4, 8)
    ]
    again = cli.json(f"tune plain.py:sums N=4,8 {pool}")
    assert (again["measured"], again["reused"], again["winners"]) == (0, 9, result["winners"])
    assert cli.json("best total") == result["winners"]
    cli(f"tune planted.py:faults --trials 3 --strategy exhaustive {pool}")
    assert [trial.status for trial in trials("double")] == ["ok", "wrong", "crashed"]
    assert [device["arch"] for device in cli.json(f"devices {pool}")] == ["cpu"]


@pytest.mark.backend
def test_the_built_in_tilelang_gemm_is_compiled_by_other_workers(cli, pool, tmp_path, monkeypatch):
    result = cli(
        f"tune tilelang_gemm M=50 N=70 K=33 --trials 3 {pool} --json", env={"TILELANG_CACHE_DIR": str(tmp_path)}
    )
    assert (result.json["measured"], result.json["cache_misses"]) == (3, 0) and "TileLang" not in result.err
    assert all(trial.status == "ok" and trial.compile_s > 0 for trial in trials("tilelang_gemm"))
    if not pool:
        assert "gemm" in cli("repro 1 --show-source --dump out", env={"TILELANG_CACHE_DIR": str(tmp_path)}).out
        assert sorted(path.name for path in Path("out").iterdir()) == ["gemm.cpp", "gemm.tir.py"]


@pytest.mark.backend
@pytest.mark.slow_backend
def test_a_triton_kernel_with_no_gpu_is_checked_and_compiled_but_not_timed(cli):
    ran = cli("tune triton_gemm M=64 N=64 K=64 --json", code=3, env={"TRITON_INTERPRET": "1"})
    assert "need a GPU" in ran.err and not ran.out and not trials()
    for arch in ("sm_90", "gfx942"):
        interpreted, compiled = cli.json(f"check triton_gemm M=17 N=40 K=50 --arch {arch}")
        assert (interpreted["ran_on"], interpreted["status"]) == ("Triton's interpreter", "ok")
        assert (compiled["ran_on"], compiled["status"]) == (arch, "compiled") and compiled["shared_bytes"] > 0


def test_queries(cli, workloads, store):
    table = cli("tune plain.py:sums N=8,64").out
    assert all(word in table for word in ("wait_ms=1", "±", "TFLOP/s", "baseline", "timer: wall", "12 trials measured"))
    (near,) = cli.json("best total --arch CPU N=50")
    assert (near["match"], near["verified"], near["time_us"], near["key"]) == ("nearest", False, None, {"N": 50})
    assert "N=64" in cli("best total N=50 --explain").out
    assert [(a["match"], a["config"]["wait_ms"]) for a in cli.json("best total --arch h100")] == [("default", 6)]
    assert cli.json("best other", code=1) == [] and "Did you mean N" in cli("best total n=1", code=2).err
    assert {trial["case"]["N"] for trial in cli.json("trials plain:total N=8")} == {8}
    assert [(job["status"], job["measured"]) for job in cli.json("jobs")] == [("done", 12)]
    assert [(k["kernel"], k["winners"], k["trials"]) for k in cli.json("kernels")] == [("plain:total", 2, 12)]
    assert all(cli(command).out for command in ("trials", "jobs", "kernels"))
    Path("twin.py").write_text(Path("plain.py").read_text())
    cli("tune twin.py:sums N=4")
    assert "plain:total, twin:total" in cli("best total", code=2).err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("triton_gem", "Did you mean triton_gemm?"),
        ("absent.py:sums", "no file"),
        ("absent.module:sums", "No module named 'absent'"),
        ("plain.py:sum N=4", "Did you mean sums?"),
        ("plain.py:total N=4", "not a workload"),
        ("plain.py:sums", "needs N"),
        ("plain.py:sums N=4 strat=1", "Did you mean start?"),
        ("plain.py:sums N=oops", "input builder plain:sums failed: TypeError"),
        ("plain.py:sums N=4,", "empty value"),
        ("plain.py:sums N", "NAME=VALUE"),
        ("plain.py:sums N=4 --budget soon", "duration"),
        ("plain.py:sums N=4 --strategy gided", "Did you mean guided?"),
        ("plain.py:sums N=4 --trials 0", "1 or more"),
        ("syntax.py:sums", 'syntax.py", line 1'),
        ("raises.py:sums", 'raises.py", line 1'),
        ("empty.py:sums N=4", "space is empty"),
        ("refused.py:sums N=4", "refuses all 6"),
        ("misspelt.py:sums N=4", "where asks for M"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(cli, workloads, write, line, cause):
    plain = Path("plain.py").read_text()
    write("def (", "syntax.py")
    write("1 / 0", "raises.py")
    write(plain.replace("[6, 3, 1]", "[]"), "empty.py")
    write(plain.replace('== "a" or', '== "c" or'), "refused.py")
    write(plain.replace("config, N:", "config, M:"), "misspelt.py")
    ran = cli(f"tune {line} --json", code=2)
    assert cause in ran.err and "tunefleet/" not in ran.err and not ran.out and not Path("store.db").exists()


def test_a_device_or_cluster_that_is_not_there_exits_3(cli, workloads):
    from servers import free_port

    assert "no device that matches sm_90" in cli("tune plain.py:sums N=4 --arch sm_90", code=3).err
    assert "no Ray cluster answers" in cli(f"tune plain.py:sums N=4 --ray 127.0.0.1:{free_port()}", code=3).err


@pytest.mark.cold_start
@pytest.mark.parametrize("line", ["--help", "best total"])
def test_queries_load_nothing_heavy(cli, workloads, line):
    cli("tune plain.py:sums N=4")
    loaded = {row.split("|")[-1].strip() for row in cli(line, env={"PYTHONPROFILEIMPORTTIME": "1"}).err.splitlines()}
    assert "typer" in loaded and not loaded & {"torch", "ray", "alembic", "numpy", "triton"}


def test_a_script_tunes_its_own_workload_with_no_main_guard(write):
    write("""
        import tunefleet
        @tunefleet.tunable(space=[dict(n=1), dict(n=2)])
        def kernel(x, *, config): return x * config["n"]
        @tunefleet.workload(kernel, reference=lambda x: x * 2)
        def work(X): return (X,)
        result = tunefleet.tune(work, cases=[dict(X=3)], strategy="exhaustive")
        print(result.measured, result.winners[0].kernel, tunefleet.best(kernel, key=dict(x=3))[0]["config"])
    """)
    assert subprocess.run([sys.executable, "work.py"], capture_output=True, text=True).stdout == "2 work:kernel n=2\n"


def test_a_workload_with_no_file_gets_advice():
    scope = {"__name__": "notebook"}
    exec("import tunefleet\nwork = tunefleet.workload(print)(lambda: ())", scope)
    with pytest.raises(tunefleet.BadInput, match="%%writefile"):
        tunefleet.tune(scope["work"])


def test_a_config_is_immutable_and_can_be_pinned():
    kernel = tunefleet.tunable([dict(n=1)], default=dict(n=1))(lambda *, config: config)
    assert dict(**kernel()) == dict(n=1) and kernel(config=dict(n=5)) == dict(n=5)
    with pytest.raises(TypeError):
        kernel()["n"] = 2


TORCH = """
import time, torch, tunefleet

class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x, slope):
        context.x, context.slope = x, slope
        return x * x
    @staticmethod
    def backward(context, upstream):
        return upstream.mul_(context.slope * context.x), None

@tunefleet.tunable(space=tunefleet.grid(slope=[2, 3], inner=[torch.float32, torch.int8]), default=dict(slope=2, inner=torch.float32))
def square(x, *, config):
    if not config["inner"].is_floating_point:
        return Square.apply(x, config["slope"]) + 1
    time.sleep(0.002 * (config["slope"] == 2))
    return Square.apply(x, config["slope"])

def inputs(dtype=torch.float32):
    return (torch.randn(32, dtype=dtype),)

def close_enough(got, want):
    assert (got - want).abs().max() < 2

forward = tunefleet.workload(square, reference=torch.square)(inputs)
backward = tunefleet.workload(square, reference=torch.square, backward=True)(inputs)
unchecked = tunefleet.workload(square, backward=True)(inputs)
lenient = tunefleet.workload(square, reference=torch.square, check=close_enough)(inputs)
"""


@pytest.mark.parametrize(
    ("name", "passing", "verified"),
    [("forward", 2, True), ("backward", 1, True), ("unchecked", 1, False), ("lenient", 4, True)],
)
def test_gradients_own_checks_and_no_reference(cli, write, name, passing, verified):
    write(TORCH)
    assert ("unverified" in cli(f"tune work.py:{name} dtype=bf16").out) != verified
    assert sum(trial.status == "ok" for trial in trials()) == passing
    assert (passing == 1) == any(trial.message.startswith("gradient of x:") for trial in trials())
    assert [answer["verified"] for answer in cli.json("best square dtype=torch.bfloat16")] == [verified]


def test_a_huge_grid_is_pruned_as_it_is_drawn(write):
    write("""
        import tunefleet
        @tunefleet.tunable(tunefleet.grid(**{name: range(100) for name in "abcdef"}), where=lambda c: c["a"] % 3 == 0)
        def kernel(x, *, config): return x
        @tunefleet.workload(kernel, reference=lambda x: x)
        def work(): return (1,)
    """)
    assert tunefleet.tune("work.py:work", trials=20).measured == 20
    assert {trial.config["a"] % 3 for trial in trials()} == {0}
