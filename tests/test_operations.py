"""A whole operation's time: in the store, in ``best``, in the report and in a sweep's verdict."""

import dataclasses
from pathlib import Path
from unittest import mock

import pytest
from simulation import TARGET, SimulatedPool

import tunefleet
from tunefleet.api import running, stores
from tunefleet.model import Basis, Fields, Key, Outcome, Status, Timing
from tunefleet.workers import protocol as p

KERNELS = [p.KernelKey(f"layers:{name}", Key(N=16)) for name in ("first", "second")]


def night(host_us=100.0, *, code="a", kernel="1", inputs="a", control=1.0, toolchain=None, wrong="", **options):
    """Sweeps an operation of two kernels on simulated workers, and returns the findings.

    Each kernel takes 10 + 10 x microseconds. ``code``, ``kernel`` and ``inputs`` stand in for fingerprints.
    """

    def timing(time_us):
        return Timing(time_us, 0.0, 20, "events")

    class Pool(SimulatedPool):
        target = dataclasses.replace(TARGET, toolchain=Fields(toolchain or {}))

        def discover(self, case):
            infos = [p.KernelInfo(each, kernel, self.space, default=None, scope=p.Scope.CALLS) for each in KERNELS]
            basis = Basis(case.params, inputs=inputs, function=code + kernel, reference="ref", tolerance=Fields())
            return p.Discovered(p.PinnedCase(case, scope=p.Scope.OPERATION), tuple(infos), basis)

        def _measure(self, worker, task, cache):
            for config in task.configs:
                outcome = Outcome(Status.OK, timing=timing(10 + 10 * config["x"]))
                if task.kernel_key.kernel == f"layers:{wrong}":
                    outcome = Outcome(Status.WRONG, "3 is not 2")
                yield 0.01, p.Measured(task.pinned_case.case, config, outcome)

        def decide(self, task):
            if isinstance(task, p.Confirm):
                kernels_us = sum(10 + 10 * config["x"] for config in task.winners.values())
                return p.Confirmed(None, timing(host_us + kernels_us), baseline=timing(240), controls_us=(control,))
            timings = {config: timing(10 + 10 * config["x"]) for config in task.finalists}
            return p.Decided(min(timings, key=lambda config: config["x"]), (p.Round(timings),))

    Path("layers.py").touch()
    Path("layers.toml").write_text('[[sweep]]\nworkload = "layers.py:layer"\ncases = [{ N = 16 }]')
    with mock.patch.object(running, "open_pool", lambda setup, options: Pool(options, configs=3)):
        return tunefleet.sweep("layers.toml", **options).findings


def verdicts(**conditions):
    return [(finding.kind, finding.kernel, *finding.changed) for finding in night(**conditions)]


def stored_times(kernel="first", **options):
    (answer,) = tunefleet.best(kernel, **options)
    return [(each.workload, each.case, each.time_us, each.baseline_us) for each in answer.operations]


def test_the_time_reaches_best_and_the_report_and_survives_a_copy(store):
    night(105)
    night(100)
    assert stored_times("first") == stored_times("second") == [("layers:layer", {"N": 16}, 120, 240)]
    assert tunefleet.best("first", dict(N=17))[0].operations == ()
    assert (
        "| `layers:layer` | `N=16` | `Simulated` | 120 µs | 2.00× faster (240 µs) | 4.0% faster |"
        in tunefleet.report().markdown
    )

    for _ in range(2):
        stores.copy(store, "copy.db")
    assert stored_times(store="copy.db") == stored_times()
    assert verdicts(host_us=120, store="copy.db") == [("regression", "layers:layer")]
    stores.copy("copy.db", store)
    assert stored_times()[0][2] == 140


@pytest.mark.parametrize(
    ("tonight", "found"),
    [
        (dict(host_us=105), []),
        (dict(host_us=112), [("regression", "layers:layer")]),
        (dict(host_us=112, code="b"), [("regression", "layers:layer", "workload")]),
        (dict(host_us=112, kernel="2"), [("regression", "layers:layer", "kernel")]),
        (dict(host_us=112, toolchain={"triton": "9"}), [("regression", "layers:layer", "toolchain")]),
        (dict(host_us=130, control=1.25), [("slow_device", "layers:layer", "device")]),
        (dict(host_us=200, inputs="larger"), []),
        (dict(host_us=200, tag="other"), []),
    ],
)
def test_a_slower_operation_is_a_regression_that_says_what_changed(tonight, found):
    assert night() == []
    assert verdicts(**tonight) == found


def test_a_regression_reaches_the_report_and_is_found_once():
    night()
    (finding,) = night(160, code="b")
    assert "the whole operation is 50% slower (120 µs to 180 µs)" in finding.message
    assert tunefleet.report().attention == [finding]
    assert night(160, code="b") == []


def test_a_ban_outdates_the_time_and_raises_no_alarm(store):
    night()
    tunefleet.ban("second", dict(N=16))
    assert stored_times("first") == [] and "a winner has changed since" in tunefleet.report().markdown
    assert night() == [] and stored_times("first")[0][2] == 130
    assert verdicts(host_us=120) == [("regression", "layers:layer")]


def test_no_time_is_kept_of_an_operation_in_which_a_kernel_has_no_winner():
    assert [finding.kind for finding in night(wrong="second")] == ["failed"]
    assert stored_times("first") == []


def test_a_retired_case_is_no_longer_shown():
    night()
    tunefleet.retire("layers.py:layer", dict(N=16))
    assert "Whole operations" not in tunefleet.report().markdown


def test_host_code_that_gets_slower_fails_a_real_sweep(cli, write):
    source = """
        import time, tunefleet
        @tunefleet.tunable(space=[dict(tile=1)], key=lambda x: dict(X=x))
        def shift(x, *, config):
            time.sleep(0.002)
            return x + 1
        def layer(x):
            time.sleep({})
            return shift(x)
        @tunefleet.workload(layer, reference=lambda x: x + 1, baseline=lambda x: time.sleep(0.001))
        def work(X): return (X,)
    """
    write('compile_workers = 0\nthreshold = "50%"\n[[sweep]]\nworkload = "work.py:work"\ncases = [{ X = 1 }]', "n.toml")
    write(source.format(0.001))
    (operation,) = cli.json("sweep n.toml")["winners"][0]["operations"]
    assert cli.json("best shift")[0]["operations"] == [operation] and operation["baseline_us"] > 1000
    assert "work:work X=1 as a whole: " in cli("best shift").out
    write(source.format(0.02))
    (finding,) = cli.json("sweep n.toml", code=4)["findings"]
    assert (finding["kernel"], finding["key"], finding["changed"]) == ("work:work", {"X": 1}, ["workload"])
