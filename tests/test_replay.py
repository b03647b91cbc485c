"""What a recording keeps of a call's arguments, and how a replay judges configs that disagree."""

import json
import mmap
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from test_recording import everything_in, record

import tunefleet
from tunefleet.capture.pickling import Pickler
from tunefleet.capture.samples import SampleWriter
from tunefleet.capture.tensors import NotReplayable, Tensors
from tunefleet.recording.folder import Folder, create
from tunefleet.workers.replay.tensors import Rebuilt


def replayed(value, with_values=False):
    create(Path("m.rec"))
    writer = SampleWriter(Path("m.rec"), with_values=with_values)
    tensors = Tensors(writer.keep, with_values=with_values)
    packed = json.dumps({"pickle": writer.keep(Pickler(tensors).dumps(value)), **tensors.describe()})
    Path("m.rec/sample.json").write_text(packed)
    return Rebuilt(Folder("m.rec"), json.loads(packed), device="cpu").load()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)


def test_layouts_aliasing_alignment_and_attributes_are_kept():
    qkv = torch.randn(6, 3, 8)
    weight = torch.nn.Parameter(torch.randn(4, 5))
    weight.group_size = 32
    backwards = np.random.rand(10, 7)[::-2, 1:]
    given = [qkv[:, 0], qkv[:, 1].T, qkv.flatten()[1:], torch.ones(3).expand(4, 3), torch.empty(0, 5), torch.tensor(2)]
    got, again, (got_weight, got_backwards) = replayed((given, given[0], (weight, backwards)))

    def layout(tensor):
        return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.data_ptr() % 64

    assert list(map(layout, got)) == list(map(layout, given))
    assert again is got[0] and got[1].data_ptr() - got[0].data_ptr() == 32
    assert isinstance(got_weight, torch.nn.Parameter) and got_weight.group_size == 32
    assert got_backwards.strides == backwards.strides
    assert got_backwards.ctypes.data % 64 == backwards.ctypes.data % 64


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randperm(50_000),
        lambda: torch.tensor([0, 70, 583, 2**31 - 1], dtype=torch.int32),
        lambda: torch.randint(-1, 30_000, (64, 8), dtype=torch.int16).T,
        lambda: torch.rand(40, 40) < 0.3,
        lambda: (torch.rand(40, 40) < 0.3).to(torch.uint8),
        lambda: torch.full((9, 9), -torch.inf, dtype=torch.bfloat16).triu(1),
        lambda: torch.eye(300),
        lambda: torch.zeros(5, dtype=torch.float8_e4m3fn),
    ],
)
def test_indices_masks_and_constants_are_kept(make):
    given = make()
    assert torch.equal(replayed(given).double(), given.double())


def test_neither_a_batchs_corpus_nor_the_environment_is_kept(monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "a-secret")
    corpus = torch.randint(50_000, (100_000,))
    batch, environment = replayed((corpus[1000:1128], os.environ))
    assert torch.equal(batch, corpus[1000:1128]) and environment is os.environ
    assert len(everything_in("m.rec")) < 5000 and b"a-secret" not in everything_in("m.rec")


def test_a_kernel_that_reads_past_its_view_finds_the_indices_there():
    starts = torch.tensor([0, 5, 9, 20])
    assert replayed(starts[:-1]).as_strided((4,), (1,)).tolist() == [0, 5, 9, 20]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(300, 300) * 0.02,
        lambda: torch.nn.functional.logsigmoid(torch.randn(64, 64)).bfloat16(),
        lambda: (1000 + torch.rand(4096)).double(),
        lambda: torch.randn(64, 64).relu().to(torch.float8_e4m3fn),
        lambda: (torch.randn(64, 64) * 30).clamp(-127, 127).to(torch.int8),
        lambda: torch.randint(-(2**31), 2**31, (64, 64), dtype=torch.int32),
    ],
)
def test_weights_are_not_kept_but_their_range_and_distribution_are(make):
    given = make()
    got = replayed(given).double().numpy()
    assert bytes(given.flatten().view(torch.uint8)[:24].numpy()) not in everything_in("m.rec")
    assert len(everything_in("m.rec")) < 2000
    exact = given.double().numpy()
    assert got.mean() == pytest.approx(exact.mean(), abs=0.1 * exact.std())
    assert got.std() == pytest.approx(exact.std(), rel=0.1)
    if given.dtype is not torch.int32:
        assert exact.min() <= got.min() and got.max() <= exact.max()
    assert np.array_equal(replayed(given, with_values=True).double(), exact)


def test_floats_in_closures_modules_and_lists_are_not_kept_either():
    layer, floats = torch.nn.Linear(32, 32), np.random.rand(100, 2).tolist()
    function, got_floats = replayed((lambda x: layer(x), floats))
    assert function(torch.ones(32)).shape == (32,)
    assert len(got_floats) == 100 and not np.isin(got_floats, floats).any()
    assert bytes(layer.weight.detach().numpy()[0]) not in everything_in("m.rec")


def test_what_cannot_be_rebuilt_is_refused():
    array = np.frombuffer(mmap.mmap(-1, 4096))  # An address in the heap may be so low that it passes for a size.
    for given in (torch.eye(3).to_sparse(), np.array(["text"]), array.ctypes.data):
        with pytest.raises(NotReplayable):
            replayed(given)


