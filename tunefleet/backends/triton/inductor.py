"""Patches ``torch.compile`` so that it leaves the choice of an autotuned kernel's config to tunefleet.

Dynamo traces such a launch as usual, with a grid for each config. Inductor would then compile and benchmark them all.
Instead it writes a call of ``compiled.launch``. That is done only for the kernels that tunefleet has a use for, so
which those are is part of the key of Inductor's caches. This module imports neither torch nor Triton until it must.
"""

from __future__ import annotations

import functools
import itertools
import json
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from tunefleet.backends import interception
from tunefleet.backends.attachment import attachment_of
from tunefleet.backends.import_hook import when_imported
from tunefleet.naming import qualified_name
from tunefleet.naming.summaries import layers

_CODE_VERSION = 2  # of what is generated. Raising it outdates the graphs in Inductor's caches.
_TRACER = "torch._higher_order_ops.triton_kernel_wrap"
_tracing = threading.local()  # `.kernel` is the one that the user's code has launched


def _wanted_kernels(server: Any) -> frozenset[str] | None:
    """The plain names of the kernels whose launches are to be routed. None stands for all."""
    if interception.interceptor is not None or interception.observer is not None:
        return None
    return frozenset() if server is None else server.kernels_to_route()


def _wanted_kernel(kernel_index: int) -> Any:
    """The library's own kernel for a traced launch, or None if tunefleet has no use for it."""
    kernel = sys.modules[_TRACER].kernel_side_table.get_kernel(kernel_index)
    own = attachment_of(kernel).traced_from or kernel
    if len(getattr(own, "configs", ())) < 2 and attachment_of(own).override is None:
        return None
    wanted = _wanted_kernels(interception.server)
    *_, function = layers(own)
    return own if wanted is None or qualified_name(function) in wanted else None


def _patch_tracer() -> None:
    """To apply a pruner or heuristics, torch makes a new autotuner that has no key. Each is told whose it is."""
    tracer = sys.modules[_TRACER].TritonHOPifier
    trace = tracer.call_triton_kernel

    @functools.wraps(trace)
    def call_triton_kernel(self: Any, variable: Any, args: Any, *more: Any, **options: Any) -> Any:
        outer = getattr(_tracing, "kernel", None)
        attachment = attachment_of(variable.kernel)
        if outer is None:
            _tracing.kernel = variable.kernel
            attachment.traced_positional = len(args)
            attachment.has_traced_grid_function |= variable.grid is not None and self.is_callable(variable.grid)
        elif variable.kernel is not outer:
            attachment.traced_from = outer
            attachment.is_copy = True  # Backends other than Inductor launch it, and no table has its fingerprint.
        try:
            return trace(self, variable, args, *more, **options)
        finally:
            _tracing.kernel = outer

    tracer.call_triton_kernel = call_triton_kernel


