"""One call of something that has a config, in the form that tuning and serving both work with."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tunefleet.model import Config, Key, Target
from tunefleet.naming import qualified_name
from tunefleet.naming.kernels import kernel_name, suffixed_name


@dataclass(frozen=True)
class OwnReference:
    """A reference implementation that a library's kernel brings with it."""

    function: Callable[..., Any]
    run: Callable[[], Any]  # gives what the call would give, from the reference
    rtol: float | None
    atol: float | None


class KernelCall(abc.ABC):
    """A call that has been caught before it ran: of a tunable function, or of a library's autotuned kernel.

    It holds the call's arguments, and is not changed once made. Whoever catches it chooses a config and calls ``run``.
    """

    owner: Any  # the tunable or the autotuner that was called
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    serves_nearest = True  # A config that it allows may be used on a shape that it was not validated on.
    fails_before_running = True  # A config that raises has changed nothing, as when it does not compile.

    # Which kernel and key this is

    @property
    @abc.abstractmethod
    def function(self) -> Any:
        """The plain Python function under all the wrappers."""

    @property
    def kernel(self) -> str:
        """The kernel's name in stores and tables."""
        return kernel_name(self.owner, self.function)

    @property
    def plain_name(self) -> str:
        """Its name without the suffix that tells it from other kernels of the same function."""
        return qualified_name(self.function)

    @property
    def suffixed_name(self) -> str:
        """Its name with that suffix, whether or not it needs one in this process."""
        return suffixed_name(self.owner, self.function)

    @property
    def launch_grid(self) -> Any:
        """The argument, if any, that only says how many programs to launch. It is no part of a key or a token."""
        return None

    @property
    @abc.abstractmethod
    def code(self) -> tuple[Any, ...]:
        """The objects that the kernel's fingerprint covers."""

    @abc.abstractmethod
    def key_parts(self) -> tuple[Mapping[str, Any], Mapping[str, Any] | None]:
        """What ``make_key`` takes: the arguments by name, and the key fields that the kernel declares, if any."""

    def key_values(self) -> Hashable:
        """The declared key fields in a form that is quick to build and to hash. None if the kernel declares none."""
        _, fields = self.key_parts()
        return None if fields is None else tuple(fields.items())

    # Which configs it may run

    @abc.abstractmethod
    def space(self, target: Target | None, more: Iterable[Config] = ()) -> Any:
        """A grid or a list of configs for these arguments, and those of ``more`` that the library does not prune."""

    def allows(self, config: Config, target: Target | None) -> bool:
        """Whether the user's ``where`` accepts the config."""
        return True

    def survives_pruning(self, config: Config) -> bool:
        """Whether the library's own pruning would keep a config that its space lacks."""
        return True

    def hints(self, target: Target | None) -> Iterable[Config]:
        """Configs to try first, whether or not they are in the space."""
        return ()

    @property
    def has_hints(self) -> bool:
        return False

    def default(self) -> Config | None:
        """What runs when nothing was tuned, if that is known."""
        return None

    def own_choice(self, names: Iterable[str]) -> Config | None:
        """For a launch with no autotuner, the values that the library passed for these parameters."""
        return None

    def fallback(self, key: Key, target: Target) -> Config | None:
        """The config to serve where the table has none. None leaves the choice to the library."""
        return None

    # Running it

    @abc.abstractmethod
    def run(self, config: Config) -> Any:
        """Makes the call with this config, and returns its result."""

    @abc.abstractmethod
    def untuned(self) -> Any:
        """Makes the call as it would be made without tunefleet."""

    def runner(self, config: Config) -> Callable[[Any], Any]:
        """What runs the config on later calls with this one's key and layouts. It may be quicker than ``run``."""
        return lambda call: call.run(config)

    def reference(self) -> OwnReference | None:
        return None

    def affects_other_code(self) -> bool:
        """Whether its config changes work outside the call, so that timing the call alone would mislead."""
        return False

    def remember(self, server: Any, token: Hashable, *, config: Config | None, miss: str | None) -> None:  # noqa: B027
        """Lets later calls skip the lookup: ``server`` will answer so for every call with an equal token.

        A config of None leaves the call to the library. A ``miss`` is to be counted for each call.
        """

    # Recording it

    @property
    def entry(self) -> str:
        """The owner's method that makes this call, given ``args`` and ``kwargs``."""
        return "__call__"

    def can_stop_at_launch(self, config: Config) -> bool:
        """Whether an ``Observer`` can end a run of the config before it has touched its arguments."""
        return False

    @property
    def returns_kernel(self) -> bool:
        """Whether it launches nothing, and returns a compiled kernel for the caller to launch."""
        return False

    def watching_launches(self, kernel: Any, launch: Callable[..., Any]) -> Any:
        """A copy of such a kernel that calls ``launch`` with what would have run, and then the arguments."""
        raise NotImplementedError

    def without_override(self) -> KernelCall:
        return self

    def override_arguments(self) -> dict[str, Any] | None:
        """What ``tunefleet.override`` was given for this kernel, if it was called."""
        return None


# Turns a library's call into one that has the space and key from `tunefleet.override`.
Wrap = Callable[[KernelCall], KernelCall]
