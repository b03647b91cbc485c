"""Carries a call's interceptor over to its backward pass, which torch runs after the call has returned."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tunefleet.backends import interception
from tunefleet.workers.accuracy import pytree

_ENTRY_POINTS = ("apply", "apply_boxed")  # the methods of a Python autograd node that torch's engine may call


def call_and_intercept_backward(
    handler: interception.Interceptor, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls the function. The autograd nodes that it adds will give their kernel calls to ``handler``; no others do."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return function(*args, **kwargs)
    first = torch.autograd._get_sequence_nr()  # torch numbers the nodes that each thread makes.
    result = function(*args, **kwargs)
    added = range(first, torch.autograd._get_sequence_nr())
    if added:
        leaves = pytree.leaves((result, args, kwargs))  # An argument that was changed in place has a new node too.
        for node in _nodes([leaf.grad_fn for _, leaf in leaves if isinstance(leaf, torch.Tensor)], added):
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                _intercept(node, handler)
    return result


def _nodes(roots: list[Any], numbers: range) -> Iterator[Any]:
    """The nodes with these sequence numbers that the roots lead to."""
    seen = set()
    while roots:
        node = roots.pop()
        if node is not None and node not in seen and node._sequence_nr() in numbers:
            seen.add(node)
            yield node
            roots += [following for following, _ in node.next_functions]


def _intercept(node: Any, handler: interception.Interceptor) -> None:
    reference = weakref.ref(node)  # A cycle would keep the graph's saved tensors until the next garbage collection.

    def intercepted(method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*gradients: Any) -> Any:
            with interception.intercepting(handler):
                # With `create_graph`, the backward pass adds nodes of its own.
                return call_and_intercept_backward(handler, method, reference(), *gradients)

        return run

    for name in _ENTRY_POINTS:
        if hasattr(type(node), name):
            vars(node).setdefault(name, intercepted(getattr(type(node), name)))  # An inner pinned call's pins stay.
