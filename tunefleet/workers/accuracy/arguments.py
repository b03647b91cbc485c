"""A case's arguments, and clean copies of them with their classes, attributes, layout and aliasing kept."""

from __future__ import annotations

import copy
import sys
import types
from collections.abc import Iterable
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.workers.accuracy import memory, pytree
from tunefleet.workers.accuracy.pytree import Path

# Positional and keyword arguments. So a path into one starts with 0 or 1, and then has a position or a name.
Call = tuple[tuple[Any, ...], dict[str, Any]]
_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes)
_BUILTIN_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)


class Arguments:
    """Holds the original arguments, which nothing may change, and one working copy of their memory, which runs do."""

    def __init__(self, call: Call) -> None:
        self.original = call
        self._blocks = {where: memory.Block.guarded_copy(raw) for where, raw in memory.blocks_of(call).items()}
        self._arrays: list[tuple[Any, memory.Block]] = []
        self._not_copied: dict[int, Any] = {}  # by id
        for _, leaf in pytree.leaves(call):
            raw = memory.raw_bytes(leaf)
            if raw is not None and len(raw):
                self._arrays.append((leaf, self._blocks[memory.address(raw)]))
            elif _must_be_shared(leaf):
                self._not_copied[id(leaf)] = leaf
        nodes = pytree.nodes(call)
        for array in (node for node in nodes if pytree.is_torch(node) or pytree.is_numpy(node)):
            inside = (leaf for _, leaf in pytree.leaves(pytree.attributes(array)))
            self._not_copied.update({id(leaf): leaf for leaf in inside if _must_be_shared(leaf)})
        self._not_copied.update({id(constant): constant for constant in _named_constants(nodes)})
        # deepcopy refuses these, shares them, or drops their attributes.
        self._cloned = [node for node in nodes if _is_meta_or_sparse(node)]
        self._proxies = [node for node in nodes if isinstance(node, types.MappingProxyType)]
        self._builtin_methods = [
            node for node in nodes if isinstance(node, _BUILTIN_METHODS) and not pytree.is_code(node)
        ]
        # A change to a list, a dict or another object can't be seen cheaply, so every run is assumed to change them.
        args, kwargs = call
        self.has_objects = not all(map(_is_array_or_constant, (*args, *kwargs.values())))
        self.size_bytes = sum(len(block.clean) for block in self._blocks.values())

    def fresh(self, blocks: Iterable[memory.Block] | None = None) -> Call:
        """Restores the working memory, or only these blocks of it, and returns arguments that are views of it."""
        if blocks is None:
            blocks = self._blocks.values()
        for block in blocks:
            block.restore()
        views = {id(array): memory.view_like(array, block.clean, block.live) for array, block in self._arrays}
        try:
            return self._copy_around(views)
        except (TypeError, RuntimeError, copy.Error) as error:
            raise BadInput(f"the workload's arguments can't be copied: {error}") from None

    def _copy_around(self, views: dict[int, Any]) -> Call:
        """Copies the arguments, with these views in place of the arrays that have their ids."""
        # deepcopy takes whatever it finds in its memo, by id, to be copied already.
        memo = {**self._not_copied, **views}
        memo.update({id(tensor): memory.clone(tensor) for tensor in self._cloned})
        # The proxies are made empty and filled last, because what they hold may refer to them.
        contents: dict[int, dict[Any, Any]] = {id(proxy): {} for proxy in self._proxies}
        memo.update({key: types.MappingProxyType(items) for key, items in contents.items()})
        for method in self._builtin_methods:
            memo[id(method)] = getattr(copy.deepcopy(method.__self__, memo), method.__name__)
        for array in [*(array for array, _ in self._arrays), *self._cloned]:
            _copy_attributes(array, memo[id(array)], memo)
        for proxy in self._proxies:
            contents[id(proxy)].update(copy.deepcopy(dict(proxy), memo))
        return copy.deepcopy(self.original, memo)

    def changed_blocks(self) -> list[memory.Block]:
        return [block for block in self._blocks.values() if block.changed()]

    def changed_arrays(self) -> list[Path]:
        """The arrays whose memory has been written to since it was restored."""
        blocks = self.changed_blocks()
        changed_ids = {id(array) for array, block in self._arrays if block in blocks}
        return [path for path, leaf in pytree.leaves(self.original) if id(leaf) in changed_ids]

    def changed_paths(self, after: Call) -> list[Path]:
        """Where the arguments that ``fresh`` gave now differ from the originals, in arrays or in other values."""
        changed_arrays = self.changed_arrays()
        array_ids = {id(array) for array, _ in self._arrays}
        args, kwargs = self.original
        paths: list[Path] = []
        for argument in [*((0, index) for index in range(len(args))), *((1, name) for name in kwargs)]:
            old = dict(pytree.leaves(pytree.at(self.original, argument), argument))
            new = dict(pytree.leaves(pytree.at(after, argument), argument))
            if new.keys() != old.keys():  # It has gained or lost items, so it counts as one change.
                paths.append(argument)
                continue
            for path, leaf in old.items():
                if path in changed_arrays or (id(leaf) not in array_ids and _differs(leaf, new[path])):
                    paths.append(path)
        return paths

    @property
    def guards(self) -> list[Any]:
        return [block.guard for block in self._blocks.values()]

    def refill_guards(self) -> None:
        for guard in self.guards:
            guard[:] = memory.GUARD_FILL

    def on_device(self) -> bool:
        return memory.any_on_device(self._blocks)


