"""Patterns from other people's libraries, in whole jobs: each once made a wrong or slow config win, or a sound one lose."""

from pathlib import Path

import pytest

import tunefleet
from tunefleet.api.queries import trials


def statuses(kernel, field):
    return {trial.config[field]: trial.status for trial in trials(kernel)}


def winners(result):
    return [dict(winner.config) for winner in result.winners]


@pytest.mark.warm_imports("torch._dynamo")  # A custom operator imports it when it is first called.
def test_torch_patterns(write):
    write("""
        import time, torch, tunefleet

        @tunefleet.tunable(space=tunefleet.grid(clear=[True, False]), key=lambda x: dict(N=len(x)))
        def double(x, *, config):
            out = torch.empty_like(x)
            if config["clear"]:
                time.sleep(0.002)
                out.zero_()
            return out.add_(x, alpha=2)

        @torch.library.custom_op("demo::double", mutates_args=())
        def wrapped(x: torch.Tensor) -> torch.Tensor:
            return double(x)

        @tunefleet.tunable(space=tunefleet.grid(step=[8, 12]), key=lambda w: dict(N=len(w)))
        def total(w, *, config):
            step = config["step"] if getattr(w, "is_packed", False) else 8
            time.sleep(0.002 * (step == 8))
            return w[: len(w) // step * step].sum()

        def operation(x, w):
            return torch.nn.functional.dropout(wrapped(x), 0.5), total(w)

        @tunefleet.workload(operation, reference=lambda x, w: (torch.nn.functional.dropout(2 * x, 0.5), w.sum()))
        def work():
            w = torch.ones(32)
            w.is_packed = True
            return torch.randn(1 << 16), w
    """)
    assert winners(tunefleet.tune("work.py:work")) == [dict(clear=True), dict(step=8)]
    assert statuses("double", "clear") == {True: "ok", False: "wrong"}
    assert statuses("total", "step") == {8: "ok", 12: "wrong"}
    assert "never written" in trials("double", status="wrong")[0].message


def test_a_write_just_past_an_argument_is_seen_however_the_builder_made_it(write):
    write("""
        import ctypes, torch, tunefleet

        @tunefleet.tunable(space=tunefleet.grid(past=["none", "ones", "empty", "product"]))
        def total(tensors, *, config):
            if config["past"] != "none":
                tensor = tensors[config["past"]]
                ctypes.memset(tensor.data_ptr() + tensor.nbytes, 0, 4)
            return tensors["ones"].sum()

        @tunefleet.workload(total, reference=lambda tensors: tensors["ones"].sum())
        def work():
            return (dict(ones=torch.ones(8), empty=torch.empty(8), product=torch.randn(8) * 2),)
    """)
    tunefleet.tune("work.py:work")
    assert statuses("total", "past") == dict(none="ok", ones="wrong", empty="wrong", product="wrong")


SOUND = """
import functools, random, time, numpy as np, tunefleet

@tunefleet.tunable(space=tunefleet.grid(way=["plain", "zeros", "short"]), default=dict(way="plain"))
def gather(x, *, config):
    out, counts = (np.zeros_like(x) if config["way"] == "zeros" else np.empty_like(x)), np.empty(4, "int32")
    rows = 5 if config["way"] == "short" else 6
    out[:rows], counts[0] = x[:rows] * (np.random.rand(rows) + random.Random(0).random()), 6
    return out, counts

def padded_reference(x):
    return gather(x, config=dict(way="plain"))

def inputs():
    return (np.linspace(1, 2, 8),)

padded = tunefleet.workload(gather)(inputs)
padded_too = tunefleet.workload(gather, reference=padded_reference)(inputs)

@tunefleet.tunable(space=tunefleet.grid(way=[1, 2]))
def never_clears(x, *, config):
    return np.empty_like(x) + x
uncleared = tunefleet.workload(never_clears)(inputs)

@tunefleet.tunable(space=tunefleet.grid(pick=["first", "last", "least"]))
def top(scores, k, *, config):
    order = np.argsort(scores if config["pick"] == "least" else -scores, kind="stable")
    return order[1:2] if config["pick"] == "last" else order[:k]

def tied():
    return np.array([1.0, 3.0, 3.0]), 1
by_score = tunefleet.workload(top, reference=lambda scores, k: scores.argmax()[None], check=lambda got, want, scores: scores[got] == scores[want])(tied)
misnamed = tunefleet.workload(top, reference=lambda scores, k: 0, check=lambda got, want, score: True)(tied)

@tunefleet.tunable(space=tunefleet.grid(block=[1, 4]))
def cosines(n, *, config):
    return np.cos(np.arange(n))

@tunefleet.tunable(space=tunefleet.grid(block=[1, 4]))
def multiply(x, y, *, config):
    return x * y

table = functools.cache(cosines)
rotary = tunefleet.workload(lambda x: multiply(x, table(8)), reference=lambda x: x * np.cos(np.arange(8)))(inputs)
only_cached = tunefleet.workload(lambda x: x * table(8))(inputs)
"""


