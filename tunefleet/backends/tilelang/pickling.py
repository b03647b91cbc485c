"""Repairs a TileLang function that has come from another process.

In TileLang 0.1.15, a layout is a formula in variables that are global to a process. Unpickling makes new variables
of the same names, which the compiler takes for unknowns. From 0.1.16, a layout has variables of its own.
"""

from __future__ import annotations

import functools
import json
import re
from typing import Any

from tilelang import tvm
from tilelang.layout import Layout

# The names of those global variables.
_PLACEHOLDER = re.compile(r"_[i-z]|_rep")


def restore_layouts(function: Any) -> Any | None:
    """The function with its layouts in this process's variables. None if some layout can't be brought over."""
    if not _has_foreign_variables(function):
        return function
    restored = function.with_body(
        tvm.tirx.stmt_functor.ir_transform(function.body, None, _restore_block, ["tirx.SBlock"])
    )
    return None if _has_foreign_variables(restored) else restored


def _has_foreign_variables(function: Any) -> bool:
    """Whether the function has unpickled duplicates of this process's layout variables.

    Serialising lists each variable once. So the function is serialised together with our own variables, and any more
    of those names are duplicates. A false alarm, as for a layout of over eight dimensions, only moves the compile to
    the device's process.
    """
    own = list(Layout([2] * 8, lambda *indices: list(indices)).get_forward_vars())
    nodes = json.loads(tvm.ir.save_json(tvm.runtime.convert([function, own])))["nodes"]
    names = (nodes[node["data"]["name"]].get("data") for node in nodes if node.get("type") == "tirx.Var")
    tilelang_nodes = (node["data"] for node in nodes if node.get("type", "").startswith("tl."))
    # Before TileLang 0.1.16, a layout has no `forward_vars` of its own.
    uses_globals = any("forward_index" in fields and "forward_vars" not in fields for fields in tilelang_nodes)
    return uses_globals and sum(bool(_PLACEHOLDER.fullmatch(name or "")) for name in names) > len(own)


def _restore_block(block: Any) -> Any:
    """The block with its layouts rebuilt. None, which keeps the block, if it has none or one is a Fragment."""
    layouts = block.annotations.get("layout_map")
    if not layouts or any(type(layout) is not Layout for layout in layouts.values()):
        return None
    restored = {
        buffer: Layout(layout.get_input_shape(), functools.partial(_applied, layout))
        for buffer, layout in layouts.items()
    }
    parts = (block.iter_vars, block.reads, block.writes, block.name_hint, block.body, block.init, block.alloc_buffers)
    return tvm.tirx.SBlock(*parts, block.match_buffers, {**block.annotations, "layout_map": restored})


def _applied(layout: Any, *indices: Any) -> list[Any]:
    """The layout's formulas, with ``indices`` in place of the variables of the same names."""
    by_name = {variable.name: index for variable, index in zip(layout.get_forward_vars(), indices, strict=True)}
    formulas = list(layout.index)
    used = (variable for formula in formulas for variable in tvm.tirx.analysis.undefined_vars(formula))
    replacements = {variable: by_name[variable.name] for variable in used if variable.name in by_name}
    return [tvm.tirx.stmt_functor.substitute(formula, replacements) for formula in formulas]
