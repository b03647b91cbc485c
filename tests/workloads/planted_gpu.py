"""Real Triton and TileLang kernels with planted faults. Every faulty config does less work than the honest ones."""

import time

import tilelang
import tilelang.language as T
import torch
import triton
import triton.language as tl

import tunefleet


@triton.jit
def _row_sums(x, out, flag, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, MODE: tl.constexpr):
    """Adds each row of x to out, and doubles x in place."""
    row = tl.program_id(0)
    part = tl.program_id(1)
    at = x + row * COLUMNS + part * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(at)
    if MODE != "half" or part % 2 == 0:
        tl.store(at, values * 2)
    if MODE == "race":
        tl.store(out + row, tl.load(out + row) + tl.sum(values))
    else:
        tl.atomic_add(out + row, tl.sum(values))
    if MODE == "just_past":
        tl.store(out + tl.num_programs(0), 1.0)
    if MODE == "far_past":
        tl.store(out + (1 << 40), 1.0)
    if MODE == "spin":
        while tl.atomic_cas(flag, 1, 1) != 1:
            pass
    if MODE == "static":
        tl.static_assert(BLOCK < 0, "planted")


@triton.jit
def _greedy(x, out):
    span, depth = tl.arange(0, 128), tl.arange(0, 256)
    total = tl.zeros((128, 128), tl.float32)
    for step in range(16):
        a = tl.load(x + span[:, None] * 4096 + step * 256 + depth[None, :])
        b = tl.load(x + span[None, :] * 4096 + step * 256 + depth[:, None])
        total = tl.dot(a, b, total)
    tl.store(out + span, tl.sum(total, 1))


TRITON_MODES = ["far_past", "half", "race", "just_past", "spin", "static", "greedy"]


@tunefleet.tunable(
    space=[dict(MODE="honest", BLOCK=64)]
    + tunefleet.grid(MODE=TRITON_MODES, BLOCK=[1024])
    + [dict(MODE="honest", BLOCK=256)]
)
def row_sums(x, out, flag, *, config):
    if config["MODE"] == "greedy":
        _greedy[(1,)](x, out, num_stages=4, num_warps=8)
        return
    _row_sums[(x.shape[0], x.shape[1] // config["BLOCK"])](x, out, flag, x.shape[1], **config)


def _row_sums_reference(x, out, flag):
    out += x.sum(1)
    x *= 2


@tunefleet.workload(row_sums, reference=_row_sums_reference)
def triton_faults():
    return torch.randn(512, 8192), torch.ones(512), torch.zeros(1, dtype=torch.int32)


@tilelang.jit(pass_configs={"tl.disable_safe_memory_legalize": True})
def _tilelang_sums(rows, columns, block, mode):
    shared = 100_000 if mode == "greedy" else block

    @T.prim_func
    def sums(x: T.Tensor((rows, columns), "float32"), out: T.Tensor((rows,), "float32"), flag: T.Tensor((2,), "int32")):
        with T.Kernel(rows, columns // block, threads=32) as (row, part):
            staged = T.alloc_shared((shared,), "float32")
            values = T.alloc_fragment((block,), "float32")
            total = T.alloc_fragment((1,), "float32")
            T.fill(staged, 0)
            T.copy(x[row, part * block : (part + 1) * block], staged[:block])
            T.copy(staged[:block], values)
            T.reduce_sum(values, total, dim=0)
            for i in T.Parallel(block):
                x[row, part * block + i] = values[i] * (2 if mode != "half" else 2 - part % 2)
            if T.get_thread_binding() == 0:
                if mode == "race":
                    out[row] += total[0]
                else:
                    T.atomic_add(out[row], total[0])
                if mode == "far_past":
                    out[T.cast(flag[1], "int64") * 1_000_000] = 1
                if mode == "spin":
                    while T.atomic_add(flag[0], 0, return_prev=True) == 0:
                        T.atomic_add(flag[0], 0)

    return sums


TILELANG_MODES = ["far_past", "half", "race", "spin", "greedy"]


@tunefleet.tunable(
    space=[dict(mode="honest", block=32)]
    + tunefleet.grid(mode=TILELANG_MODES, block=[1024])
    + [dict(mode="honest", block=128)]
)
def tilelang_sums(x, out, flag, *, config):
    _tilelang_sums(*x.shape, **config)(x, out, flag)


@tunefleet.workload(tilelang_sums, reference=_row_sums_reference)
def tilelang_faults():
    return torch.randn(512, 8192), torch.ones(512), torch.tensor([0, 1_000_000], dtype=torch.int32)


@tunefleet.tunable(space=[dict(unused=0)], key=lambda a, b, habit: {})
def small_gemm(a, b, habit, *, config):
    if habit == "sleeps":
        time.sleep(300e-6)
    c = a @ b
    if habit == "waits":
        c[0, 0].item()
    return c


@tunefleet.workload(small_gemm, reference=lambda a, b, habit: a.float() @ b.float())
def habits(habit):
    return torch.randn(16, 1024, dtype=torch.float16), torch.randn(1024, 1024, dtype=torch.float16), habit
