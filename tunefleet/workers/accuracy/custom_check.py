"""Runs a workload's own ``check`` in place of the default comparison."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from tunefleet.errors import BadInput, suggest
from tunefleet.workers import blame
from tunefleet.workers.accuracy.arguments import Call


def _arguments_by_name(function: Callable[..., Any], call: Call) -> dict[str, Any]:
    args, kwargs = call
    try:
        bound = inspect.signature(function).bind_partial(*args, **kwargs)
    except (TypeError, ValueError):
        return dict(kwargs)
    bound.apply_defaults()
    return {**bound.arguments, **kwargs}


def with_arguments(check: Callable[..., Any], function: Callable[..., Any], call: Call) -> Callable[..., Any]:
    """After ``got`` and ``want``, a check may have parameters named like the function's. They get the case's inputs.

    A parameter that has a default keeps it, so that a check such as ``assert_close`` is never given its ``rtol``.
    """
    try:
        further = list(inspect.signature(check).parameters.values())[2:]
    except ValueError:  # Built-in functions such as torch.allclose have no signature.
        return check
    by_keyword = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    names = [each.name for each in further if each.default is each.empty and each.kind in by_keyword]
    arguments = _arguments_by_name(function, call) if names else {}
    for name in names:
        if name not in arguments:
            raise BadInput(
                f"check asks for {name}, which is not an argument of the function. {suggest(name, arguments)}"
            )
    return functools.partial(check, **{name: arguments[name] for name in names})


def mismatch(check: Callable[..., Any], got: dict[str, Any], want: dict[str, Any]) -> str | None:
    """Gives ``check`` the result, and then each changed argument and each gradient. Returns its first complaint."""
    for label in want or ["output"]:
        shown = "output 0" if label == "output" else label
        try:
            verdict = check(got[label], want.get(label))
        except Exception as error:
            if blame.host_could_cause(error):
                raise
            return f"{shown}: check raised {blame.message_of(error)}"
        if _holds_false(verdict):  # Checks such as torch.allclose report by returning, and not by raising.
            return f"{shown}: check returned False"
    return None


def _holds_false(verdict: Any) -> bool:
    """Whether it is False, or a boolean tensor or a sequence with a False in it."""
    if isinstance(verdict, list | tuple):
        return any(map(_holds_false, verdict))
    if isinstance(verdict, bool):
        return not verdict
    if "bool" in str(getattr(verdict, "dtype", "")):
        return not verdict.all()
    return False
