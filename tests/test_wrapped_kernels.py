"""Libraries whose pruners, wrappers and factories stand between a call and its config."""

import gc
import runpy
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
from conftest import WORKLOADS

import tunefleet
from tunefleet.api.queries import trials
from tunefleet.backends import interception, registry
from tunefleet.model import Config, Fields, Target
from tunefleet.runtime import table
from tunefleet.runtime.fingerprint import Walk
from tunefleet.runtime.keys import make_key, marks
from tunefleet.runtime.lookup import Entry, Section
from tunefleet.workers.execution.pinning import pinned_function
from tunefleet.workers.protocol import KernelKey

pytestmark = pytest.mark.backend
CPU = Target("cpu", "cpu", Fields())


@pytest.fixture
def library():
    registry.route_calls()
    return runpy.run_path(str(WORKLOADS / "wrapped_library.py"))


def test_cached_binaries_of_one_factory_are_tuned_with_their_pruners_hooks_and_served(workloads):
    winners = tunefleet.tune("wrapped_library.py:work").winners
    statuses = [{trial.config["SPLIT"]: trial.status for trial in trials(winner.kernel)} for winner in winners]
    assert statuses == [{1: "ok", 4: "ok"}, {1: "ok", 2: "ok", 8: "ok"}, {3: "ok"}]
    tunefleet.export("tuned.json")
    code = """if 1:
        import numpy as np, tunefleet, wrapped_library as library
        def run():
            library.launches.clear(), library.benchmarks.clear()
            assert all(library.negated(np.ones(n)).tolist() == [-1] * n for n in (4, 4, 5))
            return library.launches, len(library.benchmarks)
        tunefleet.use("tuned.json")
        print(*run(), len(library.first.by_device[0]))
        tunefleet.use(None)
        print(run()[0])
    """
    served = subprocess.run([sys.executable, "-W", "error", "-c", code], capture_output=True, text=True)
    tuned = [winner.config["SPLIT"] for winner in winners[:2]]
    assert served.stdout.splitlines() == [f"{tuned * 3} 0 2", str([1, 1] * 3)], served.stderr


def test_a_wrappers_own_look_at_the_best_config_is_not_other_codes(library, monkeypatch):
    from triton.runtime.autotuner import Autotuner

    from tunefleet.backends.triton import routing

    watched = property(routing._get_best_config, routing._set_best_config)  # as in a worker
    monkeypatch.setattr(Autotuner, "best_config", watched, raising=False)
    calls = []
    with interception.intercepting(lambda call: calls.append(call) or call.run(call.space(None)[0])):
        for _ in range(2):
            library["first"][(1,)](np.ones(4), np.ones(4), 4)
    assert len(calls) == 2 and not calls[0].affects_other_code()
    assert library["first"].fn.best_config and calls[0].affects_other_code()


def test_a_pruner_that_changes_configs_in_place_gives_each_shape_its_own(library):
    hooks = []

    def prune(configs, arguments, **kwargs):
        n = arguments["n"]
        for config in configs:
            config.kwargs["SPLIT"] = min(config.kwargs["SPLIT"], n)
            config.pre_hook = (lambda _: hooks.append(n)) if n < 8 else None
        return configs

    kernel = library["autotune"]([1, 8], prune)(library["OnCpu"](lambda n, SPLIT: None))
    kernel.configs[0].pre_hook = lambda _: hooks.append("listed")
    kernel[(1,)](3)  # Triton's own tuning leaves the configs changed.
    hooks.clear()
    spaces = []

    def run_first(call):
        spaces.append([config["SPLIT"] for config in call.space(None)])
        call.run(Config(triton.Config({"SPLIT": 1}).all_kwargs()))

    with interception.intercepting(run_first):
        for n in (2, 16, 4, 2):
            kernel[(1,)](n)
    assert spaces == [[1, 2], [1, 8], [1, 4], [1, 2]] and hooks == [2, 4, 2]


@triton.jit
def relu(x):
    return x * (x > 0)


@triton.jit
def square(x):
    return x * x


def test_jitted_functions_and_operators_join_the_key_and_constants_do_not():
    constexpr = triton.language.constexpr
    functions = [relu, square, constexpr(square), torch.relu, torch.nn.functional.relu, torch.nn.ReLU()]
    functions += [torch.nn.GELU(), torch.ops.aten.relu, torch.ops.aten.tanh]
    assert len({make_key(dict(ACT=each), {}) for each in functions}) == len(functions)
    assert len({marks([each], {}, False) for each in functions}) == len(functions)
    assert make_key(dict(B=constexpr(4)), {}) == {}


