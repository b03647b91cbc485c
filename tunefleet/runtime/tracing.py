"""What a tunable does under ``torch.compile``. Its config depends on the call, so it can't be part of a graph."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any


def is_being_traced() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def may_break_graph(name: str) -> bool:
    """False under ``fullgraph=True``, with a warning. Dynamo runs this as it traces, and keeps only the result."""
    tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    if tracer.one_graph:
        advice = "To tune, record or serve it there, wrap it in torch.library.custom_op."
        warnings.warn(f"tunefleet: {name} runs its default under fullgraph=True. {advice}", stacklevel=1)
    return not tracer.one_graph


# This is all that `torch.compiler.assume_constant_result` does, and it needs no import of torch.
may_break_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def outside_graph(function: Callable[..., Any], *args: Any) -> Any:
    return sys.modules["torch"].compiler.disable(function)(*args)
