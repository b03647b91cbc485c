"""A script written for TileLang's AutoTuner, ported. The kernel factory is as it was. It used to end with:

result = AutoTuner.from_kernel(factory, CONFIGS).set_compile_args(**OPTIONS).set_profile_args(ref_prog=ref).run()
print(result.config, result.latency, result.ref_latency, result.kernel)
"""

import tilelang
import tilelang.language as T
import torch

import tunefleet

N = 512
CONFIGS = [dict(block=block) for block in (8, 32, 128)]
ON_CPU = dict(target="c", target_host="c", execution_backend="cython", compile_flags=["-O3"])
OPTIONS = dict(out_idx=[-1], **({} if torch.cuda.is_available() else ON_CPU))


def factory(block=None):
    @T.prim_func
    def transpose(A: T.Tensor((N, N), "float32"), B: T.Tensor((N, N), "float32")):
        with T.Kernel(N // block, N // block) as (row, column):
            for i, j in T.Parallel(block, block):
                B[column * block + j, row * block + i] = A[row * block + i, column * block + j]

    return transpose


def ref(a):
    return a.T.contiguous()


compiled = tilelang.jit(**OPTIONS)(factory)


@tunefleet.tunable(space=CONFIGS)
def run(a, *, config):
    return compiled(**config)(a)


@tunefleet.workload(run, reference=ref, baseline=ref)
def inputs():
    return (torch.randn(N, N),)


if __name__ == "__main__":
    (result,) = tunefleet.tune(inputs).cases
    kernel = compiled(**result.config)
    print(result.config, f"{result.time_us:.1f} µs, reference {result.baseline_us:.1f} µs,", type(kernel).__name__)
