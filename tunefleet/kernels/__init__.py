"""Built-in kernels, written with the public API alone. Each module has a workload of its own name."""

BUILT_INS = {
    "triton_gemm": "C = A @ B.T in Triton",
    "tilelang_gemm": "C = A @ B.T in TileLang, on a GPU or a CPU",
}