def test_tilelang_gives_a_configs_function_the_same_arguments_with_and_without_us(workloads):
    import tilelang

    class Asked(Exception):
        pass

    def configs(*args, **kwargs):
        raise Asked(args, kwargs)

    registry.route_calls()
    from tunefleet.backends.tilelang.calls import AutotuneCall

    jitted = runpy.run_path("autotuned_tilelang.py")["eager"].jit_impl
    a = torch.zeros(64, 128)
    for options in ({}, dict(do_not_specialize=["B"])):
        call = AutotuneCall(tilelang.autotune(configs=configs, **options)(jitted), (a,), dict(B=a.T))
        with pytest.raises(Asked) as theirs:
            call.untuned()
        with pytest.raises(Asked) as ours:
            call.space(None)
        assert ours.value.args == theirs.value.args and "'tensor'" in str(ours.value)


ran = []


@tunefleet.tunable(tunefleet.grid(block=[1, 2, 3]), key=lambda x, stage: {}, default=dict(block=1))
def double(x, stage, *, config):
    ran.append((stage, config["block"]))
    if x.isnan().any():
        raise FloatingPointError
    return 2 * x


class Double(torch.autograd.Function):
    forward = staticmethod(lambda context, x: double(x, "forward"))
    backward = staticmethod(lambda context, gradient: double(gradient, "backward"))


def test_a_pinned_function_pins_its_own_backward_kernels_and_no_others():
    x = torch.ones(2, requires_grad=True)
    blocks = dict(forward=2, backward=3)
    pins = {KernelKey(double.name, make_key(dict(x=x, stage=at), {})): Config(block=blocks[at]) for at in blocks}
    pinned = pinned_function(lambda x: dict(out=Double.apply(x) + 1), pins, CPU)
    ran.clear()
    Double.apply(pinned(Double.apply(x))["out"]).sum().backward()
    assert [block for _, block in ran] == [1, 2, 1, 1, 3, 1] and x.grad.tolist() == [8, 8]

    out = pinned(x)["out"]
    with pytest.raises(FloatingPointError):
        out.backward(torch.full((2,), torch.nan))
    assert interception.interceptor is None

    gc.disable()
    try:
        node = weakref.ref(pinned_function(Double.apply, pins, CPU)(x).grad_fn)
        assert node() is None
    finally:
        gc.enable()


STACKED = """
import triton, triton.language as tl
{}
@triton.jit
def kernel(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 1)
"""
AUTOTUNE = '@triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})], ["n"])'
HEURISTICS = '@triton.heuristics({"EVEN": lambda args: args["n"] % 2 == 0})'


@pytest.mark.parametrize("decorators", [(AUTOTUNE, HEURISTICS), (HEURISTICS, AUTOTUNE)])
def test_an_edit_behind_stacked_launchers_changes_the_fingerprint(write, decorators):
    source = STACKED.format("\n".join(decorators))
    versions = [source, "# moved" + source, source.replace("BLOCK), 1)", "BLOCK), 2)"), source.replace("% 2", "% 4")]
    kernels = [
        runpy.run_path(str(write(text, f"v{n}.py")), run_name="ops")["kernel"] for n, text in enumerate(versions)
    ]
    original, moved, *edited = [Walk(kernel).fingerprint for kernel in kernels]
    assert original == moved and len({original, *edited}) == 3


@pytest.mark.parametrize("into_launchers", [True, False])
def test_a_table_answers_whether_or_not_its_fingerprint_looks_inside_launchers(library, into_launchers):
    launch = library["first"].fn[(1,)]
    calls = []
    with interception.intercepting(calls.append):
        launch(np.ones(4), np.ones(4), 4)
    (call,) = calls
    assert Walk(*call.code, into_launchers=False).fingerprint != Walk(*call.code).fingerprint
    entry = Entry.of(make_key(*call.key_parts()), call.space(None)[1], 1.0, True, {})
    version = Walk(*call.code, into_launchers=into_launchers).fingerprint
    Path("tuned.json").write_text(table.dumps([Section.of(call.kernel, version, CPU, None, [entry], {})]))
    tunefleet.use("tuned.json")
    try:
        launch(np.ones(4), np.ones(4), 4)
    finally:
        tunefleet.use(None)
    assert library["launches"][-1] == 4
