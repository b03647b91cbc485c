"""What a tunable does under ``torch.compile``. Its config depends on the call, so it can't be part of a graph."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_being_traced() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def may_break_graph() -> bool:
    """False under ``fullgraph=True`` and the like, and inside operators such as ``torch.cond``."""
    translator = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    is_error = getattr(sys.modules["torch._dynamo.utils"], "_get_error_on_graph_break", None)
    if translator.one_graph or (is_error is not None and is_error()):
        return False
    tracer = translator.output.current_tracer
    while tracer.parent is not None:
        operator = str(tracer.source_target)
        if "checkpoint" not in operator and "autograd" not in operator:  # Only these can be run eagerly instead.
            return False
        tracer = tracer.parent
    return True


def run_once_while_tracing(function: _Function) -> _Function:
    """Dynamo keeps only the function's result. This is ``torch.compiler.assume_constant_result``, with no import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def outside_graph(function: Callable[..., Any], *args: Any) -> Any:
    return sys.modules["torch"].compiler.disable(function)(*args)
