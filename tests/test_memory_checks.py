"""Poison and guard bands wherever memory comes from, faithful copies of arguments, and bounds that fit the arithmetic."""

import collections
import concurrent.futures
import dataclasses
import functools
import threading
import types

import numpy as np
import pytest
import torch

from tunefleet.workers.accuracy import memory, unwritten
from tunefleet.workers.accuracy.arguments import Arguments
from tunefleet.workers.accuracy.compare import Expected
from tunefleet.workers.accuracy.poison import Poison
from tunefleet.workers.accuracy.tf32 import Tf32Watch
from tunefleet.workers.accuracy.tolerance import Tolerance

_library = torch.library.Library("tunefleet_tests", "DEF")
_library.define("allocate(Tensor like) -> Tensor")
_library.impl("allocate", lambda like: torch.empty_like(like), "CPU")
_library.define("nested(Tensor like) -> Tensor")
_library.impl("nested", lambda like: torch.ops.tunefleet_tests.allocate(like), "CPU")


def on_another_thread(like):
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        return threads.submit(like.new_empty, 6).result()


def as_compiled_code_does(like):
    return torch._C._dynamo.guards._empty_strided_cpu((6,), (1,), like.dtype)


@pytest.mark.parametrize(
    "allocate",
    [
        torch.ops.tunefleet_tests.allocate,
        torch.ops.tunefleet_tests.nested,
        on_another_thread,
        as_compiled_code_does,
        torch.inference_mode()(torch.empty_like),
        lambda like: torch.Tensor(6),
        lambda like: torch.empty_permuted((6,), (0,)),
    ],
)
def test_every_way_to_allocate_is_poisoned_and_guarded(allocate):
    with Poison().active() as poison:
        fresh = allocate(torch.ones(6))
    assert fresh.isnan().all() and not memory.breached(poison.guards)
    memory.raw_bytes(fresh)[24] = 0
    assert memory.breached(poison.guards)


def test_a_resized_tensor_keeps_its_values_and_is_poisoned_beyond_them():
    with Poison().active() as poison:
        grown, from_nothing = torch.ones(2).resize_(5), torch.empty(0).resize_(3)
        sparse, clone = torch.eye(2).to_sparse() * 2, torch.ones(3).clone()
    assert grown[:2].tolist() == [1, 1] and grown[2:].isnan().all() and from_nothing.isnan().all()
    assert sparse.to_dense().trace() == 4 and not memory.breached(poison.guards)
    assert clone._version == 0 and torch.empty(3).untyped_storage().nbytes() == 12  # The hooks are gone.


class Weight(torch.nn.Parameter):
    def __new__(cls, data, *, bits):
        weight = super().__new__(cls, data, requires_grad=False)
        weight.bits = bits
        return weight


class Tagged(np.ndarray):
    pass


@dataclasses.dataclass(slots=True, frozen=True)
class State:
    cache: torch.Tensor
    lock: object


class Counter:
    def __init__(self):
        self.calls = torch.zeros(1)

    def __call__(self):
        self.calls += 1


def test_a_copy_is_the_same_to_the_code_that_receives_it():
    unset, pair = object(), collections.namedtuple("pair", "a b")
    weight = Weight(torch.ones(4), bits=4)
    weight.scales, weight.mode = torch.ones(2), unset
    array = np.ones(3).view(Tagged)
    array.packed = True
    state = State(torch.ones(3), threading.Lock())
    arguments = Arguments(((weight, array, state, pair(collections.deque([state.cache]), unset), Counter()), {}))
    for _ in range(2):
        (w, a, s, p, counter), _ = call = arguments.fresh()
        assert (type(w), w.bits, w.requires_grad, type(a), a.packed) == (Weight, 4, False, Tagged, True)
        assert w.mode is p.b is unset and s.lock is state.lock and p.a[0] is s.cache
        assert (w.scales.sum(), s.cache.sum(), counter.calls) == (2, 3, 0)
        w.scales += 1
        s.cache.zero_()
        counter()
        assert arguments.changed_paths(call) == [(0, 0, "scales"), (0, 2, "cache"), (0, 3, 0, 0), (0, 4, "calls")]
    assert weight.scales.sum() == 2


class Layout:
    def __init__(self, name):
        self.name = name


class Cache:
    def __init__(self):
        self.buffer = np.zeros(4)
        self.on_result = self.store

    def store(self, index, value):
        self.buffer[index] = value


COLUMNS, Layout.ROWS, CACHE = Layout("columns"), Layout("rows"), Cache()


def test_named_constants_keep_their_identity_unless_they_hold_arrays():
    unnamed = Layout("other")
    (columns, nested, other, cache), _ = Arguments(((COLUMNS, {Layout.ROWS: [COLUMNS]}, unnamed, CACHE), {})).fresh()
    assert columns is COLUMNS and nested[Layout.ROWS][0] is COLUMNS
    assert other is not unnamed and cache is not CACHE


