"""Patches ``torch.compile`` so that it leaves the choice of an autotuned kernel's config to tunefleet.

Dynamo traces such a launch as usual, with a grid for each config. Inductor would then compile and benchmark them all.
Instead it writes a call of ``compiled.launch``. That is done only for the kernels that tunefleet has a use for, and
which those are is part of the key of Inductor's caches. This module imports neither torch nor Triton until it must.
"""

from __future__ import annotations

import functools
import json
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from tunefleet.backends import interception
from tunefleet.backends.attachment import attachment_of
from tunefleet.backends.import_hook import when_imported
from tunefleet.model import canonical
from tunefleet.naming.kernels import plain_name

_CODE_VERSION = 1  # of what is generated. Raising it outdates the graphs in Inductor's caches.
_TRACER = "torch._higher_order_ops.triton_kernel_wrap"
_tracing = threading.local()  # `.kernel` is the one that the user's code has launched


def _wanted_kernels(server: Any) -> frozenset[str] | None:
    """The plain names of the kernels whose launches are to be routed. None stands for all."""
    if interception.interceptor is not None or interception.observer is not None:
        return None
    return frozenset() if server is None else server.kernels_to_route()


def _routed_autotuner(kernel_index: int) -> Any:
    """The library's own autotuner for a traced launch, or None if the launch is left to Inductor."""
    from triton.runtime.autotuner import Autotuner

    from tunefleet.backends.triton import compiled

    kernel = sys.modules[_TRACER].kernel_side_table.get_kernel(kernel_index)
    own = attachment_of(kernel).traced_from or kernel
    if not isinstance(own, Autotuner) or len(own.configs) < 2:
        return None
    wanted = _wanted_kernels(interception.server)
    if wanted is not None and plain_name(compiled.name_of(own)) not in wanted:
        return None
    compiled.traced[compiled.name_of(own)] = own
    return own


