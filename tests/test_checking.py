"""The comparison, and the clean and poisoned memory that it is made on."""

import numpy as np
import pytest
import torch

from tunefleet.workers.accuracy import memory
from tunefleet.workers.accuracy.arguments import Arguments
from tunefleet.workers.accuracy.compare import Expected
from tunefleet.workers.accuracy.poison import Poison
from tunefleet.workers.accuracy.tolerance import Tolerance


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mismatch(got, want, **tolerance):
    return Expected({"output": want}, Tolerance(**tolerance)).mismatch({"output": got})


@pytest.mark.parametrize("splits", [8, 64, 256])
def test_an_honest_float16_split_k_gemm_passes_and_one_that_skips_a_step_does_not(splits):
    a, b = torch.randn(48, 32768).half().float(), torch.randn(32768, 48).half().float()
    total = torch.zeros(48, 48).half()
    for left, right in zip(a.chunk(splits, 1), b.chunk(splits), strict=True):
        total += (left @ right).half()
    assert mismatch(total, a @ b) is None
    assert mismatch((a[:, 16:] @ b[16:]).half(), a @ b)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_rounding_passes_and_one_wrong_value_is_placed(dtype):
    want = torch.randn(200, 300, dtype=torch.float64)
    assert mismatch(want.to(dtype), want) is None and mismatch(want.to(dtype), want.to(dtype)) is None
    got = want.clone()
    got[17, 5] += 2
    assert mismatch(got.to(dtype), want).startswith("output 0: 1 of 60000 values are wrong; worst at [17, 5]: got")


@pytest.mark.parametrize(("scale", "dtype"), [(1e-6, torch.float16), (1e-30, torch.float32), (1e30, torch.bfloat16)])
def test_zeros_fail_however_small_or_large_the_true_values(scale, dtype):
    want = torch.randn(64, 64) * scale
    assert mismatch(want.to(dtype), want) is None and mismatch(torch.zeros_like(want, dtype=dtype), want)


def test_an_outlier_does_not_excuse_the_rest():
    want = torch.randn(1000)
    want[0] = 1e9
    got = want.clone()
    got[1:] = 0
    assert mismatch(got.bfloat16(), want)


def test_a_small_bias_everywhere_fails():
    want = torch.randn(64, 64)
    assert "relative RMS error" in mismatch((want * 1.01).half(), want)


def test_values_that_are_not_finite_must_match():
    want = torch.tensor([1.0, float("-inf"), float("nan"), 1e6])
    assert mismatch(want.half(), want) is None  # The last overflows, rightly.
    for position, value in ((0, float("nan")), (1, float("inf")), (2, 0.0), (3, float("-inf"))):
        got = want.half()
        got[position] = value
        assert f"at [{position}]" in mismatch(got, want)


@pytest.mark.parametrize("make", [torch.tensor, np.array, list])
def test_integers_compare_exactly(make):
    assert mismatch(make([2**60, 1]), make([2**60, 1])) is None
    assert "at [0]" in mismatch(make([2**60 + 1, 1]), make([2**60, 1]), rtol=0.1)


def test_nested_results_shapes_and_plain_values():
    one = torch.ones(3)
    assert mismatch((one, {"state": [one, 5]}, one), [one, {"state": [one, 5]}, None]) is None
    assert mismatch((one, {"state": 2 * one}), (one, {"state": one})).startswith("output 1['state']: 3 of 3")
    assert "shape (1, 3), want (3,)" in mismatch(one[None], one)
    assert mismatch(None, one) and mismatch((one,), (one, one)) and mismatch("a", "b") and mismatch(1.001, 1.0)
    assert (
        mismatch(0.1 + 0.2, 0.3) is None and mismatch(one.numpy(), one) is None and mismatch(one[:0], one[:0]) is None
    )
    assert mismatch(one * 1j, one * 1j) is None and mismatch(one * 1j, one + 0j)


def test_rtol_and_atol_replace_the_default():
    want = torch.randn(100)
    assert mismatch(want + 0.05, want, atol=0.1) is None and mismatch(want * 1.05, want, rtol=0.1) is None
    assert mismatch(want + 1e-6, want, rtol=0, atol=0)


@pytest.mark.parametrize("base", [torch.arange(24.0).reshape(4, 6), np.arange(24.0).reshape(4, 6)])
def test_copies_keep_layout_and_aliasing_and_are_restored(base):
    arguments = Arguments(((base.T, {"rest": base[1:, ::2]}, [3, 1]), {}))
    call = (transposed, nested, numbers), _ = arguments.fresh()
    strides = (lambda x: x.stride()) if torch.is_tensor(base) else (lambda x: x.strides)
    assert strides(transposed) == strides(base.T) and strides(nested["rest"]) == strides(base[1:, ::2])
    assert arguments.changed_paths(call) == []
    nested["rest"][0, 0] = -1
    numbers.sort()
    assert transposed[0, 1] == -1 and base[1, 0] == 6
    assert arguments.changed_paths(call) == [(0, 0), (0, 1, "rest"), (0, 2)]
    (transposed, _, numbers), _ = arguments.fresh()
    assert transposed[0, 1] == 6 and numbers == [3, 1]


def test_fresh_allocations_are_poisoned_and_guarded():
    like = torch.ones(4, 6).T
    with Poison().active() as poison:
        fresh = [torch.empty(5), torch.empty_like(like), like.new_empty(3, dtype=torch.bfloat16)]
        array, zeros, integers = np.empty(4), torch.zeros(8), torch.empty(2, dtype=torch.int32)
    assert (
        all(tensor.isnan().all() for tensor in fresh) and np.isnan(array).all() and fresh[1].stride() == like.stride()
    )
    assert not zeros.any() and integers.abs().min() > 1e9 and not memory.breached(poison.guards)
    zeros.as_strided((9,), (1,))[8] = float("nan")
    assert memory.breached(poison.guards)
