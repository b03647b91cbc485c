"""Runs a call that is being recorded with the first of its kernel's configs that works. Nothing is benchmarked."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tunefleet.backends.kernel_call import KernelCall
from tunefleet.model import Config, Target
from tunefleet.runtime.hardware import is_capturing_graph
from tunefleet.search_spaces.space import as_space
from tunefleet.workers.accuracy import memory

_MOST_LISTED = 1_000_000
_MOST_TRIES = 256
_MOST_TRIES_OF_HOST_CODE = 16  # A call that is wrong in itself fails with every config.
_MAX_SAVED_BYTES = 1 << 30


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


def run_first_that_works(call: KernelCall, configs: Iterator[Config], run: Callable[[Config], Any]) -> Any:
    """``run`` makes the call with one config. If none works, the first one's error is raised.

    A compiler's kernel fails before it is launched. A tunable may fail half-way, so its tensors are put back.
    """
    saved = [] if call.fails_before_running else _saved_memory(call)
    tries = _MOST_TRIES if call.fails_before_running else _MOST_TRIES_OF_HOST_CODE
    first_error = None
    for config in itertools.islice(configs, 1 if saved is None else tries):
        if first_error is not None:
            for block in saved or ():
                if block.changed():
                    block.restore()
        try:
            return run(config)
        except Exception as error:
            first_error = first_error or error
    if first_error is not None:
        raise first_error
    return call.untuned()


def _saved_memory(call: KernelCall) -> list[memory.Block] | None:
    """None if no copy can be made."""
    blocks = memory.blocks_of((call.args, call.kwargs)).values()
    if sum(map(len, blocks)) > _MAX_SAVED_BYTES or is_capturing_graph():
        return None
    try:
        return [memory.Block.in_place(raw) for raw in blocks]
    except (RuntimeError, MemoryError):
        return None
