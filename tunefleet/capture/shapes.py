"""Tells the shapes of a kernel's calls apart, and decides which of them get a sample."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.model import Key, digest, key_family, key_position
from tunefleet.runtime.keys import is_tensor, make_key, marks
from tunefleet.workers.accuracy import pytree

_ID_DIGITS = 12
_ALWAYS_SAMPLED = 32  # A kernel's first shapes all get one.
_MOST_FOR_COVER = 256  # Later ones get one if no sample is near, up to this many.
_MOST = 512  # The rest of the room is for shapes that turn out to be called often.
_NEAR = 0.25  # in doublings of a size
_OFTEN = 4  # times the calls of the kernel's average shape


def _coarse(value: Any) -> Any:
    """An integer that is outside the key counts by its number of bits, and by the power of two that divides it.

    A seed would otherwise make every call a new shape. Divisibility decides whether a kernel's last tile is whole.
    """
    return value.bit_length() << 10 | value & -value & 1023 if type(value) is int else value


def token_of(args: Sequence[Any], kwargs: Mapping[str, Any], *, exact: bool, launch_grid: Any = None) -> Hashable:
    """Differs wherever shapes do, and is quick to build. ``exact`` is for a key that has every integer."""
    if not exact:
        args = [_coarse(value) if type(value) is int else value for value in args]
        kwargs = {name: _coarse(value) if type(value) is int else value for name, value in kwargs.items()}
    return marks(args, kwargs, True, launch_grid)


@dataclass(frozen=True)
class ShapeName:
    """Identifies a shape in every process, and places it among the kernel's others."""

    id: str
    key: Key
    sizes: tuple[float, float]  # on a log scale: its tensors' elements, and its integer arguments
    label: str  # the sizes of its largest tensor

    @classmethod
    def of(cls, key: Key, arguments: Mapping[str, Any]) -> ShapeName:
        in_full = make_key({name: _coarse(value) for name, value in arguments.items()})
        shapes = [tuple(leaf.shape) for _, leaf in pytree.leaves(dict(arguments)) if is_tensor(leaf)]
        bits = [value.bit_length() for value in arguments.values() if type(value) is int]
        elements = math.log2(1 + sum(map(math.prod, shapes)))
        return cls(
            id=digest(key, in_full)[:_ID_DIGITS],
            key=key,
            sizes=(round(elements, 3), round(sum(bits) / max(len(bits), 1), 3)),
            label="x".join(map(str, max(shapes, key=math.prod, default=()))),
        )


class Sampling:
    """Holds which of one kernel's shapes have a sample, or have been tried for one. The recorder changes it."""

    def __init__(self) -> None:
        # By shape, the sample's inputs that held one value throughout, as in a warm-up. A later call may do better.
        self.uniform_inputs: dict[str, Sequence[int]] = {}
        self._places: dict[Hashable, list[tuple[float, ...]]] = {}  # by family
        self.calls = 0  # of all its shapes, in this process
        self.shapes = 0

    def add(self, shape: str, key: Key, sizes: Sequence[float], uniform_inputs: Sequence[int] = ()) -> None:
        self.uniform_inputs[shape] = uniform_inputs
        self._places.setdefault(key_family(key), []).append((*key_position(key), *sizes))

    def wants(self, name: ShapeName, calls: int) -> bool:
        """Whether a shape is to get its first sample. ``calls`` is how often it has been called so far."""
        taken = len(self.uniform_inputs)
        if name.id in self.uniform_inputs or taken >= _MOST:
            return False
        if taken < _ALWAYS_SAMPLED or calls * self.shapes >= _OFTEN * max(self.calls, 1):
            return True
        place = (*key_position(name.key), *name.sizes)
        others = self._places.get(key_family(name.key), ())
        return taken < _MOST_FOR_COVER and all(math.dist(place, other) > _NEAR for other in others)
