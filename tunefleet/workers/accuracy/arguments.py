"""A case's arguments, and clean copies of them with their layout and aliasing kept."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.workers.accuracy import memory, pytree

Call = tuple[tuple[Any, ...], dict[str, Any]]
_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes)


class Arguments:
    def __init__(self, call: Call) -> None:
        self.original = call
        self._blocks = {where: memory.Block.beside(raw) for where, raw in memory.blocks_of(call).items()}
        self._arrays: list[tuple[Any, memory.Block]] = []
        self._shared: dict[int, Any] = {}
        for _, leaf in pytree.leaves(call):
            raw = memory.raw_bytes(leaf)
            if raw is not None and len(raw):
                self._arrays.append((leaf, self._blocks[memory.address(raw)]))
            elif callable(leaf):
                self._shared[id(leaf)] = leaf
        # Lists, dicts and other objects are not watched: a call is taken to change them.
        self.has_objects = not all(_is_watched(value) for value in (*call[0], *call[1].values()))
        self.size_bytes = sum(len(block.clean) for block in self._blocks.values())

    def fresh(self, blocks: Iterable[memory.Block] | None = None) -> Call:
        """Restores the working memory, or some of it, and returns new views of it. Earlier views see that too."""
        for block in self._blocks.values() if blocks is None else blocks:
            block.restore()
        memo = {id(array): memory.view_like(array, block.clean, block.live) for array, block in self._arrays}
        try:
            return copy.deepcopy(self.original, {**self._shared, **memo})
        except (TypeError, RuntimeError, copy.Error) as error:
            raise BadInput(f"the workload's arguments can't be copied: {error}") from None

    def changed_blocks(self) -> list[memory.Block]:
        return [block for block in self._blocks.values() if block.changed()]

    def changed_arrays(self) -> list[tuple[Any, ...]]:
        changed = self.changed_blocks()
        dirty = {id(array) for array, block in self._arrays if block in changed}
        return [path for path, leaf in pytree.leaves(self.original) if id(leaf) in dirty]

    def changed_paths(self, after: Call) -> list[tuple[Any, ...]]:
        """Where the arguments that ``fresh`` gave now differ from the originals."""
        dirty = self.changed_arrays()
        watched = {id(array) for array, _ in self._arrays}
        paths = []
        for part in (0, 1):
            for name, old in pytree.children(self.original[part]).items():  # type: ignore[union-attr]
                new = dict(pytree.leaves(after[part][name], (part, name)))
                before = dict(pytree.leaves(old, (part, name)))
                if new.keys() != before.keys():
                    paths.append((part, name))
                    continue
                for path, leaf in before.items():
                    if path in dirty or (id(leaf) not in watched and _differs(leaf, new[path])):
                        paths.append(path)
        return paths

    @property
    def guards(self) -> list[tuple[Any, int]]:
        return [guard for block in self._blocks.values() for guard in block.guards]

    def mend_guards(self) -> None:
        for block in self._blocks.values():
            block.mend_guard()

    def on_device(self) -> bool:
        return any(kind not in ("cpu", "numpy") for kind, _ in self._blocks)


def _is_watched(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_watched, value))
    plain = isinstance(value, _IMMUTABLE) or "dtype" in type(value).__name__.lower()
    return plain or memory.raw_bytes(value) is not None or (callable(value) and pytree.children(value) is None)


def _differs(before: Any, after: Any) -> bool:
    comparable = (
        type(before).__eq__ is not object.__eq__ and not pytree.is_torch(before) and not pytree.is_numpy(before)
    )
    return comparable and before is not after and bool(before != after)
