"""Fixtures that run whole sweeps and gates on simulated workers, whose code a test can change."""

import dataclasses
import threading

import pytest
from simulation import TARGET, SimulatedPool

import tunefleet
from tunefleet.api import queries
from tunefleet.model import Basis, Fields, Key, Outcome, Status, Timing
from tunefleet.search_spaces.space import Listed, grid
from tunefleet.workers import protocol as p

FILE = '[[sweep]]\nworkload = "work.py:work"\ngrid = {{ N = {} }}\n'


@dataclasses.dataclass(frozen=True)
class Code:
    """A checkout, and the machine that it runs on. N=1 calls the kernel `steady`, and any other N calls `edited`."""

    edit: str = "main"  # the fingerprint of `edited`
    slowdown: float = 1.0  # of `edited`
    wrong: tuple = ()  # configs of `edited`
    space: tuple = (2, 3, 4)  # the smallest is the fastest
    name: str = "edited"
    inputs: str = ""
    key: dict | None = None  # for every case of `edited`
    triton: str = "1"
    device: str = "Simulated"
    control: float = 1.0
    disturbances: tuple = ()
    spread_us: float = 0.0
    reference: str | None = "ref"


class CodePool(SimulatedPool):
    def __init__(self, options, code):
        self.code = code
        self.target = dataclasses.replace(TARGET, device=code.device, toolchain=Fields(triton=code.triton))
        super().__init__(options, configs=1)

    def discover(self, case):
        code = self.code
        if case.params["N"] == 1:
            info = p.KernelInfo(p.KernelKey("work:steady", Key(N=1)), "1:0", Listed(grid(x=[2, 3])), default=None)
        else:
            kernel_key = p.KernelKey(f"work:{code.name}", Key(code.key or case.params))
            info = p.KernelInfo(kernel_key, f"1:{code.edit}", Listed(grid(x=code.space)), default=None)
        basis = Basis(case.params, inputs=code.inputs, function="", reference=code.reference, tolerance=Fields())
        return p.Discovered(p.PinnedCase(case), (info,), basis)

    def timing(self, case, config):
        time_us = 100 * config["x"] * (1 if case.params["N"] == 1 else self.code.slowdown)
        return Timing(time_us, self.code.spread_us, 20, "events")

    def outcome(self, worker, case, config):
        if case.params["N"] != 1 and config["x"] in self.code.wrong:
            return Outcome(Status.WRONG, "output 0: simulated")
        return Outcome(Status.OK, timing=self.timing(case, config), device_s=1.0)

    def decide(self, task):
        rounds = tuple(
            p.Round(
                {config: self.timing(each.case, config) for config in task.finalists},
                controls_us=(self.code.control,),
                disturbances=self.code.disturbances,
            )
            for each in task.pinned_cases
        )
        return p.Decided(min(task.finalists, key=lambda config: config["x"]), rounds, device_s=1.0)


@pytest.fixture
def sweep(monkeypatch, write):
    """Takes the fields of `Code` beside the arguments of `tunefleet.sweep`."""
    write("def work(N): ...")
    write(FILE.format([1, 2]), "nightly.toml")
    running = threading.local()
    monkeypatch.setattr("tunefleet.api.running.open_pool", lambda setup, options: CodePool(options, running.code))

    def sweep(file="nightly.toml", by_hand=False, **given):
        running.code = Code(**{name: given.pop(name) for name in Code.__dataclass_fields__ if name in given})
        return tunefleet.tune("work.py:work", [dict(N=2)], **given) if by_hand else tunefleet.sweep(file, **given)

    return sweep


@pytest.fixture
def gate(sweep):
    return lambda *file, **given: sweep(*file, against="default", **given)


def verdicts(result):
    return [(each.kernel.removeprefix("work:"), each.verdict) for each in result.verdicts]


def all_that_the_tag_shows():
    names = [each.kernel for each in queries.kernels()]
    answers = [(tunefleet.best(name), tunefleet.best(name, dict(N=77)), tunefleet.history(name)) for name in names]
    return tunefleet.export().text, tunefleet.report(), queries.kernels(), answers


def open_now(**where):
    return [(each.key["N"], each.job) for each in tunefleet.report(**where).regressions]


SLOWER = dict(edit="slower", slowdown=1.3)
