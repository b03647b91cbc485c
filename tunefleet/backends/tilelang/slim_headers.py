"""Spares nvcc the parts of TileLang's headers that a kernel does not use, which are up to two fifths of its time.

Nothing here can change a kernel's code: if the kernel does use something that was left out, the compile fails, and is
done again with the whole headers.
"""

from __future__ import annotations

import contextlib
import functools
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

# TileLang includes these in every kernel. Beside each is what a kernel that needs it is likely to say.
_SELDOM_USED = {"scan.h": r"(?i)cum[sm]|scan", "debug.h": r"debug_print|assert", "reduce.h": r"(?i)reduce"}
# These have a struct for each shape of Hopper's matrix instruction: 77,000 lines in all.
_WGMMA_HEADERS = ("cute/arch/mma_sm90_gmma.hpp", "cute/arch/mma_sm90_gmma_ext.hpp")
# These wrap each of those structs, in macros that list every width of the instruction.
_WGMMA_WRAPPERS = ("tl_templates/cuda/instruction/wgmma.h", "tl_templates/cuda/instruction/wgmma_sp.h")
# These include large parts of the C++ library for the sake of host code.
_WITH_HOST_INCLUDES = ("cute/config.hpp", "cutlass/platform/platform.h", "cutlass/arch/synclog.hpp")

_HOST_INCLUDE = re.compile(r"^#\s*include <(algorithm|functional|iomanip|iostream|mutex)>", re.MULTILINE)
_LISTED_WIDTH = re.compile(r"\bOP\((\d+)\)")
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


def _with_only_structs(shapes: set[str], header: str) -> str:
    def slimmed(struct: re.Match[str]) -> str:
        if struct["shape"] in shapes:
            return struct[0]
        deleted = "template <class... Any> static void fma(Any&&...) = delete;"
        return struct["start"] + deleted + "\n" * struct["function"].count("\n")

    return _WGMMA_STRUCT.sub(slimmed, header)


def _with_only_widths(widths: set[str], header: str) -> str:
    return _LISTED_WIDTH.sub(lambda listed: listed[0] if listed[1] in widths else "", header)


def _without_host_includes(header: str) -> str:
    """``iosfwd`` is small, and declares the streams that the headers' printing functions take."""
    return _HOST_INCLUDE.sub("#include <iosfwd>", header)


def _edits_for(source: str) -> dict[str, Callable[[str], str]]:
    """For each header, by its name in an ``#include``, the function that slims its text."""
    calls = _WGMMA_CALL.findall(source)
    shapes = {"x".join(sizes) for sizes in calls}
    widths = {width for _, width, _ in calls}
    return {
        **dict.fromkeys(_WGMMA_HEADERS, functools.partial(_with_only_structs, shapes)),
        **dict.fromkeys(_WGMMA_WRAPPERS, functools.partial(_with_only_widths, widths)),
        **dict.fromkeys(_WITH_HOST_INCLUDES, _without_host_includes),
    }


def _write_in_place_of(original: Path, copy: Path, text: str) -> None:
    """The copy finds the original's neighbours, and the binary records the original's path."""
    text = text.replace('#include "../', f'#include "{original.parent}/../')
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_text(f'#line 1 "{original}"\n{text}')


def to_ptx(source: str, options: Sequence[str], nvcc: Callable[[str, Sequence[str]], str]) -> str:
    """``nvcc`` compiles a source with some options, and raises ``RuntimeError`` if that fails."""
    folders = [Path(option.removeprefix("-I")) for option in options if option.startswith("-I")]
    with tempfile.TemporaryDirectory(prefix="tunefleet-") as shadow, contextlib.suppress(RuntimeError):
        for name, edit in _edits_for(source).items():
            if header := next((folder / name for folder in folders if (folder / name).is_file()), None):
                _write_in_place_of(header, Path(shadow, name), edit(header.read_text()))
        return nvcc(_without_unused_includes(source), [f"-I{shadow}", *options])
    return nvcc(source, options)
