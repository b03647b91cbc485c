"""The versions of the compilers that TileLang runs, found without importing it."""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import subprocess
from collections.abc import Sequence


def _program_version(candidates: Sequence[str | None], pattern: str) -> str | None:
    """What the first candidate that exists prints for ``--version``, as far as it matches the pattern."""
    paths = (shutil.which(name) for name in candidates if name)
    path = next((path for path in paths if path), None)
    if path is None:
        return None
    try:
        printed = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(pattern, printed)
    return found[1] if found else None


def _nvcc_from_pip() -> str | None:
    try:
        files = importlib.metadata.files("nvidia-cuda-nvcc") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    return next((str(file.locate()) for file in files if file.name == "nvcc"), None)


def versions() -> dict[str, str | None]:
    cuda_home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    chosen_nvcc = f"{cuda_home}/bin/nvcc" if cuda_home else None
    nvcc_candidates = [chosen_nvcc, "nvcc", _nvcc_from_pip(), "/usr/local/cuda/bin/nvcc"]  # in TileLang's own order
    return {
        "nvcc": _program_version(nvcc_candidates, r"V(\d+\.\d+\.\d+)"),
        "c++": _program_version([os.environ.get("CXX"), "g++", "clang++", "c++"], r"(\d+\.\d+\.\d+)"),
    }
