"""Applies a kernel's ``where`` to its space, and lets the cases that have the same result share it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable

from tunefleet.backends.kernel_call import KernelCall
from tunefleet.caching import make_room
from tunefleet.model import Target
from tunefleet.runtime.tunable import TunableCall
from tunefleet.search_spaces.sifting import Allowed, sift
from tunefleet.search_spaces.space import Listed, Space
from tunefleet.search_spaces.sums import LISTED_UP_TO

_MOST_KEPT = 64


class AllowedSpaces:
    """Holds the latest results. Only ``of`` changes them."""

    def __init__(self, target: Target | None, keep_alive: Callable[[], None]) -> None:
        """``keep_alive`` is called now and then while a large space is sifted."""
        self._target = target
        self._keep_alive = keep_alive
        self._whole: dict[Space, Listed] = {}  # small spaces, listed
        self._parts: dict[tuple[Space, bytes], Listed] = {}  # and what `where` has left of them, by its answers
        self._sifted: dict[Hashable, Allowed] = {}  # large spaces

    def of(self, call: KernelCall, space: Space) -> Allowed:
        """``space`` is the call's own. The result is a ``Listed`` if that is small."""
        if space.size <= LISTED_UP_TO:
            return Allowed(self._listed(call, space))
        if not isinstance(call, TunableCall):
            return sift(space, lambda config: call.allows(config, self._target), self._keep_alive)
        tunable = call.tunable
        if not tunable.has_where:
            return Allowed(space)
        identity = (tunable, tunable.fields_that_shape_space(call.key))
        if identity not in self._sifted:
            call.allows(space[0], self._target)  # A mistake in `where` should show now, and not in every trial.
            make_room(self._sifted, _MOST_KEPT)
            self._sifted[identity] = sift(space, tunable.filter_for(call.key, self._target), self._keep_alive)
        return self._sifted[identity]

    def _listed(self, call: KernelCall, space: Space) -> Listed:
        """Asking ``where`` is quick. What is slow, and so is kept, is to make the configs and their texts."""
        if space not in self._whole:
            make_room(self._whole, _MOST_KEPT)
            self._whole[space] = space if isinstance(space, Listed) else Listed(space)
        whole = self._whole[space]
        if isinstance(call, TunableCall) and not call.tunable.has_where:
            return whole
        answers = bytes(call.allows(config, self._target) for config in whole)
        if (space, answers) not in self._parts:
            make_room(self._parts, _MOST_KEPT)
            self._parts[space, answers] = Listed(itertools.compress(whole, answers))
        return self._parts[space, answers]
