"""Compiles several CUDA sources in one run of nvcc.

Nine tenths of nvcc's time on a TileLang kernel goes into the same headers. So the kernels of a group are renamed,
joined and taken to PTX together. Each is then cut out under its own name and assembled alone, which gives the machine
code that a compile of its own gives.
"""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from tunefleet.model import Resources

_KERNEL = re.compile(r'^extern "C" __global__ void (?:__\w+__\([^)]*\) )*(\w+)\(', re.MULTILINE)
_ENTRY = re.compile(r"^(?:\.visible )?\.entry (\w+)\(", re.MULTILINE)
_BRACE = re.compile(r"[{}]")
_SUFFIX = "_tunefleet_{}_"


def preamble(source: str) -> str | None:
    """All before the first kernel, which the members of a group must share. None if the source can't join one."""
    first = _KERNEL.search(source)
    if first is None or re.search(r"^\s*#\s*(define|undef|include)", source[first.start() :], re.MULTILINE):
        return None
    return source[: first.start()]


def compile_together(sources: Sequence[str], to_ptx: Callable[[str], str]) -> list[str]:
    """The PTX of each source. All must have one ``preamble``."""
    head = preamble(sources[0]) or ""
    parts = [head]
    for index, source in enumerate(sources):
        names = "|".join(set(_KERNEL.findall(source)))
        parts.append(re.sub(rf"\b({names})\(", rf"\1{_SUFFIX.format(index)}(", source[len(head) :]))
    ptx = to_ptx("\n".join(parts))
    return [_cut(ptx, _SUFFIX.format(index)) for index in range(len(sources))]


def _cut(ptx: str, suffix: str) -> str:
    """The module without the kernels of the group's other members."""
    kept, position = [], 0
    for entry in _ENTRY.finditer(ptx):
        if not entry[1].endswith(suffix):
            kept.append(ptx[position : entry.start()])
            depth = 0  # Skip to the brace that closes this kernel.
            for brace in _BRACE.finditer(ptx, entry.end()):
                depth += 1 if brace[0] == "{" else -1
                if depth == 0:
                    position = brace.end()
                    break
    return "".join([*kept, ptx[position:]]).replace(suffix, "")


def assemble(ptx: str, command: Sequence[str]) -> tuple[bytearray, Resources]:
    """Runs ``command``, an nvcc line without its files, on PTX. Returns the cubin and what ptxas says of it."""
    with tempfile.TemporaryDirectory(prefix="tunefleet-") as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        line = [*command, "--cubin", "--resource-usage", "-o", str(binary), str(source)]
        result = subprocess.run(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
        if result.returncode:
            raise RuntimeError(f"ptxas failed: {result.stdout.strip()}")

        def largest(pattern: str) -> int:
            return max(map(int, re.findall(pattern, result.stdout)), default=0)

        used = Resources(
            registers=largest(r"Used (\d+) registers"),
            spills=largest(r"(\d+) bytes stack frame") // 4,
            shared_bytes=largest(r"(\d+) bytes smem"),
        )
        return bytearray(binary.read_bytes()), used
