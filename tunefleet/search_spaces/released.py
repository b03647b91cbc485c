"""The digests that release 0.1.0 gave to spaces, which the signatures of its stored searches hold."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tunefleet.model import canonical, digest
from tunefleet.search_spaces.space import Grid, Joined, Space

_LARGEST_SUM = 2_000_000  # That release listed every sum, in each process. A larger one was of no practical use.
_of_sums: dict[str, str] = {}  # by today's digest


def released_digest(space: Space) -> str:
    """Of a space to which ``where`` has not been applied. For a sum of a million points it takes seconds."""
    if not isinstance(space, Joined) or space.size > _LARGEST_SUM:
        return space.digest
    if space.digest not in _of_sums:
        texts = dict.fromkeys(itertools.chain.from_iterable(map(_texts, space.parts)))
        _of_sums[space.digest] = digest(sorted(texts))
    return _of_sums[space.digest]


def _texts(space: Space) -> Iterator[str]:
    """Those of its configs. A grid's are put together from its values' texts, which is ten times as fast."""
    if not isinstance(space, Grid) or not space.size:
        return (config.text for config in space)
    items = [[f"{canonical(name)}:{text}" for text in space.axes[name]] for name in sorted(space.axes)]
    return ("{" + ",".join(point) + "}" for point in itertools.product(*items))
