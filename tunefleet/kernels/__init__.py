"""Built-in kernels, written with the public API alone. Each is a workload in a module of the same name."""

BUILT_INS = {
    "triton_gemm": "C = A @ B.T in Triton",
    "tilelang_gemm": "C = A @ B.T in TileLang, on a GPU, an Ascend 950 or a CPU",
    "triton_vector_add": "exp(x) + y in Triton, on a GPU or an NPU",
}
