"""A team's two weeks on one store, with real workers and real edits. A process of its own plays production."""

import json
import os
from pathlib import Path

import warm_start

import tunefleet

# A call takes `cost` ms for each step that its tile is from `best`, and one more.
KERNEL = """
import triton
from simulated_device import work_for

import tunefleet

ran = []


@tunefleet.tunable(space=tunefleet.grid(tile=[1, 2, 3]), key=lambda M: dict(M=M), default=dict(tile=3))
def halve(M, *, config):
    work_for({cost} * (1 + abs(config["tile"] - {best})))
    ran.append(config["tile"])
    return triton.cdiv(M, 2)


@tunefleet.workload(halve, reference=lambda M: -(-M // 2))
def work(M):
    return (M,)
"""
FIRST = dict(cost=4, best="(1 if M < 10 else 2)")
EXPERIMENT = dict(cost=4, best="3")
SLOWER = dict(cost=8, best="(1 if M < 10 else 2)")
FASTER = dict(cost=2, best="(2 if M < 10 else 1)")
SAFER = dict(cost=5, best="(2 if M < 10 else 1)")

SITE = "/proc/self/cwd/site"  # A path that named the test's folder would rule out warm starts.
SWEEP = """
threshold = "40%"
compile_workers = 0

[[sweep]]
workload = "kernels.py:work"
grid = { M = [1, 64] }
"""
PRODUCTION = """
import json, kernels, tunefleet

tunefleet.use("tuned.json", device="Model A", strict=True, exact_only=True)
for M in (1, 64):
    kernels.halve(M)
print(json.dumps(kernels.ran))
"""


def check_out(code):
    Path("kernels.py").write_text(KERNEL.format(**code))


def sweep(code, **options):
    check_out(code)
    return tunefleet.sweep("nightly.toml", **options)


def install_triton(version):
    metadata = Path(SITE, "triton-0.dist-info/METADATA")
    metadata.parent.mkdir(parents=True, exist_ok=True)
    metadata.write_text(f"Name: triton\nVersion: {version}\n")


def served(code):
    """The tiles that this code runs with the latest export, at M=1 and M=64."""
    tunefleet.export("tuned.json")
    check_out(code)
    done = warm_start.python("-c", PRODUCTION, imports=[warm_start.COMMANDS], env=dict(os.environ))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def open_regressions():
    return sorted(each.key["M"] for each in tunefleet.report().regressions)


def test_production_has_its_configs_after_every_step(store, monkeypatch, write):
    monkeypatch.setenv("TUNEFLEET_DEVICE", "simulated_device:SimulatedWithTriton")
    monkeypatch.setenv("SIMULATED_MODEL", "Model A")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Edits follow each other within a second.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([SITE, os.environ["PYTHONPATH"]]))
    write(SWEEP, "nightly.toml")
    install_triton("90.0")

    # Two quiet nights.
    first, second = sweep(FIRST), sweep(FIRST)
    assert (first.exit_code, first.measured, second.exit_code, second.measured) == (0, 6, 0, 0)
    assert served(FIRST) == [1, 2]
    Path("tuned.json").rename("first.json")

    # Someone tries an edit on one shape, under the team's tag.
    check_out(EXPERIMENT)
    tunefleet.tune("kernels.py:work", [dict(M=1)], compile_workers=0)
    assert served(FIRST) == [1, 2]
    assert [finding.kind for finding in tunefleet.report().attention] == ["uncovered"]

    # A slower pull request fails, and fails again when it is retried.
    failed, retried = (sweep(SLOWER, against="default") for _ in range(2))
    assert (failed.exit_code, retried.exit_code, retried.measured) == (4, 4, 0)
    assert served(FIRST) == [1, 2] and open_regressions() == []

    # A faster one passes. The night after its merge reuses its trials, and the deploy takes a while.
    passed = sweep(FASTER, against="default")
    assert (passed.exit_code, [each.verdict for each in passed.verdicts]) == (0, ["faster", "faster"])
    assert served(FIRST) == [1, 2]
    merged = sweep(FASTER)
    assert (merged.exit_code, merged.measured) == (0, 0)
    assert served(FIRST) == [1, 2] and served(FASTER) == [2, 1]
    assert len(tunefleet.diff("first.json", "tuned.json").changed) == 2

    # The tuning hosts get a new Triton before production does.
    install_triton("91.0")
    upgraded = sweep(FASTER)
    assert (upgraded.exit_code, upgraded.measured) == (0, 6)
    assert "triton 90.0 to 91.0" in tunefleet.report().markdown
    install_triton("90.0")
    assert served(FASTER) == [2, 1]
    install_triton("91.0")
    assert served(FASTER) == [2, 1]

    # A fix that costs time is merged. Its regression outlasts a quiet night, until it is accepted.
    regressed, quiet = sweep(SAFER), sweep(SAFER)
    assert (regressed.exit_code, quiet.exit_code, open_regressions()) == (4, 0, [1, 64])
    assert served(FASTER) == served(SAFER) == [2, 1]
    tunefleet.accept(job=regressed.job, reason="the price of the fix")
    assert open_regressions() == [] and served(SAFER) == [2, 1]

    # The winner at M=1 is rolled back to the one that it had in the first week. The next night leaves it so.
    tunefleet.rollback("halve", dict(M=1), reason="slower in the server")
    assert served(SAFER) == [1, 1]
    assert sweep(SAFER).exit_code == 0
    assert served(SAFER) == [1, 1]

    tunefleet.export("then.json", job=second.job)
    assert tunefleet.diff("first.json", "then.json").changed == []