def _patch_cache_key() -> None:
    """Two caches share this key: AOTAutograd's, which is asked before operators are traced, and Inductor's."""
    caches = sys.modules["torch._inductor.codecache"]
    describe = caches.FxGraphHashDetails.__init__

    @functools.wraps(describe)
    def __init__(self: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        describe(self, graph, *args, **kwargs)
        wanted = _wanted_kernels(interception.server)
        if wanted is not None and not wanted:
            return
        parts = [] if graph is None else [part for part in graph.modules() if hasattr(part, "graph")]
        nodes = [node for part in parts for node in part.graph.nodes]
        if hasattr(self, "aot_config") and _has_triton_operators() and any(map(_calls_custom_operator, nodes)):
            # A hit would bring back grids for the configs that its kernels had then. Inductor's own cache still works.
            raise caches.BypassFxGraphCache("tunefleet needs the operators' kernels traced")
        kernels = (_wanted_kernel(node.kwargs["kernel_idx"]) for node in nodes if "kernel_idx" in node.kwargs)
        launched = [None if kernel is None else _what_is_generated_for(kernel) for kernel in kernels]
        if any(each is not None for each in launched):
            self.tunefleet = (_CODE_VERSION, launched)

    caches.FxGraphHashDetails.__init__ = __init__


def _has_triton_operators() -> bool:
    return bool(getattr(sys.modules.get("torch._library.triton"), "triton_ops_to_kernels", ()))


def _calls_custom_operator(node: Any) -> bool:
    """Any may call a ``triton_op``, if only in its backward pass."""
    operators = sys.modules["torch._ops"]
    is_operator = isinstance(node.target, operators.OpOverload | operators.OpOverloadPacket)
    return is_operator and not str(node.target).startswith(("aten.", "prims."))


def _what_is_generated_for(kernel: Any) -> tuple[Any, ...]:
    """All that goes into a launch's line beside what Inductor's own key covers."""
    from tunefleet.backends.triton import compiled

    if not hasattr(kernel, "configs"):
        return ()
    identity, attachment = compiled.identity_of(kernel), attachment_of(kernel)
    compiled.traced[identity] = kernel  # On a hit, no line is generated.
    return identity, attachment.traced_positional, attachment.has_traced_grid_function


def _patch_code_generator() -> None:
    kind = sys.modules["torch._inductor.ir"].UserDefinedTritonKernel
    generate, can_fuse = kind.codegen, getattr(kind, "can_fuse_epilogue", None)

    @functools.wraps(generate)
    def codegen(self: Any, wrapper: Any) -> None:
        own = _wanted_kernel(self.kernel_idx)
        if own is None:
            return generate(self, wrapper)
        try:
            line = _launch_line(self, own, wrapper)
        except Exception as error:
            *_, function = layers(own)
            interception.cannot_serve(f"torch.compile chooses the config of {qualified_name(function)}: {error}")
            return generate(self, wrapper)
        wrapper.writeline("from tunefleet.backends.triton import compiled as tunefleet_compiled")
        wrapper.writeline(line)

    kind.codegen = codegen
    if can_fuse is not None:  # A fused kernel is a new one, which no table has.
        kind.can_fuse_epilogue = lambda self: _wanted_kernel(self.kernel_idx) is None and can_fuse(self)


def _launch_line(node: Any, own: Any, wrapper: Any) -> str:
    import sympy
    from torch._inductor.virtualized import V
    from triton.runtime.autotuner import Heuristics

    from tunefleet.backends.triton import compiled

    if V.graph.cpp_wrapper or getattr(V.graph, "fx_wrapper", False):
        raise NotImplementedError("the graph is not compiled to Python")
    if not hasattr(own, "configs"):
        raise NotImplementedError("it has no autotuner")
    identity, attachment = compiled.identity_of(own), attachment_of(own)
    compiled.traced[identity] = own
    _, configs, *_ = node.get_kernel_and_metadata()
    # Torch adds the heuristics' values to its configs. They follow from the others.
    derived = {name for layer in layers(own) if isinstance(layer, Heuristics) for name in layer.values}
    parameters = {name for config in configs for name in config.kwargs} - derived
    grid_depends_on = sorted(parameters) if attachment.has_traced_grid_function else []
    grids = {}
    symbols: set[str] = set()
    for config, grid in zip(configs, node.grid, strict=True):
        extents = [V.graph.sizevars.simplify(sympy.sympify(extent)) for extent in grid]
        symbols.update(str(symbol) for extent in extents for symbol in extent.free_symbols)
        name = compiled.name_of_grid(config.kwargs, grid_depends_on)
        grids[name] = f"({', '.join(map(wrapper.codegen_python_sizevar, extents))},)"
    mutated = {each.get_name() for each in node.mutable_args}
    *_, jitted, _ = layers(own)
    constants = [each.name for each in jitted.params if each.is_constexpr and each.name in node.kwargs]
    site = dict(
        kernel=identity,
        positional=list(itertools.takewhile(node.kwargs.__contains__, own.arg_names[: attachment.traced_positional])),
        # Launches with other constants are other binaries, and must not share a fallback.
        constants=[_as_code(node.kwargs[name], wrapper) for name in constants],
        grid_depends_on=grid_depends_on,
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
    tracer = sys.modules.get(_TRACER)
    kernels = [] if tracer is None else tracer.kernel_side_table.id_to_kernel.values()
    has_autotuners = any(hasattr(each, "configs") for each in kernels) or _has_triton_operators()
    # A CUDA graph replays the config that it was captured with.
    may_have_cuda_graphs = "torch._inductor.cudagraph_trees" in sys.modules
    if has_autotuners and (may_have_cuda_graphs or _wanted_kernels(old) != _wanted_kernels(interception.server)):
        sys.modules["torch"].compiler.reset()
