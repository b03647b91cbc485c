"""``override``: a space for someone else's kernel, with no change to its code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tunefleet.backends import registry
from tunefleet.backends.kernel_call import KernelCall, OwnReference
from tunefleet.caching import cached_property
from tunefleet.errors import BadInput, suggest
from tunefleet.model import Config, Key, Target
from tunefleet.runtime.keys import make_key
from tunefleet.runtime.tunable import KeyFunction
from tunefleet.search_spaces.space import as_space


class _Override:
    """Holds what was given to ``override``, for all calls of that kernel."""

    def __init__(
        self, space: Any, key: Callable[..., Any] | Sequence[str] | None, where: Callable[..., bool] | None
    ) -> None:
        if isinstance(key, str) or not (key is None or callable(key) or isinstance(key, Sequence)):
            raise BadInput(f"key must be a list of the kernel's argument names, or a function of them, not {key!r}")
        self.space = KeyFunction("space", space) if callable(space) else as_space(space)
        self.key = key
        self.given = dict(space=space if callable(space) else self.space, key=key, where=where)
        self.key_function = KeyFunction("key", key, among="an argument of the kernel") if callable(key) else None
        self.where = None if where is None else KeyFunction("where", where, positional=1)
        # The parameters that the space sets. A space may depend on the key, so each call that lists one adds to these.
        self.names: set[str] = set()


class _OverriddenCall(KernelCall):
    """Holds a library's call, and answers for it with the override's space, key and ``where``."""

    def __init__(self, override: _Override, inner: KernelCall) -> None:
        self._override = override
        self._inner = inner
        self.owner = inner.owner
        self.args = inner.args
        self.kwargs = inner.kwargs
        has_autotuner = inner.own_choice(()) is None  # Only a plain launch has values that the library chose for it.
        # A library may derive a launch argument from the shape, such as a BLOCK_SIZE that must cover a whole row.
        # Another shape's value could then give a wrong result, so it is served only if `where` can rule that out.
        self.serves_nearest = has_autotuner or override.where is not None

    @property
    def function(self) -> Any:
        return self._inner.function

    @property
    def launch_grid(self) -> Any:
        return self._inner.launch_grid

    @property
    def code(self) -> tuple[Any, ...]:
        return (*self._inner.code, self._override.key)

    def key_parts(self) -> tuple[Mapping[str, Any], Mapping[str, Any] | None]:
        override = self._override
        arguments, fields = self._inner.key_parts()
        if override.key_function is not None:
            fields = override.key_function.bind(arguments, None)()
        elif isinstance(override.key, Sequence):
            for name in override.key:
                if name not in arguments:
                    raise BadInput(f"{self.kernel} was not given an argument {name}. {suggest(name, arguments)}")
            fields = {name: arguments[name] for name in override.key}
        return arguments, fields

    @cached_property
    def _key(self) -> Key:
        return make_key(*self.key_parts())

    def _added(self, target: Target | None) -> list[Config]:
        space = self._override.space
        added = list(as_space(space.bind(self._key, target)()) if isinstance(space, KeyFunction) else space)
        self._override.names.update(name for config in added for name in config)
        return added

    def space(self, target: Target | None, more: Iterable[Config] = ()) -> list[Config]:
        added = [*self._added(target), *more]
        default = self.default()  # the library's own values for the parameters that `_added` has just noted
        return list(self._inner.space(target, added if default is None else [default, *added]))

    def allows(self, config: Config, target: Target | None) -> bool:
        where = self._override.where
        return where is None or config == self.default() or bool(where.bind(self._key, target)(config))

    def survives_pruning(self, config: Config) -> bool:
        return self._inner.survives_pruning(config)

    def default(self) -> Config | None:
        return self._inner.own_choice(sorted(self._override.names)) or None

    def run(self, config: Config) -> Any:
        return self._inner.run(config)

    def untuned(self) -> Any:
        return self._inner.untuned()

    def affects_other_code(self) -> bool:
        return self._inner.affects_other_code()

    def reference(self) -> OwnReference | None:
        return self._inner.reference()

    @property
    def entry(self) -> str:
        return self._inner.entry

    def can_stop_at_launch(self, config: Config) -> bool:
        return self._inner.can_stop_at_launch(config)

    @property
    def returns_kernel(self) -> bool:
        return self._inner.returns_kernel

    def watching_launches(self, kernel: Any, launch: Callable[..., Any]) -> Any:
        return self._inner.watching_launches(kernel, launch)

    def without_override(self) -> KernelCall:
        return self._inner

    def override_arguments(self) -> dict[str, Any]:
        return self._override.given


def override(
    kernel: Any,
    space: Any,
    *,
    key: Callable[..., Mapping[str, Any]] | Sequence[str] | None = None,
    where: Callable[..., bool] | None = None,
) -> None:
    """Adds configs to an autotuned kernel, or tunes launch arguments of a Triton kernel that has no autotuner.

    Call it where the workload is defined, and again wherever the results are served.

    Args:
        kernel: ``"module:name"``, or the kernel itself.
        space: as for ``tunable``. The library's own configs stay, and its pruning applies to all.
        key: names of the kernel's arguments, or a function of some of them that returns the key's fields.
        where: as for ``tunable``. Without it, launch arguments are served only for the very keys that were tuned.
    """
    found = kernel
    if isinstance(kernel, str):
        import pkgutil

        try:
            found = pkgutil.resolve_name(kernel)
        except (ImportError, AttributeError, ValueError) as error:
            raise BadInput(f"can't find the kernel {kernel}, which should be module:name: {error}") from None
    wrap = functools.partial(_OverriddenCall, _Override(space, key, where))
    if not any(backend.override(found, wrap) for backend in registry.imported()):
        raise BadInput(f"{kernel} is neither a Triton kernel nor an autotuned TileLang kernel")
