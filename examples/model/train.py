"""A few forward passes of a small model whose layers are an autotuned TileLang kernel. It knows nothing of tunefleet.

The kernel is built for the CPU, so that `make demo` needs no GPU. Run it under `tunefleet record` or `tunefleet run`:
TileLang's own tuner can time kernels only on a GPU.
"""

import time

import tilelang
import tilelang.language as T
import torch


@tilelang.autotune(configs=[dict(BM=BM, BN=BN) for BM in (1, 4) for BN in (2, 16, 64)])
@tilelang.jit(target="c", target_host="c", execution_backend="cython", compile_flags=["-O3", "-march=native"])
def linear(M, N, K, BM=1, BN=2):
    @T.prim_func
    def kernel(x: T.Tensor((M, K), "float32"), w: T.Tensor((K, N), "float32"), y: T.Tensor((M, N), "float32")):
        with T.Kernel(M // BM, N // BN) as (row, column):
            total = T.alloc_local((BM, BN), "float32")
            for i, j in T.grid(BM, BN):
                total[i, j] = 0
            for k, i, j in T.grid(K, BM, BN):
                total[i, j] += x[row * BM + i, k] * w[k, column * BN + j]
            for i, j in T.grid(BM, BN):
                y[row * BM + i, column * BN + j] = total[i, j]

    return kernel


def step(x, weights):
    for w in weights:
        y = x.new_empty(len(x), w.shape[1])
        linear(len(x), w.shape[1], w.shape[0])(x, w, y)
        x = y.tanh()
    return x.square().mean().item()


torch.manual_seed(0)
batch, layers = torch.randn(256, 256), [torch.randn(256, 1024) / 16, torch.randn(1024, 256) / 32]
for number in range(1, 4):
    started = time.perf_counter()
    loss = step(batch, layers)
    print(f"step {number}: loss {loss:.4f} in {1e3 * (time.perf_counter() - started):.1f} ms")