@pytest.mark.parametrize("workload", ["padded", "padded_too"])
def test_padding_and_random_numbers_refuse_no_sound_config(write, cli, workload):
    write(SOUND)
    assert "5 values are never written" in cli(f"tune work.py:{workload}").err
    found = statuses("gather", "way")
    assert (found["plain"], found["short"]) == ("ok", "wrong") and (found["zeros"] == "ok" or workload == "padded_too")


def test_a_check_may_name_the_inputs_to_accept_ties(write):
    write(SOUND)
    tunefleet.tune("work.py:by_score")
    assert statuses("top", "pick") == dict(first="ok", last="ok", least="wrong")


def test_a_kernel_that_only_fills_a_cache_is_skipped_by_name(write):
    write(SOUND)
    result = tunefleet.tune("work.py:rotary")
    assert [winner.kernel for winner in result.winners] == ["work:multiply"] and result.exit_code == 0
    assert [(finding.kind, finding.kernel) for finding in result.findings] == [("skipped", "work:cosines")]


@pytest.mark.parametrize(
    ("workload", "cause"),
    [("uncleared", "nothing can be checked"), ("misnamed", "Did you mean scores"), ("only_cached", "first call only")],
)
def test_what_cannot_be_checked_is_refused_with_the_cause(write, workload, cause):
    write(SOUND)
    with pytest.raises(tunefleet.BadInput, match=cause):
        tunefleet.tune(f"work.py:{workload}")


WORKSPACE = """
import time, tunefleet
counter = [0]  # Each call must leave it at zero.

@tunefleet.tunable(space=[dict(split=split) for split in {order}])
def total(x, *, config):
    time.sleep(0.008 / config["split"])
    if config["split"] == 1:
        return x
    result = x + counter[0]
    if config["split"] == 3:
        {bug}
    return result

@tunefleet.workload(total, reference=lambda x: x)
def work():
    return (1,)
"""


@pytest.mark.parametrize(
    ("bug", "order"),
    [("counter[0] = 1; return 0", (1, 3, 2, 8)), ("counter[0] = 1", (1, 3, 2, 8)), ("counter[0] = 1", (1, 2, 8, 3))],
)
def test_a_dirty_workspace_costs_no_other_config_its_pass(write, bug, order):
    write(WORKSPACE.format(bug=bug, order=order))
    assert winners(tunefleet.tune("work.py:work")) == [dict(split=8)]
    assert {split for split, status in statuses("total", "split").items() if status == "ok"} >= {1, 2, 8}


@pytest.mark.parametrize("wrong_in_a_new_process", ["False", "next(calls) % 2"])
def test_a_config_that_is_wrong_only_now_and_then_is_not_cleared_by_a_fresh_child(write, wrong_in_a_new_process):
    bug = f"result += {wrong_in_a_new_process} if os.path.exists('ran') else 1; open('ran', 'w').close()"
    write("import itertools, os\ncalls = itertools.count()\n" + WORKSPACE.format(bug=bug, order=(1, 3, 2, 8)))
    tunefleet.tune("work.py:work")
    assert statuses("total", "split") == {1: "ok", 3: "wrong", 2: "ok", 8: "ok"}


@pytest.mark.parametrize(("spinners", "winner"), [("first", "next"), ("first next", "first")])
def test_a_thread_left_spinning_is_gone_before_the_next_config_runs(write, spinners, winner):
    write(f"""
        import threading, time, tunefleet
        started = set()

        def spin():
            while True:
                pass

        @tunefleet.tunable(space=tunefleet.grid(name=["first", "next"]))
        def kernel(x, *, config):
            name = config["name"]
            print(name, *sorted(started - {{name}}), file=open("beside", "a"))
            if name in "{spinners}" and not started:
                started.add(name)
                threading.Thread(target=spin, daemon=True).start()
            time.sleep(0.02 if name == "next" else 0.012 if "{spinners}" == "first" else 0)
            return x

        @tunefleet.workload(kernel, reference=lambda x: x)
        def work():
            return (1,)
    """)
    (found,) = tunefleet.tune("work.py:work").winners
    assert found.config["name"] == winner
    if spinners == "first":
        assert "leaves a thread running" in found.flags[0]
        assert set(Path("beside").read_text().splitlines()) == {"first", "next"}


