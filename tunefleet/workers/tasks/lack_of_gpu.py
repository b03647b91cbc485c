"""For ``check`` on a host with no GPU: tells an error that a GPU would cure from one that it would not."""

from __future__ import annotations

import re

from tunefleet.wording import one_line

# What torch and Triton say when they find no GPU.
_NO_DEVICE = re.compile(
    r"not compiled with CUDA|not linked with support for cuda|no NVIDIA driver|No (CUDA|HIP) GPUs|active drivers"
    r"|Triton's driver has no|Cannot access accelerator|Invalid device id|from the 'CUDA' backend|libcuda\.so"
    r"|has no attribute '_cuda_|module 'torch\.cpu' has no"
)
# What host code says when it is given CPU tensors, such as "x must be a CUDA tensor" or "CUDA is not available".
_WANTS_DEVICE = re.compile(
    r"\b(must|should|expect\w*|requires?|needs?|only|not on)\b.{0,40}\b(cuda|gpus?)\b(?! (with|of|>))"
    r"|\b(cuda|gpus?)\b.{0,20}\b(required|only|not available|unavailable)\b|\bno (cuda|gpus?)\b",
    re.IGNORECASE,
)
_ASSERTS_DEVICE = re.compile(r"\s+assert .*(\.is_cuda\b|cuda\.is_available|\.type\b.*cuda)")


def _asks_for_gpu(line: str) -> bool:
    """A message quotes source lines, which are indented. Of those, only an assertion about the device counts."""
    if line[:1].isspace():
        return bool(_ASSERTS_DEVICE.match(line))
    return bool(_NO_DEVICE.search(line) or _WANTS_DEVICE.search(line))


def excuse_for(message: str) -> str:
    """Why code that raised this error can't be checked here. Empty if the error is a fault of its own."""
    if any(map(_asks_for_gpu, message.splitlines())):
        return f"its host code needs a GPU: {one_line(message)}"
    return ""