def _patch_tracer() -> None:
    """To apply a pruner or heuristics, torch makes a new autotuner that has no key. Each is told whose it is."""
    tracer = sys.modules[_TRACER].TritonHOPifier
    trace = tracer.call_triton_kernel

    @functools.wraps(trace)
    def call_triton_kernel(self: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        outer = getattr(_tracing, "kernel", None)
        if outer is None:
            _tracing.kernel = variable.kernel
        elif variable.kernel is not outer:
            attachment_of(variable.kernel).traced_from = outer
        try:
            return trace(self, variable, *args, **kwargs)
        finally:
            _tracing.kernel = outer

    tracer.call_triton_kernel = call_triton_kernel


def _patch_cache_key() -> None:
    details = sys.modules["torch._inductor.codecache"].FxGraphHashDetails
    describe = details.__init__

    @functools.wraps(describe)
    def __init__(self: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        describe(self, graph, *args, **kwargs)
        wanted = _wanted_kernels(interception.server)
        if wanted is None or wanted:
            # Before an operator is traced, its kernels don't show. So the whole list counts, and not only the graph's.
            self.tunefleet = (_CODE_VERSION, wanted and sorted(wanted), _routed_names(graph))

    details.__init__ = __init__


def _routed_names(graph: Any) -> list[str]:
    """Inductor knows a kernel by its source and configs, which two may share."""
    parts = [part for part in graph.modules() if hasattr(part, "graph")] if graph is not None else []
    indices = [node.kwargs["kernel_idx"] for part in parts for node in part.graph.nodes if "kernel_idx" in node.kwargs]
    if not indices:
        return []
    from tunefleet.backends.triton import compiled

    return [compiled.name_of(own) for own in map(_routed_autotuner, indices) if own is not None]


def _patch_code_generator() -> None:
    ir = sys.modules["torch._inductor.ir"]
    generate = ir.UserDefinedTritonKernel.codegen

    @functools.wraps(generate)
    def codegen(self: Any, wrapper: Any) -> None:
        own = _routed_autotuner(self.kernel_idx)
        if own is None:
            return generate(self, wrapper)
        try:
            line = _launch_line(self, own, wrapper)
        except Exception as error:
            warnings.warn(f"tunefleet: Inductor chooses the config of {own.base_fn.__name__}: {error}", stacklevel=1)
            return generate(self, wrapper)
        wrapper.writeline("from tunefleet.backends.triton import compiled as tunefleet_compiled")
        wrapper.writeline(line)

    ir.UserDefinedTritonKernel.codegen = codegen


def _launch_line(node: Any, own: Any, wrapper: Any) -> str:
    import sympy
    from torch._inductor.virtualized import V

    from tunefleet.backends.triton import compiled

    if V.graph.cpp_wrapper or getattr(V.graph, "fx_wrapper", False):
        raise NotImplementedError("the graph is not compiled to Python")
    _, configs, *_ = node.get_kernel_and_metadata()
    tuned_names = sorted({name for config in own.configs for name in config.kwargs})
    grids = {}
    symbols: set[str] = set()
    for config, grid in zip(configs, node.grid, strict=True):
        extents = [V.graph.sizevars.simplify(sympy.sympify(extent)) for extent in grid]
        symbols.update(str(symbol) for extent in extents for symbol in extent.free_symbols)
        name = canonical({name: config.kwargs[name] for name in tuned_names if name in config.kwargs})
        grids[name] = f"({', '.join(map(wrapper.codegen_python_sizevar, extents))},)"
    mutated = {each.get_name() for each in node.mutable_args}
    site = dict(
        kernel=compiled.name_of(own),
        tuned_names=tuned_names,
        sizes=sorted(symbols),
        grids=grids,
        mutated=[name for name, value in node.kwargs.items() if _is_tensor(value) and value.get_name() in mutated],
    )
    arguments = ", ".join(f"{name!r}: {_as_code(value, wrapper)}" for name, value in node.kwargs.items())
    return f"tunefleet_compiled.launch({json.dumps(site)!r}, [{', '.join(sorted(symbols))}], {{{arguments}}})"


def _is_tensor(value: Any) -> bool:
    ir = sys.modules["torch._inductor.ir"]
    return isinstance(value, ir.IRNode) and not isinstance(value, ir.TMADescriptor)


def _as_code(value: Any, wrapper: Any) -> str:
    import sympy
    import triton

    if isinstance(value, triton.language.constexpr):
        value = value.value
    if isinstance(value, sys.modules["torch._inductor.ir"].IRNode):
        return str(value.codegen_reference())
    if isinstance(value, sympy.Basic):
        return str(wrapper.codegen_python_sizevar(value))
    if isinstance(value, triton.language.dtype):
        return f"tunefleet_compiled.dtype({value.name!r})"
    if isinstance(value, float):
        return f"float({str(value)!r})"
    if type(value) is tuple:
        return f"({''.join(f'{_as_code(item, wrapper)}, ' for item in value)})"
    if isinstance(value, bool | int | str | None):
        return repr(value)
    raise NotImplementedError(f"it is given a {type(value).__name__}")


def _warning_on_failure(patch: Callable[[], None]) -> None:
    try:
        patch()
    except AttributeError as error:
        warnings.warn(f"tunefleet: this version of torch.compile may ignore tables: {error}", stacklevel=1)


def install() -> None:
    patches = {
        _TRACER: _patch_tracer,
        "torch._inductor.codecache": _patch_cache_key,
        "torch._inductor.ir": _patch_code_generator,
    }
    for module, patch in patches.items():
        when_imported(module, functools.partial(_warning_on_failure, patch))


def on_new_server(old: Any) -> None:
    """Drops this process's compiled graphs if they would not follow the new table. They compile again when called."""
    if "torch._inductor.ir" not in sys.modules and "torch._inductor.codecache" not in sys.modules:
        return
    tracer, operators = sys.modules.get(_TRACER), sys.modules.get("torch._library.triton")
    kernels = [] if tracer is None else tracer.kernel_side_table.id_to_kernel.values()
    has_autotuners = any(hasattr(each, "configs") for each in kernels) or bool(
        getattr(operators, "triton_ops_to_kernels", ())
    )
    # A CUDA graph replays the config that it was captured with.
    may_have_cuda_graphs = "torch._inductor.cudagraph_trees" in sys.modules
    if has_autotuners and (may_have_cuda_graphs or _wanted_kernels(old) != _wanted_kernels(interception.server)):
        sys.modules["torch"].compiler.reset()