def _is_array_or_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_array_or_constant, value))
    if isinstance(value, _IMMUTABLE) or "dtype" in type(value).__name__.lower():
        return True
    return pytree.is_code(value) or memory.raw_bytes(value) is not None


def _must_be_shared(leaf: Any) -> bool:
    """Code, a sentinel that is told by its identity, or a handle such as a lock or a stream, which has no copy."""
    if pytree.is_code(leaf) or type(leaf) is object:
        return True
    if pytree.is_torch(leaf) or pytree.is_numpy(leaf):
        return False
    try:
        copy.deepcopy(leaf)
    except Exception:
        return True
    return False


def _named_constants(nodes: list[Any]) -> list[Any]:
    """The objects that code may tell by identity, as in ``layout is COLUMNS``, and that hold no array.

    Such an object is a global of its class's module, or an attribute of a class there.
    """
    objects = [node for node in nodes if type(node).__module__ != "builtins"]
    classes = {base for node in objects for base in type(node).__mro__ if base.__module__ != "builtins"}
    modules = (sys.modules.get(name) for name in {each.__module__ for each in classes})
    named = [value for module in modules for value in getattr(module, "__dict__", {}).values()]
    classes.update(value for value in named if issubclass(type(value), type))
    named += [value for each in classes for value in vars(each).values()]
    named_ids = set(map(id, named))
    return [node for node in objects if id(node) in named_ids and not pytree.holds_arrays(node)]


def _is_meta_or_sparse(value: Any) -> bool:
    return pytree.is_torch(value) and (value.is_meta or bool(memory.sparse_parts(value)))


def _copy_attributes(array: Any, view: Any, memo: dict[int, Any]) -> None:
    """Libraries note a tensor's format in its attributes, and choose their code by them."""
    for name, value in pytree.attributes(array).items():
        object.__setattr__(view, name, copy.deepcopy(value, memo))
    if pytree.is_torch(array) and array.is_leaf and array.grad is not None:
        view.grad = array.grad.clone()


def _differs(before: Any, after: Any) -> bool:
    """An object with no ``==`` of its own differs from any copy of it, which says nothing."""
    if old_parts := memory.sparse_parts(before):
        new_parts = memory.sparse_parts(after)
        return len(old_parts) != len(new_parts) or not all(map(sys.modules["torch"].equal, old_parts, new_parts))
    has_equality = type(before).__eq__ is not object.__eq__
    if not has_equality or pytree.is_torch(before) or pytree.is_numpy(before):
        return False
    return before is not after and bool(before != after)