@pytest.mark.parametrize("options", [{}, dict(strategy="random", trials=2)])
def test_the_default_competes_from_outside_the_space(write, options):
    write("""
        import time, tunefleet
        @tunefleet.tunable(space=tunefleet.grid(ms=[8, 12, 16]), default=dict(ms=1))
        def kernel(x, *, config):
            time.sleep(config["ms"] / 1e3)
            return x
        @tunefleet.workload(kernel, reference=lambda x: x)
        def work():
            return (1,)
    """)
    assert winners(tunefleet.tune("work.py:work", **options)) == [dict(ms=1)]


@pytest.mark.parametrize("default", ["dict(ms=8)", "None"])
def test_no_winner_makes_the_whole_operation_slower(write, default):
    write(f"""
        import time, tunefleet

        @tunefleet.tunable(space=tunefleet.grid(ms=[8, 5, 3]), default={default})
        def produce(x, *, config):
            time.sleep(config["ms"] / 1e3)
            return x, config["ms"] == 3

        @tunefleet.tunable(space=tunefleet.grid(ms=[40, 1]), default=dict(ms=40))
        def other(x, *, config):
            time.sleep(config["ms"] / 1e3)
            return x

        def layer(x):
            y, transposed = produce(x)
            time.sleep(0.03 * transposed)  # The other kernel's gain would hide this loss.
            return other(y)

        @tunefleet.workload(layer, reference=lambda x: x)
        def work():
            return (1,)
    """)
    result = tunefleet.tune("work.py:work")
    assert winners(result) == [dict(ms=5), dict(ms=1)] and "whole operation slower" in result.winners[0].flags[0]


SHARED = """
import os, time, numpy as np, tunefleet
FLAG = False

@tunefleet.tunable(space=tunefleet.grid(way=["crash", "slow", "positive", "quick"]), key=lambda x: dict(N=len(x)))
def double(x, *, config):
    if config["way"] == "crash":
        os._exit(1)
    time.sleep(dict(slow=0.006, quick=0.003, positive=0.001)[config["way"]])
    return 2 * (abs(x) if config["way"] == "positive" else x)
"""


def test_one_files_global_state_reaches_no_other_and_they_share_a_final(write):
    write(SHARED, "library.py")
    workload = "@tunefleet.workload(library.double, reference=lambda x: 2 * x)\ndef work(N):\n"
    write(f"import library, numpy as np, tunefleet\nlibrary.FLAG = True\n{workload}    return np.ones(N),", "a.py")
    dtype = "'float16' if library.FLAG else 'float64'"
    write(f"import library, numpy as np, tunefleet\n{workload}    return -np.ones(N, {dtype}),", "b.py")
    write("".join(f'[[sweep]]\nworkload = "{name}.py:work"\ncases = [{{N = 4}}]\n' for name in "ab"), "sweep.toml")
    (winner,) = tunefleet.sweep("sweep.toml").winners
    assert (winner.key["dtype"], winner.config["way"]) == ("float64", "quick")


def test_what_one_cases_builder_sets_reaches_no_other_case(write):
    write("""
        import os, torch, tunefleet
        @tunefleet.tunable(space=tunefleet.grid(block=[1, 2, 3]))
        def kernel(x, *, config):
            return torch.ones(2).dtype == x.dtype and ("LOW" in os.environ) == (x.dtype == torch.bfloat16)
        @tunefleet.workload(kernel, reference=lambda x: True)
        def work(low):
            if low:
                torch.set_default_dtype(torch.bfloat16)
                os.environ["LOW"] = "1"
            return (torch.ones(2),)
    """)
    result = tunefleet.tune("work.py:work", [dict(low=True), dict(low=False)])
    assert [winner.key["dtype"] for winner in result.winners] == ["bfloat16", "float32"]
    assert {trial.status for trial in trials()} == {"ok"}


