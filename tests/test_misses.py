"""How a sweep takes misses from a log, keeps them, and names those that it leaves out."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import ROOT
from simulation import SET_UP_S, SimulatedPool, simulate

import tunefleet
from tunefleet.db.database import Database
from tunefleet.model import Key
from tunefleet.runtime.misses import MissLog, read_misses
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.sweeps import file as sweep_file
from tunefleet.scheduler.sweeps import miss_history, misses
from tunefleet.scheduler.sweeps.job_spec import SweepSpec
from tunefleet.workers import protocol as p

KERNEL = "simulated:kernel"
ENTRY = '[[sweep]]\nworkload = "simulated:work"\nmisses = "misses.jsonl"\n'
BROKEN = 13


class Pool(SimulatedPool):
    """Its workload's code shows no kernel, and it can't build one size."""

    def answer(self, worker, task):
        if isinstance(task, p.Discover) and task.case.params["N"] == BROKEN:
            return [(SET_UP_S, p.WorkloadError(task.case, "unlucky"))]
        return super().answer(worker, task)


def log(counts, *more, kernel=KERNEL):
    lines = [dict(kernel=kernel, key=dict(N=N), count=count) for N, count in counts.items()]
    Path("misses.jsonl").write_text("\n".join(map(json.dumps, [*lines, *more])))


def night(text=ENTRY):
    """The weight of each size that a sweep has tuned, and what it says of the misses that it has left out."""
    Path("nightly.toml").write_text(text)
    entries = [(entry.workload, entry) for entry in sweep_file.read("nightly.toml").entries]
    with Database(None) as database:
        history = miss_history.read(database, file_name="simulated", tag="default", has_log=True)
    spec = SweepSpec(entries, 0.05, {}, history=history)
    _, _, studies = simulate(None, 0, Pool, Options(), spec, configs=2, devices=1, compilers=0)
    weights = {study.plan.kernel_key.key["N"]: study.plan.weight for study in studies}
    return weights, spec.misses_not_tuned((study.target, study.plan.kernel_key) for study in studies)


@pytest.fixture(autouse=True)
def two_a_night(monkeypatch):
    monkeypatch.setattr(misses, "MAX_NEW", 2)


def test_each_night_takes_new_misses_and_keeps_the_old_with_their_weights(store):
    log({1: 50, 2: 40, 3: 30, 4: 20, 5: 10})
    weights, found = night()
    assert weights.keys() == {1, 2} and [each.key["N"] for each in found] == [3, 4, 5]
    assert "later sweep" in found[0].message
    assert night()[0].keys() == {1, 2, 3, 4}
    log({5: 10, 1: 2})  # rotated, while some server still had the old table
    weights, found = night()
    assert weights == pytest.approx({1: 50 / 30, 2: 40 / 30, 3: 1, 4: 20 / 30, 5: 10 / 30}) and not found
    Path("misses.jsonl").unlink()
    assert night() == (weights, [])
    assert night('[[sweep]]\nworkload = "simulated:other"\ncases = [{ N = 9 }]\n' + ENTRY)[0] == {**weights, 9: 1}


def test_no_place_goes_to_a_miss_that_is_tuned_listed_broken_or_cannot_be_reproduced():
    night(ENTRY + "cases = [{ N = 1 }]")
    log({1: 99, 2: 98, BROKEN: 97, 4: 2, 5: 1}, dict(kernel=KERNEL, key=dict(N=3, layout="strided"), count=96))
    listed = ENTRY + "cases = [{ N = 2 }]"
    assert night(listed)[0].keys() == {1, 2, 3}
    weights, found = night(listed)
    assert weights.keys() == {1, 2, 3, 4, 5} and {each.key["N"] for each in found} == {3, BROKEN}
    assert "was not set up" in night(listed)[1][0].message
    log({})
    assert night(listed)[1] == []


def test_a_retired_miss_stays_out_and_a_case_that_leaves_the_file_is_not_kept():
    log({1: 5, 2: 5})
    night(ENTRY + "cases = [{ N = 7 }]")
    tunefleet.retire("simulated:work", dict(N=2))
    for _ in range(2):
        weights, (found,) = night()
        assert weights.keys() == {1} and found.key == dict(N=2) and "retired" in found.message
    log({})
    assert night() == ({1: 1}, [])


def test_past_the_bound_the_rarest_is_named(monkeypatch):
    monkeypatch.setattr(misses, "MAX_KEPT", 3)
    log({1: 1, 2: 5})
    night()
    log({3: 7, 4: 6})
    weights, (found,) = night()
    assert weights.keys() == {2, 3, 4} and found.key == dict(N=1) and "3 commonest" in found.message


def test_misses_that_no_entry_can_take_are_named_in_few_findings_and_not_tuned():
    others = [dict(kernel=f"other:k{i}", key=dict(N=N), count=1) for i in range(40) for N in range(10, 30)]
    log({1: 1}, *others, dict(kernel=KERNEL, key=dict(N=2), arch="gfx942", count=900))
    weights, found = night()
    said = "\n".join(map(str, found))
    assert weights.keys() == {1} and len(found) < 15 and "N=2 on gfx942" in said and "19 more" in said
    assert all(f"other:k{i} " in said for i in range(40))


def test_a_full_log_of_tuned_keys_still_lets_a_new_one_in(monkeypatch):
    monkeypatch.setattr("tunefleet.runtime.misses.MAX_KEYS", 5)
    log(dict.fromkeys(range(5), 1000))
    counter = MissLog("misses.jsonl")
    for _ in range(3):
        counter.count(MissLog.name(KERNEL, Key(N=99), "cpu", "cpu"))
        counter.flush()
    assert [miss["count"] for miss in read_misses("misses.jsonl")] == [1000, 1000, 1000, 1000, 3]


def test_a_kernel_that_only_a_run_reveals_is_tuned_and_outlives_the_log_and_an_edit(write):
    kernels = """
        import tunefleet
        @tunefleet.tunable(tunefleet.grid(block=[1]), key=lambda M: dict(M=M))
        def large(M, *, config): return M + 0
    """
    write(kernels, "ops.py")
    write("""
        import importlib, os, tunefleet
        @tunefleet.tunable(tunefleet.grid(block=[1]), key=lambda M: dict(M=M))
        def small(M, *, config): return M
        def layer(M): return small(M) if M < 10 else getattr(importlib.import_module("op" + "s"), "lar" + "ge")(M)
        @tunefleet.workload(layer, reference=lambda M: M)
        def model(M): return os.abort() if M > 1000 else (M,)
    """)
    write('misses = "misses.jsonl"\nthreshold = 0.99\n[[sweep]]\nworkload = "work.py:model"\n', "nightly.toml")
    lines = [("ops:large", 20), ("ops:large", 30), ("other:kernel", 5000), ("other:kernel", 5)]
    log({}, *(dict(kernel=kernel, key=dict(M=M), count=1) for kernel, M in lines))
    first = tunefleet.sweep("nightly.toml", compile_workers=0)
    assert sorted((each.kernel, each.key["M"]) for each in first.winners) == lines[:2]
    assert {(each.kind, each.kernel) for each in first.findings} == {("skipped", "other:kernel")}

    Path("misses.jsonl").unlink()
    write(kernels.replace("M + 0", "M * 1 + 0"), "ops.py")
    second = tunefleet.sweep("nightly.toml", compile_workers=0)
    assert second.measured == 2 and sorted(each.key["M"] for each in tunefleet.best("large")) == [20, 30]


def test_a_miss_that_the_first_release_took_is_kept_without_its_log(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/released/0.1.0", tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("TUNEFLEET_DEVICE", "simulated_device:Simulated")
    monkeypatch.setenv("SIMULATED_MODEL", "Model A")
    Path("misses.jsonl").unlink()
    assert sorted(each.key["M"] for each in tunefleet.sweep("nightly.toml").winners) == [4, 9, 16, 64, 256]
    Path("nightly.toml").write_text(Path("nightly.toml").read_text().replace("[256]", "[16]"))
    assert sorted(each.key["M"] for each in tunefleet.sweep("nightly.toml", dry_run=True).plan) == [4, 9, 16, 64]
