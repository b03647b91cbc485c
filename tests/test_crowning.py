"""Ways for a wrong or outdated config to win, or to be served."""

import subprocess
import sys

import numpy as np
import pytest
from test_checking import mismatch

import tunefleet
from tunefleet.api.queries import trials

WORK = """
import ctypes, time, numpy as np, tunefleet

def slow(x): time.sleep(0.004); return 2 * x
def quick(x): {quick}

@tunefleet.tunable(space=tunefleet.grid(impl=[slow, quick]), key=lambda x: dict(N=len(x)), {default})
def kernel(x, *, config):
    return config["impl"](x)

@tunefleet.workload(kernel, {options})
def work(N=8, sign=1):
    return (sign * np.linspace(1, 2, N),)
"""


@pytest.fixture
def tune(write):
    def tune(quick="return 2 * x", options="reference=lambda x: 2 * x", default="", cases=None):
        write(WORK.format(quick=quick, options=options, default=default))
        return tunefleet.tune("work.py:work", cases)

    return tune


def name(answer):
    return answer.config["impl"].partition("@")[0]


@pytest.mark.parametrize(
    ("quick", "options", "cause"),
    [
        ("return (2 * x).astype('float16')", "reference=lambda x: 2 * x", "it returns float16"),
        ("y = 2 * x; x[:] = 0; return y", "reference=lambda x: 2 * x", "it overwrites x"),
        (
            "return 3 * x",
            "reference=lambda x: 2 * x, check=lambda a, b: [True, (a == b).all()]",
            "check returned False",
        ),
    ],
)
def test_a_config_cannot_win_by_cutting_a_corner(tune, quick, options, cause):
    assert name(tune(quick, options).winners[0]) == "slow" and cause in trials(status="wrong")[0].message


def test_neither_a_float_result_nor_a_mask_loosens_the_comparison():
    assert mismatch(np.float32([2e6 + 7]), np.array([2_000_000]))
    want = np.float32([1.5, -1e9, 1.25, -1e9] * 4)
    assert mismatch(want, want) is None and mismatch(np.where(want == 1.25, 0, want), want)


def test_editing_a_function_in_a_config_makes_it_another_config(tune):
    assert (
        name(tune("return 2 * x + 0 * np.median(x)", "reference=np.vectorize(lambda x: np.add(x, x))").winners[0])
        == "quick"
    )
    again = tune("return 3 * x", "reference=np.vectorize(lambda x: np.add(x, x))")
    assert (again.measured, name(again.winners[0])) == (1, "slow")


def test_a_stricter_check_leaves_no_older_winner_called_verified(tune):
    tune("return 2.01 * x", "reference=lambda x: 2 * x, rtol=0.1", cases=[dict(N=8), dict(N=16)])
    tune("return 2.01 * x", "reference=lambda x: 2 * x, rtol=1e-6")
    assert [(name(answer), answer.verified) for answer in tunefleet.best("kernel")] == [
        ("slow", True),
        ("quick", False),
    ]


def test_a_failure_on_another_case_of_the_key_holds(tune):
    assert [name(tune("return 2 * abs(x)", cases=[dict(sign=sign)]).winners[0]) for sign in (1, -1, 1)] == [
        "quick",
        "slow",
        "slow",
    ]


def test_what_failed_on_a_key_is_never_served_there(tune, cli):
    options = "reference=lambda x: 2 * x + (len(x) == 32)"
    assert tune(options=options, default="default=dict(impl=slow)", cases=[dict(N=8), dict(N=32)]).exit_code == 1
    assert cli.json("best kernel N=32", code=1) == [] and cli.json("best kernel N=16")[0]["match"] == "nearest"
    cli("export -o tuned.json")

    code = "import tunefleet, work; tunefleet.use('tuned.json'); work.kernel(*work.work(16)); print(1); work.kernel(*work.work(32))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "1\n" and "its default failed in tuning" in done.stderr


@pytest.mark.parametrize("baseline", ["ctypes.string_at(0)", "1 / 0"])
def test_a_broken_baseline_costs_only_its_own_time(tune, baseline):
    (winner,) = tune(options=f"reference=lambda x: 2 * x, baseline=lambda x: {baseline}").winners
    assert winner.baseline_us is None and "the baseline" in winner.flags[0]