def test_nothing_is_stored_under_a_key_that_the_call_does_not_have(write):
    write("""
        import os, numpy as np, tunefleet
        @tunefleet.tunable(space=tunefleet.grid(crash=[True, False]))
        def kernel(x, *, config):
            if config["crash"]:
                open("crashed", "w").close()
                os._exit(1)
            return x
        @tunefleet.workload(kernel, reference=lambda x: x)
        def work():
            return (np.ones(2, "float32" if os.path.exists("crashed") else "float64"),)
    """)
    with pytest.raises(tunefleet.BadInput, match="not when it was run again"):
        tunefleet.tune("work.py:work")
    assert "ok" not in {trial.status for trial in trials()}


def test_no_error_of_one_config_retires_the_device(write):
    write("""
        import errno, os, sys, tunefleet

        class Unprintable(Exception):
            def __str__(self):
                raise ValueError

        ERRORS = dict(
            disk=OSError(errno.ENOSPC, "No space left on device"), io=OSError(errno.EIO, "x"), index=IndexError("index 507033"),
            ecc=RuntimeError("uncorrectable ECC error"), compiler=RuntimeError("Failed to find C compiler"),
            huge=ValueError("x" * 50_000_000), unprintable=Unprintable(),
        )

        @tunefleet.tunable(space=tunefleet.grid(way=["sound", "fork", "loud", *ERRORS]))
        def kernel(x, *, config):
            if config["way"] in ERRORS:
                raise ERRORS[config["way"]]
            if config["way"] == "fork" and "FORKED" not in os.environ:
                os.environ["FORKED"] = "1"
                os.fork()
            if config["way"] == "loud":
                print("x" * 20_000_000, "last words", sep="\\n", flush=True)
                os._exit(1)
            return x

        @tunefleet.workload(kernel, reference=lambda x: x)
        def work():
            return (1,)
    """)
    assert tunefleet.tune("work.py:work").exit_code == 0
    found = statuses("kernel", "way")
    assert [found.pop(way) for way in ("sound", "fork", "loud")] == ["ok", "ok", "crashed"]
    assert list(found.values()) == ["error"] * 7 and max(len(trial.message) for trial in trials()) < 5000
    assert "last words" in trials(status="crashed")[0].message


LEANS = """
import functools, time, types, numpy as np, tunefleet
PLANS, BUFFER, size, calls = {{}}, np.zeros(100), None, 0

@functools.cache
def shared_list(n):
    return []

def covered(n, block):
    global size, calls
    {keep}

@tunefleet.tunable(space=tunefleet.grid(block=[1, 64, 10]), default=dict(block=1))
def double(x, *, config):
    time.sleep({{1: 0.012, 10: 0.005, 64: 0.001}}[config["block"]])
    return 2 * x * (np.arange(len(x)) < covered(len(x), config["block"]))

@tunefleet.workload(double, reference=lambda x: 2 * x)
def work():
    return (np.linspace(1, 2, 100),)
"""


@pytest.mark.parametrize(
    "keep",
    [
        "return PLANS.setdefault(n, n // block * block)",
        "size = size or n // block * block; return size",
        "shared_list(n).append(n // block * block); return shared_list(n)[0]",
        "BUFFER[: n // block * block] = 1; return BUFFER.sum()",
    ],
)
def test_no_config_wins_on_what_another_has_left_in_its_module(write, keep):
    write(LEANS.format(keep=keep))
    assert winners(tunefleet.tune("work.py:work")) == [dict(block=10)]
    assert statuses("double", "block") == {1: "ok", 64: "wrong", 10: "ok"}


def test_a_library_that_breaks_when_its_module_is_put_back_keeps_its_winner(write):
    write(LEANS.format(keep="calls += 1; time.calls = getattr(time, 'calls', 0) + 1; return n * (calls == time.calls)"))
    assert winners(tunefleet.tune("work.py:work")) == [dict(block=64)]


@pytest.mark.parametrize("sizes", [(8, 16), (16, 8)])
def test_a_flag_that_one_cases_builder_sets_in_a_module_reaches_no_other_case(write, sizes):
    write("""
        import time, tunefleet
        MODE = dict(scale=1)

        @tunefleet.tunable(space=tunefleet.grid(scales=[True, False]))
        def scaled(n, *, config):
            time.sleep(0.005 * config["scales"])
            return n * MODE["scale"] if config["scales"] else n

        @tunefleet.workload(scaled, reference=lambda n: n * MODE["scale"])
        def work(n):
            MODE["scale"] = 3 if n == 8 else 1
            return (n,)
    """)
    result = tunefleet.tune("work.py:work", [dict(n=n) for n in sizes])
    assert {winner.key["n"]: winner.config["scales"] for winner in result.winners} == {8: True, 16: False}
