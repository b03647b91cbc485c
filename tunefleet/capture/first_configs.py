"""Runs a call that is being recorded with the first of its kernel's configs that works. Nothing is benchmarked."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tunefleet.backends.kernel_call import KernelCall
from tunefleet.capture.tensors import unobserved
from tunefleet.model import Config, Target
from tunefleet.runtime.hardware import is_capturing_graph
from tunefleet.search_spaces.space import as_space
from tunefleet.workers.accuracy import memory

_MOST_LISTED = 1_000_000
_MOST_TRIES = 256
_ALIKE_TO_STOP = 8
_MAX_SAVED_BYTES = 1 << 30
_MAX_SAVED_BYTES_IF_LIKELY = 8 << 20


def own_configs(call: KernelCall, target: Target) -> Iterator[Config]:
    """Its default, and then its space. The space is not listed while the default will do."""
    space = None
    if call.default() is None:
        space = as_space(call.space(target))  # An override knows its default only once it has listed its space.
    default = call.default()
    if default is not None and call.allows(default, target):
        yield default
    for config in itertools.islice(as_space(call.space(target)) if space is None else space, _MOST_LISTED):
        if config != default and call.allows(config, target):
            yield config


def run_first_that_works(
    call: KernelCall, configs: Iterator[Config], run: Callable[[Config], Any], *, likely_works: bool = False
) -> Any:
    """``run`` makes the call with one config. If none works, the first one's error is raised.

    A compiler's kernel fails before it is launched. A tunable may fail half-way, so it gets another try only if its
    tensors can be put back. Large ones are not copied for that if the first config ``likely_works``.
    """
    saved: list[memory.Block] | None = []
    if not call.fails_before_running:
        saved = _saved_memory(call, _MAX_SAVED_BYTES_IF_LIKELY if likely_works else _MAX_SAVED_BYTES)
    errors: list[Exception] = []
    for config in itertools.islice(configs, 1 if saved is None else _MOST_TRIES):
        if errors:
            _restore(saved or [])
        try:
            return run(config)
        except Exception as error:
            errors.append(error)
        if not call.fails_before_running and _are_the_calls_own(errors):
            break
    if errors:
        raise errors[0]
    return call.untuned()


def _are_the_calls_own(errors: list[Exception]) -> bool:
    """A call that is wrong in itself fails alike with every config, and each try repeats its side effects."""
    return len(errors) >= _ALIKE_TO_STOP and len({(type(error), repr(error.args)) for error in errors}) == 1


def _saved_memory(call: KernelCall, max_bytes: int) -> list[memory.Block] | None:
    """None if no copy can be made, as under ``torch.vmap``."""
    with contextlib.suppress(Exception), unobserved():
        blocks = memory.blocks_of((call.args, call.kwargs)).values()
        if sum(map(len, blocks)) <= max_bytes and not is_capturing_graph():
            return [memory.Block.in_place(raw) for raw in blocks]
    return None


def _restore(saved: list[memory.Block]) -> None:
    with unobserved():
        for block in saved:
            if block.changed():
                block.restore()
