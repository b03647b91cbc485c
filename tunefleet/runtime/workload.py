"""``@workload``: how to build a function's inputs, and how to tell whether its result is right."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.naming import qualified_name


@dataclass(frozen=True, eq=False)
class Workload:
    """A function to tune, with its input builder. Calling it builds the inputs.

    ``build`` is the decorated function. The other fields are the arguments of ``workload``, which describes them.
    """

    build: Callable[..., Any]
    function: Callable[..., Any]
    reference: Callable[..., Any] | None
    baseline: Callable[..., Any] | None
    rtol: float | None
    atol: float | None
    check: Callable[..., Any] | None
    backward: bool
    flops: Callable[..., float] | None
    bytes: Callable[..., float] | None
    grid: Mapping[str, Sequence[Any]]

    @property
    def name(self) -> str:
        return qualified_name(self.build)

    def __call__(self, *args: Any, **params: Any) -> Any:
        return self.build(*args, **params)

    def __repr__(self) -> str:
        return f"<workload {self.name}>"


def workload(
    function: Callable[..., Any],
    *,
    reference: Callable[..., Any] | None = None,
    baseline: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    check: Callable[..., Any] | None = None,
    backward: bool = False,
    flops: Callable[..., float] | None = None,
    bytes: Callable[..., float] | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
) -> Callable[[Callable[..., Any]], Workload]:
    """Decorates a function that builds ``function``'s arguments: a tuple is positional, a dict is keywords.

    Args:
        function: a tunable, or any callable that launches tunable or autotuned kernels.
        reference: computes the right result from copies of the arguments.
        baseline: is timed beside the winner, and not checked.
        rtol: with ``atol``, replaces the default comparison by ``|got - want| <= atol + rtol * |want|``.
        check: ``check(got, want)`` replaces the comparison, and raises to reject. Further parameters that are
            named like the function's get its inputs, which lets a check accept either of two tied answers.
        backward: also checks and tunes the gradients of the arguments that require them.
        flops: the work of one call, as a function of the case's parameters. ``bytes`` is its memory traffic.
        grid: values for some parameters. A case that leaves one out is tuned with each.
    """
    functions = dict(function=function, reference=reference, baseline=baseline, check=check, flops=flops, bytes=bytes)
    for name, value in functions.items():
        if value is None and name != "function":
            continue
        if not callable(value):
            raise BadInput(f"a workload's {name} must be callable, not {value!r}")
    for name, limit in dict(rtol=rtol, atol=atol).items():
        if limit is not None and not (isinstance(limit, int | float) and 0 <= limit < math.inf):
            raise BadInput(f"a workload's {name} must be a number that is 0 or more, not {limit!r}")
    axes = {} if grid is None else grid
    if not isinstance(axes, Mapping) or not all(_is_axis(values) for values in axes.values()):
        raise BadInput(f"a workload's grid must be a dict of lists, such as dict(causal=[True, False]), not {grid!r}")
    return lambda build: Workload(
        build=build,
        function=function,
        reference=reference,
        baseline=baseline,
        rtol=rtol,
        atol=atol,
        check=check,
        backward=backward,
        flops=flops,
        bytes=bytes,
        grid=axes,
    )


def _is_axis(values: Any) -> bool:
    return isinstance(values, list | tuple | range) and bool(values)
