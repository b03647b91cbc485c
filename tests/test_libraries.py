"""Tuning and serving kernels whose code is not ours to change."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

import tunefleet
from tunefleet.api.queries import trials
from tunefleet.backends import interception
from tunefleet.model import Fields
from tunefleet.runtime import table

pytestmark = pytest.mark.backend


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def statuses(kernel, field):
    return {trial.config[field]: trial.status for trial in trials(kernel)}


def test_every_autotuned_kernel_is_found_tuned_and_served(workloads):
    result = tunefleet.tune("uses_library.py:doubled", [dict(N=32), dict(N=48)])
    # The library's pruning holds for added configs too, and the cost is the sum over kernels.
    assert statuses("scale", "BLOCK") == {1: "out_of_resources", 4: "ok", 6: "ok", 8: "ok", 16: "wrong"}
    assert result.measured == 2 * 5 + 2 * 3 and len(result.operations) == 2
    assert [(a.key["n"], a.key["EVEN"], a.config["BLOCK"], a.config["maxnreg"]) for a in tunefleet.best("scale")] == [
        (n, True, 8, 64) for n in (32, 48)
    ]
    # Both cases land on one key, where the config that is best for neither is the least slow for both.
    assert [answer.config["SPLIT"] for answer in tunefleet.best("_accumulate")] == [2]
    assert tunefleet.tune("uses_library.py:doubled", [dict(N=32)]).winners[1].config["SPLIT"] == 2
    tunefleet.export("tuned.json")
    assert python("""if 1:
        import tunefleet
        tunefleet.use("tuned.json")
        import torch, library, uses_library
        for n in (32, 40, 6, 32, 6):  # The last two take the shortcut for repeated calls.
            library.launches.clear()
            library.doubled(torch.randn(n, requires_grad=True)).backward(torch.ones(n))
            first, middle, last = library.launches
            print(first["BLOCK"], first["grid"], library.scale.fn.best_config.kwargs["BLOCK"], middle["kernel"], last["SPLIT"])
        print(len(library.benchmarks))
        library.accumulate[(1,)](torch.ones(4).double(), torch.zeros(1).double(), rows=1)
        print(len(library.benchmarks))
    """) == [
        *(f"{block} ({grid},) {block} subclass 2" for block, grid in [(8, 4), (8, 5), (6, 1), (8, 4), (6, 1)]),
        "0",
        "3",
    ]
    # This table names no workload, so `verify` has to look for the override. One kernel is for another compiler.
    first, *others = table.loads(Path("tuned.json").read_bytes(), "tuned.json")
    first.target = dataclasses.replace(first.target, toolchain=Fields(triton="0.1"))
    Path("tuned.json").write_text(table.dumps([first, *others]))
    found = tunefleet.verify("tuned.json")
    assert [fit.kernel for fit in found.fresh] == ["library:scale"]
    assert "it was tuned with triton 0.1" in found.stale[0].reason


def test_launch_arguments_are_tuned_and_never_carried_to_another_shape(workloads):
    result = tunefleet.tune("uses_library.py:shifted", [dict(N=32)])
    assert statuses("shift", "BLOCK") == {128: "ok", 16: "wrong", 32: "ok", 64: "ok"}
    assert result.operations[0].default_us > 2 * result.operations[0].time_us
    assert python("""if 1:
        import tunefleet, torch, library, uses_library
        tunefleet.use("store.db")
        for n in (32, 64):
            library.shifted(torch.randn(n))
        print([(launch["BLOCK"], launch["num_warps"]) for launch in library.launches])
    """) == ["[(32, 8), (128, 8)]"]


def test_a_config_that_other_launches_borrow_is_judged_by_the_whole(workloads):
    (case,) = tunefleet.tune("uses_library.py:follows", [dict(N=32)]).cases
    assert case.config["BLOCK"] == 6
    assert not any("whole operation" in flag for flag in case.winners[0].flags)  # It has no other kernel.


def test_a_time_that_includes_other_kernels_says_so(cli, workloads):
    cli("tune uses_library.py:follows_with_backward N=32")
    assert "timed as the whole operation, with its other kernels untuned" in cli("best scale").out
    assert "timed as the whole" not in cli("best _accumulate").out


def test_an_operation_that_no_config_makes_right_is_the_workloads_mistake(cli, workloads):
    assert (
        "not right with any of its kernels' first configs: output 0" in cli("tune uses_library.py:hopeless N=32", 2).err
    )


def test_check_finds_a_real_autotuned_kernel_in_the_interpreter(cli, write):
    work = write("""
        import torch, triton, triton.language as tl, tunefleet
        @triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 32)], key=["n"])
        @triton.jit
        def negate(x, n, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(x + at, -tl.load(x + at, at < n), at < n)
        def run(x):
            negate[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, len(x))
        @tunefleet.workload(run, reference=lambda x: (x.neg_(), None)[1])
        def work(): return (torch.randn(40),)
    """)
    found = cli.json("check work.py:work --arch sm_90")
    assert [(c["kernel"], c["configs"], c["status"]) for c in found] == [
        ("work:negate", 2, s) for s in ("ok", "compiled")
    ]
    write("import os; os.environ['TRITON_INTERPRET'] = '1'\n" + work.read_text())
    assert "interpreter" in cli("tune work.py:work", code=3).err


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_tilelang_autotune_in_both_styles(cli, workloads, where):
    for style, size, count in (("factory", 64, 2), ("eager", 128, 3)):
        (winner,) = tunefleet.tune(f"autotuned_tilelang.py:{style}_style", [dict(M=size)]).winners
        assert winner.verified and (winner.target.arch == "cpu") == (where == "cpu") and len(trials(style)) == count
        assert all((trial.status == "wrong") == trial.config["skip"] and trial.compile_s for trial in trials(style))
    # Its first config is wrong, so a repro that forgot the kernel's own `ref_prog` would compare that with itself.
    assert cli.json(f"repro {trials('eager', status='wrong')[0].id}", code=1)["status"] == "wrong"
    tunefleet.export("tuned.json")
    assert (
        python("""if 1:
        import tunefleet, torch, tilelang, autotuned_tilelang as library
        tunefleet.use("tuned.json")
        tilelang.autotuner.AutoTuner.run = None
        with torch.device("cuda" if library.ON_GPU else "cpu"):
            for function, size in ((library.through_factory, 64), (library.eager, 128)):
                a, b = library.inputs(size)
                assert torch.allclose(function(a, b).float(), library.reference(a, b), atol=0.05)
        print("served")
    """)[-1]
        == "served"
    )


@pytest.mark.slow_backend
def test_the_ported_autotuner_script_runs():
    done = subprocess.run([sys.executable, ROOT / "examples/port_autotuner.py"], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith("block=") and done.stdout.endswith("JITKernel\n"), done.stderr


def test_a_subclass_that_rebuilds_its_configs_and_keys_by_axis_is_pinned_or_refused(write):
    write("""
        import time, torch, triton, tunefleet
        class Kernel:
            def fn(x, n, B): pass
            fn = staticmethod(fn)
            def run(self, x, n, B, **more):
                time.sleep(B / 1e3)
                x.add_(1 + (B == 1))
        class ByAxis(triton.runtime.Autotuner):
            def __init__(self, configs):
                super().__init__(Kernel(), ["x", "n", "B"], configs, ["n"], None, None)
                self.keys, self.user_configs = {"x": "n"}, configs
            def choose(self, kwargs):
                self.configs = [triton.Config({"B": 9}), *self.user_configs]
                return self.prune_configs(kwargs)[0]
            def run(self, *args, **kwargs):
                self.best_config = self.choose(kwargs)
                return self.fn.run(*args, **kwargs, **self.best_config.all_kwargs())
        class Wilful(ByAxis):
            def choose(self, kwargs): return triton.Config({"B": 9})
        configs = [triton.Config({"B": B}) for B in (4, 2, 1)]
        by_axis, wilful = ByAxis(configs), Wilful(configs)
        def build(n): return (torch.zeros(n),)
        pinned = tunefleet.workload(lambda x: by_axis[(1,)](x, len(x)) or x, reference=lambda x: x.add_(1))(build)
        refused = tunefleet.workload(lambda x: wilful[(1,)](x, len(x)) or x, reference=lambda x: x.add_(1))(build)
    """)
    winners = tunefleet.tune("work.py:pinned", [dict(n=2), dict(n=3)]).winners
    assert [(winner.key["n"], winner.config["B"]) for winner in winners] == [(2, 2), (3, 2)]
    assert not tunefleet.tune("work.py:refused", [dict(n=5)]).winners
    assert all("a config of its own choice" in trial.message for trial in trials(key=dict(n=5)))


def test_an_unknown_version_gets_a_warning():
    with pytest.warns(UserWarning, match="tested with Triton 3.6 to 3.9, and this is 3.60.0"):
        interception.check_version("Triton", "3.60.0", ("3.6", "3.9"))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "kernels"), [("rms_norm", 2), ("cross_entropy", 1), ("mlp", 2)])
def test_liger(cli, workloads, name, kernels):
    pytest.importorskip("liger_kernel")
    result = cli.json(f"tune liger.py:{name}")
    print(name, result["measured"], f"{result['duration_s']:.0f} s", result["operations"], {t.status for t in trials()})
    assert [winner["verified"] for winner in result["winners"]] == [True] * kernels
    wrong = [trial.config for trial in trials() if trial.status == "wrong"]
    assert wrong == [trial.config for trial in trials() if name == "rms_norm" and trial.config["BLOCK_SIZE"] == 1024]
