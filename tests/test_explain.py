"""``explain``, the marks of ``trials``, and the report's shares of a program's time."""

import dataclasses
from pathlib import Path
from unittest import mock

import pytest
from simulation import TARGET, SimulatedPool
from test_output import load_model_store

import tunefleet
from tunefleet.api import running, stores
from tunefleet.model import Basis, Config, Fields, Key, Outcome, Resources, Status, Timing
from tunefleet.reports.parameters import parameters_of
from tunefleet.search_spaces.space import Listed, edges, grid
from tunefleet.workers import protocol as p

BEST, NEXT = Config(BM=128, num_stages=3), Config(BM=128, num_stages=2)
DEFAULT = Config(BM=32, num_stages=2)


def trial_us(config):
    """The trials rank NEXT first, by a hair."""
    return 12800 / config["BM"] + config["num_stages"] / 10


def night(sweep=False, calls=None):
    """Tunes a GEMM of 50 GFLOP on a simulated H100. With ``calls``, an operation calls it and a second kernel so often."""

    def timing(time_us):
        return Timing(time_us, 0.0, 20, "events")

    class Pool(SimulatedPool):
        target = dataclasses.replace(TARGET, device="NVIDIA H100 80GB HBM3", arch="sm_90")

        def discover(self, case):
            space, scope = (
                Listed(grid(BM=[32, 64, 128], num_stages=[2, 3, 4])),
                p.Scope.CALLS if calls else p.Scope.DIRECT,
            )
            infos = [
                p.KernelInfo(
                    p.KernelKey(f"ops:{name}", Key(M=8, dtype="float16")), "1", space, DEFAULT, scope=scope, calls=count
                )
                for name, count in zip(("gemm", "other"), calls or [1], strict=False)
            ]
            pinned_case = p.PinnedCase(case, scope=p.Scope.OPERATION if calls else scope)
            return p.Discovered(pinned_case, tuple(infos), Basis(case.params, "", "", "ref", Fields()), flops=50e9)

        def outcome(self, worker, case, config):
            return Outcome(Status.OK, timing=timing(trial_us(config)), resources=Resources(config["BM"], 0, 1024))

        def decide(self, task):
            if isinstance(task, p.Confirm):
                return p.Confirmed(None, timing(1000))
            timings = {each: timing(100 if each == BEST else trial_us(each) + 3) for each in task.configs}
            return p.Decided(BEST, (p.Round(timings),))

    Path("ops.py").touch()
    Path("ops.toml").write_text('[[sweep]]\nworkload = "ops.py:work"\ncases = [{ N = 8 }]')
    with mock.patch.object(running, "open_pool", lambda setup, options: Pool(options, configs=1)):
        return tunefleet.sweep("ops.toml") if sweep else tunefleet.tune("ops.py:work", [dict(N=8)])


def test_the_final_says_why_the_second_in_the_trials_has_won(store, cli):
    night(sweep=True)
    night(sweep=True)  # It only checks the winner again, which must not hide the final that picked it.
    (found,) = tunefleet.explain("gemm", dict(M=8))
    assert [(each.config, each.time_us) for each in found.finalists[:2]] == [(BEST, 100), (NEXT, 103.2)]
    assert found.finalists[-1].default and "job 1" in found.why and "3.2% longer" in found.why
    assert [(each.name, each.edge, each.add) for each in found.parameters] == [
        ("BM", "largest", 256),
        ("num_stages", None, None),
    ]
    assert (found.registers, found.tflops, round(found.share_of_peak_flops, 2)) == (128, 500, 0.51)
    shown = cli("explain gemm").out
    assert all(words in shown for words in ("add BM=256", "51% of the device's peak", "3.2% slower", "no spills"))
    (document,) = cli.json("explain gemm M=8")
    assert document.keys() >= {"kernel", "key", "config", "finalists", "parameters"}
    assert [(each.config, each.winner, each.final_us) for each in tunefleet.trials(limit=1)] == [
        (NEXT, False, 103.2),
        (BEST, True, 100),
    ]
    assert [line.split()[0] for line in cli("trials --limit 1").out.splitlines() if "BM=" in line][1] == "*"


def test_what_was_not_decided_by_a_final_says_so(cli):
    night()
    assert "not tuned" in tunefleet.explain("gemm", dict(M=9))[0].why
    tunefleet.ban("gemm")
    (found,) = tunefleet.explain("gemm")
    assert found.config == NEXT and "banned" in found.why
    assert cli.json("explain nothing", code=1) == []


def test_trials_sort_by_any_figure():
    night()
    assert [each.registers for each in tunefleet.trials(sort="registers", limit=4)] == [32, 32, 32, 64, 128]
    for wrong in (dict(sort="speed"), dict(limit=0)):
        with pytest.raises(tunefleet.BadInput):
            tunefleet.trials(**wrong)


@pytest.mark.parametrize(
    ("name", "values", "best", "add"),
    [("BM", [16, 32, 64], 16, 8), ("num_stages", [2, 4], 4, 6), ("split", [3, 6, 9], 9, 12), ("n", [1, 2], 1, None)],
)
def test_the_value_to_add_continues_the_range(name, values, best, add):
    times_us = {Config({name: value}): 1.0 if value == best else 2.0 for value in values}
    winner = Config({name: best})
    (parameter,) = parameters_of(winner, times_us, edges(Listed(times_us), winner))
    assert (parameter.slowdown, parameter.add) == (2, add)


def test_the_end_of_what_was_tried_is_not_the_edge_of_the_space():
    winner = Config(BM=64)
    (parameter,) = parameters_of(winner, {Config(BM=32): 2.0, winner: 1.0}, edges(grid(BM=[32, 64, 128]), winner))
    assert (parameter.edge, parameter.add) == (None, None)


def test_an_operations_kernels_are_ranked_by_their_calls_and_the_details_survive_a_copy(store):
    night(calls=[2, 12])  # A time is the sum of up to four calls.
    stores.copy(store, "copy.db")
    stores.copy("copy.db", store)
    for each in (store, "copy.db"):
        shares = [
            (row.kernel, row.calls, row.share, round(row.saved_us)) for row in tunefleet.report(store=each).shares
        ]
        assert shares == [("ops:other", 12, 0.75, 910), ("ops:gemm", 2, 0.25, 303)]
        assert tunefleet.explain("gemm", store=each)[0].finalists[1].config == NEXT


def test_a_recordings_kernels_are_ranked_and_a_tie_is_explained():
    load_model_store()
    shares = tunefleet.report().shares
    assert len(shares) == 16 and sum(each.share for each in shares) == pytest.approx(1)
    assert shares[0].kernel.endswith("layer_norm_bwd_kernel_row") and shares[0].calls == 15
    assert max(shares, key=lambda each: each.saved_us).kernel.endswith("swiglu_fwdbwd_kernel")
    assert ["tie" in each.why for each in tunefleet.explain("chunk_fwd_kernel_h")] == [False, True]