@pytest.mark.parametrize(
    "make",
    [
        lambda: Cache().store,
        lambda: np.zeros(4).__setitem__,
        lambda: np.zeros(4).put,
        lambda: functools.partial(Cache.store, Cache()),
        lambda: functools.partial(Cache().store),
    ],
)
def test_writes_through_a_method_or_a_partial_are_seen_and_undone(make):
    arguments = Arguments(((make(), COLUMNS.__init__, np.add), {}))
    for _ in range(2):
        call = arguments.fresh()
        assert not arguments.changed_paths(call) and call[0][1] is arguments.original[0][1]
        call[0][0](1, 5.0)
        assert [path[:2] for path in arguments.changed_paths(call)] == [(0, 0)]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_meta_sparse_and_inference_tensors_and_mapping_proxies_are_copied():
    with torch.inference_mode():
        inference = torch.ones(2)
    meta = Weight(torch.empty(3, device="meta"), bits=4)
    proxy = types.MappingProxyType({"inner": types.MappingProxyType({"w": np.ones(2)})})
    arguments = Arguments(((meta, torch.eye(2).to_sparse_csr(), inference, proxy, torch.ones(1)), {}))
    for _ in range(2):
        (m, csr, i, p, plain), _ = call = arguments.fresh()
        assert (type(m), m.is_meta, m.bits, i.is_inference(), plain.is_inference()) == (Weight, True, 4, True, False)
        assert type(p) is types.MappingProxyType and p["inner"]["w"].sum() == csr.values().sum() == 2
        assert not arguments.on_device() and not arguments.changed_paths(call)
        csr.values().zero_()
        p["inner"]["w"][0] = 0
        assert arguments.changed_paths(call) == [(0, 1), (0, 3, "inner", "w")]
    assert mismatch(m, meta) is None and mismatch(m[:2], meta) and mismatch(m, torch.ones(3))


def test_a_mask_is_compared_and_what_lies_under_it_is_not():
    want = np.ma.array([1.0, 2.0], mask=[False, True])
    assert mismatch(np.ma.array([1.0, np.nan], mask=[False, True]), want) is None
    assert "mask" in mismatch(want.data, want) and "mask" in mismatch(want, want.data)
    assert mismatch(want + 1, want) and "shape" in mismatch(want[:1], want)


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("is_computed", [False, True])
def test_unwritten_bools_are_found(library, is_computed):
    def run(variant):
        with Poison(variant).active():
            padded = library.empty(4, dtype=float if is_computed else bool)
        padded[:2] = 0
        return {"output": padded > 0 if is_computed else padded}

    assert unwritten.holds_poison(run(0), 0)
    assert unwritten.find(run(0), run(1))["output",].tolist() == [False, False, True, True]


def mismatch(got, want, tf32=False, **tolerance):
    return Expected({"output": want}, Tolerance(**tolerance)).mismatch({"output": got}, tf32=tf32)


def test_results_with_slots_or_of_a_subclass_are_compared():
    one = torch.ones(3)
    assert mismatch(State(one, None), State(one.clone(), None)) is None
    assert "output cache" in mismatch(State(2 * one, None), State(one, None))
    assert mismatch(np.ones(3).view(Tagged), np.ones(3)) is None and mismatch(np.zeros(3).view(Tagged), np.ones(3))


@pytest.mark.parametrize("make", [lambda v: torch.tensor(v, dtype=torch.int8), lambda v: np.int8(v), list])
def test_explicit_tolerances_hold_for_integers(make):
    want = make([-128, 100])
    assert mismatch(make([-127, 99]), want, atol=1) is None and mismatch(make([-128, 104]), want, rtol=0.05) is None
    assert mismatch(make([-126, 100]), want, atol=1) and mismatch(make([127, 100]), want, atol=1)
    assert mismatch(make([-128, 101]), want)


def test_an_rtol_for_the_values_excuses_no_wrong_index():
    values = torch.ones(2)
    assert mismatch((values, torch.tensor([0, 901])), (values, torch.tensor([0, 900])), rtol=0.01, atol=0.01)


def test_one_value_in_half_a_million_may_be_a_little_off_only_among_rounding_errors():
    want = torch.ones(1024, 512).double() + torch.rand(1024, 512, generator=torch.Generator().manual_seed(0))
    noisy = (want * (1 + 0.01 * (2 * (want > 1.5) - 1))).bfloat16()
    bound = 0.04 * want[0, 0] + 0.1 * 1.5

    def with_outliers(got, excess, count=1, bound=bound):
        got = got.clone()
        got[0, :count] = want[0, :count] + excess * bound
        return got

    assert mismatch(with_outliers(noisy, 1.1), want) is None
    assert mismatch(with_outliers(noisy, 2.5), want) and mismatch(with_outliers(noisy, 1.4, count=40), want)
    assert mismatch(with_outliers(noisy, 1.1), want, rtol=0.04, atol=0.15)
    assert mismatch(with_outliers(want.float(), 1.1, bound=5e-4 * (want[0, 0] + 1.5)), want)  # All else is exact.


def test_float32_gets_the_looser_bounds_only_where_tf32_was_used(request):
    want = torch.randn(64, 64)
    assert mismatch(want * 1.001, want, tf32=True) is None and mismatch(want * 1.001, want)

    def seen(run):
        watch = Tf32Watch()
        with watch.active():
            run()
        return watch.seen

    assert not seen(lambda: want @ want)
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    assert seen(lambda: torch.nn.functional.linear(want, want, want[0])) and not seen(
        lambda: want.double() @ want.double()
    )
