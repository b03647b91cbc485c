"""Built-in kernels, written with the public API alone. Each is a workload in a module of the same name.

Their code is fingerprinted, local names included, so an edit makes their stored results stale.
Comments and docstrings are not.
"""

# What each computes, and its parameters. Those in brackets have defaults.
BUILT_INS = {
    "triton_gemm": "act(A @ B.T) in Triton: M, N, K, [dtype, activation]",
    "tilelang_gemm": "A @ B.T in TileLang, on a GPU, an Ascend 950 or a CPU: M, N, K, [dtype, relu]",
    "tilelang_gemm_ladder": "five GEMMs that each add one technique: [M, N, K, rung]",
    "triton_attention": "causal attention, forward, in Triton: S, [B, H, D, dtype]",
    "tilelang_attention": "the same in TileLang: S, [B, H, D, dtype]",
    "triton_rmsnorm": "RMSNorm in Triton: M, [N, dtype]",
    "triton_fused_moe": "a mixture-of-experts layer with vLLM's config parameters: M, [E, N, K, topk, dtype]",
    "triton_vector_add": "exp(x) + y in Triton, on a GPU or an NPU: N, [dtype]",
}
