"""Runs a function forward and backward, with the same upstream gradients for a candidate and for the reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tunefleet.errors import BadInput
from tunefleet.workers.accuracy import pytree
from tunefleet.workers.accuracy.arguments import Call


def require_gradients(call: Call) -> None:
    """If the builder asked for no gradients, every floating-point argument gets one."""
    floats = [leaf for _, leaf in pytree.leaves(call) if pytree.is_torch(leaf) and leaf.is_floating_point()]
    if not floats:
        raise BadInput("backward=True needs a floating-point tensor among the arguments")
    if not any(leaf.requires_grad for leaf in floats):
        for leaf in floats:
            leaf.requires_grad_()


class Backward:
    """Holds a random upstream gradient for each output of one case, made when that output is first seen."""

    def __init__(self) -> None:
        self._upstream: dict[tuple[Any, ...], Any] = {}

    def _upstream_for(self, index: int, output: Any) -> Any:
        which = (index, output.shape, output.dtype, output.device)
        if which not in self._upstream:
            generator = torch.Generator(output.device).manual_seed(index)
            values = torch.randn(output.shape, generator=generator, device=output.device)
            # Rounded, so that a half-precision output and a float32 reference get equal values.
            self._upstream[which] = values.bfloat16().to(output.dtype)
        return self._upstream[which].clone()  # A backward pass may overwrite it.

    def __call__(self, function: Callable[..., Any], call: Call) -> tuple[Any, dict[tuple[Any, ...], Any]]:
        """The function's result, and the gradient of each argument by its path."""
        inputs = {path: leaf for path, leaf in pytree.leaves(call) if pytree.is_torch(leaf) and leaf.requires_grad}
        args, kwargs = call
        result = function(*args, **kwargs)
        tensors = [leaf for _, leaf in pytree.leaves(result) if pytree.is_torch(leaf)]
        outputs = [(index, output) for index, output in enumerate(tensors) if output.requires_grad]
        if not outputs:
            raise RuntimeError("backward=True, but no output of the function requires a gradient")
        # The backward pass is kept on this thread. What the forward pass set up may be local to it, as the allocator
        # given to `triton.set_allocator` is.
        with torch.autograd.set_multithreading_enabled(False):
            gradients = torch.autograd.grad(
                [output for _, output in outputs],
                list(inputs.values()),
                [self._upstream_for(index, output) for index, output in outputs],
                allow_unused=True,
            )
        return result, dict(zip(inputs, gradients, strict=True))
