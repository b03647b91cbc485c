"""Spares nvcc the parts of TileLang's headers that a kernel does not use, which are a quarter of its time.

Nothing here can change a kernel's code: if the kernel does use something that was left out, the compile fails, and is
done again with the whole headers.
"""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

# TileLang includes these in every kernel. Beside each is what a kernel that needs it is likely to say.
_SELDOM_USED = {"scan.h": r"(?i)cum[sm]|scan", "debug.h": r"debug_print|assert", "reduce.h": r"(?i)reduce"}
# These have a struct for each shape of Hopper's matrix instruction: 77,000 lines in all.
_WGMMA_HEADERS = ("cute/arch/mma_sm90_gmma.hpp", "cute/arch/mma_sm90_gmma_ext.hpp")
_WGMMA_CALL = re.compile(r"tl::wgmma_\w+<[^>]*?, (\d+), (\d+), (\d+),")
_WGMMA_STRUCT = re.compile(
    r"^(?P<start>struct MMA_(?P<shape>\d+x\d+x\d+)_\w+\n\{\n(?:  using .*\n|\n)*)"
    r"(?P<function>  CUTE_HOST_DEVICE static void\n  fma\((?:.*\n)+?  \}\n)(?=\};)",
    re.MULTILINE,
)


def _without_unused_includes(source: str) -> str:
    """Lines keep their numbers, which the binary records."""
    for header, sign_of_use in _SELDOM_USED.items():
        shorter = source.replace(f"#include <tl_templates/cuda/{header}>", "")
        if not re.search(sign_of_use, re.sub(r"(?m)^#.*", "", source)):
            source = shorter
    return source


def _with_only(shapes: set[str], header: Path) -> str:
    def slimmed(struct: re.Match[str]) -> str:
        if struct["shape"] in shapes:
            return struct[0]
        deleted = "template <class... Any> static void fma(Any&&...) = delete;"
        return struct["start"] + deleted + "\n" * struct["function"].count("\n")

    return f'#line 1 "{header}"\n{_WGMMA_STRUCT.sub(slimmed, header.read_text())}'


def to_ptx(source: str, options: Sequence[str], nvcc: Callable[[str, Sequence[str]], str]) -> str:
    """``nvcc`` compiles a source with some options, and raises ``RuntimeError`` if that fails."""
    shapes = {"x".join(sizes) for sizes in _WGMMA_CALL.findall(source)}
    folders = [Path(option.removeprefix("-I")) for option in options if option.startswith("-I")]
    with tempfile.TemporaryDirectory(prefix="tunefleet-") as shadow, contextlib.suppress(RuntimeError):
        for name in _WGMMA_HEADERS:
            if header := next((folder / name for folder in folders if (folder / name).is_file()), None):
                Path(shadow, name).parent.mkdir(parents=True, exist_ok=True)
                Path(shadow, name).write_text(_with_only(shapes, header))
        return nvcc(_without_unused_includes(source), [f"-I{shadow}", *options])
    return nvcc(source, options)
