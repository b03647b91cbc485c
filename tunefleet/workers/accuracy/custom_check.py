"""Runs a workload's own ``check`` in place of the default comparison."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tunefleet.workers import blame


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