KERNELS = """
    import ctypes, random, time
    import numpy as np
    import tunefleet

    tunable = tunefleet.tunable(space=tunefleet.grid(block=[4, 8, 16, 32]))

    def faster_with_large(config):
        time.sleep(0.016 / config["block"])

    @tunable
    def first_is_wrong(x, *, config):
        return x + (config["block"] == 4)

    @tunable
    def sum_with_workspace(x, workspace, *, config):
        faster_with_large(config)
        partial = x.reshape(-1, config["block"]).sum(1)
        workspace[: len(partial)] = partial
        return workspace[: len(partial)].sum()

    @tunable
    def workspace_for_some(x, workspace, *, config):
        faster_with_large(config)
        if config["block"] == 32:
            workspace[:] = x
        return 2 * x

    @tunable
    def only_partial_sums(x, partial, *, config):
        partial[: len(x) // config["block"]] = x.reshape(-1, config["block"]).sum(1)

    @tunable
    def spoils_others(x, out, *, config):
        faster_with_large(config)
        out[:] = 2 * x
        if config["block"] == 32:
            x[0] = 0
        if config["block"] == 16:
            np.lib.stride_tricks.as_strided(out, (len(out) + 1,))[-1] = 5

    @tunable
    def spoils_ones(x, weight, *, config):
        faster_with_large(config)
        result = x * weight
        if config["block"] == 32:
            weight[:] = 0
        return result

    @tunable
    def stops_short(x, out, *, config):
        faster_with_large(config)
        part = x[: 16 if config["block"] == 32 else 63]
        out[: len(part)] = part / part.sum()
        return len(x)

    @tunefleet.tunable(space=tunefleet.grid(block=[4, 8, 16, 32]), key=lambda x, n: {})
    def drops_the_tail(x, n, *, config):
        faster_with_large(config)
        return x[: n // 32 * 32 if config["block"] == 32 else n].cumsum()[-1:].astype("float32" if config["block"] == 16 else float)

    @tunable
    def needs_order(high, low, *, config):
        return np.sqrt(high - low)

    @tunable
    def overflows(high, low, *, config):
        return np.exp(low - high)

    @tunable
    def through_addresses(table, *, config):
        return ctypes.c_double.from_address(int(table[0])).value

    @tunable
    def unrepeatable(x, *, config):
        return x + random.SystemRandom().random()

    x = np.random.default_rng(0).uniform(1, 2, 64)
    first_is_wrong(x)
    sum_with_workspace(x, np.zeros(16))
    workspace_for_some(x, x[::-1].copy())
    only_partial_sums(x, np.zeros(16))
    spoils_others(x, np.zeros(128)[:64])
    spoils_ones(x, np.ones(64))
    stops_short(x, np.zeros(64))
    for given, n in ((0 * x, 32), (0 * x, 40), (x, 40), (x, 32)):
        drops_the_tail(given, n)
    needs_order(x + 0.01, x)
    overflows(5000 * x, 5000 * x - 1)
    through_addresses(np.array([x.ctypes.data]))
    unrepeatable(x)
"""


def test_each_kind_of_disagreement_gets_its_verdict(write):
    assert record(sys.executable, write(KERNELS)).returncode == 0
    (refused,) = [row for row in tunefleet.show("m.rec") if not row.tunable]
    assert refused.kernel == "work:through_addresses" and "table holds memory addresses" in refused.reason

    job = tunefleet.tune("m.rec")
    winners = {winner.kernel.partition(":")[2]: winner.config["block"] for winner in job.winners}
    assert winners.pop("overflows") and winners == dict(
        sum_with_workspace=32, workspace_for_some=32, spoils_others=8, spoils_ones=16, stops_short=16, drops_the_tail=8
    )
    found = {finding.kernel.partition(":")[2]: f"{finding.kind}: {finding.message}" for finding in job.findings}
    assert found.pop("first_is_wrong").startswith("suspect: 3 of 4 configs agree with each other")
    assert found.pop("only_partial_sums").startswith("skipped: argument partial differs from config to config")
    assert found.pop("needs_order").startswith("skipped") and "--values" in found["overflows"]
    assert "with itself" in found.pop("unrepeatable")
    assert found.keys() == {"overflows", "through_addresses"}
    assert job.exit_code == 1
    wrong = {(trial.kernel, trial.message[:22]) for case in job.cases for trial in case.trials if trial.status != "ok"}
    assert wrong == {
        ("work:spoils_others", "it overwrites argument"),
        ("work:spoils_others", "the memory around argu"),
        ("work:spoils_ones", "it overwrites argument"),
        ("work:stops_short", "argument out: 63 of 64"),
        ("work:drops_the_tail", "it returns float32, an"),
        ("work:drops_the_tail", "output 0: 1 of 1 value"),
    }


def test_values_make_a_kernel_tunable_that_needs_the_real_ones(write):
    script = write(KERNELS[: KERNELS.index("    first_is_wrong(x)")] + "    needs_order(x + 0.01, x)")
    record(sys.executable, script)
    assert "--values" in tunefleet.tune("m.rec").findings[0].message
    record(sys.executable, script, flags=["--values"])
    job = tunefleet.tune("m.rec")
    assert len(job.winners) == 1 and not job.findings
