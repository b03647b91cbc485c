"""Chooses configs from a table in a serving process. It never tunes, and does no I/O on a call's path."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from tunefleet.backends.kernel_call import KernelCall
from tunefleet.backends.registry import BACKENDS
from tunefleet.errors import NoAnswer
from tunefleet.model import Config, Fields, Key, Target, arch_of
from tunefleet.runtime import hardware
from tunefleet.runtime.keys import first_device, make_key, marks
from tunefleet.runtime.lookup import Choice, Section, lookup
from tunefleet.runtime.misses import MissLog
from tunefleet.search_spaces.space import as_space

MEMO_SIZE = 16384

# The config (None leaves the choice to the library), and the name to count in the log of misses, if any.
Served = tuple[Config | None, str | None]


class _Usable(NamedTuple):
    """The sections that may answer for one kernel on one device."""

    own: list[Section]  # of this device model
    others: list[Section]  # of other models of its architecture
    target: Target  # to give to the user's `space` and `where`


class Server:
    """Holds the loaded tables and a memo of its choices. Any thread that calls a kernel may add to the memo.

    The memo is by token: a value that is much quicker to build than a key, and differs whenever keys or devices do.
    """

    marks = staticmethod(marks)  # The backends build tokens too, and can't import this layer.

    def __init__(
        self,
        load: Callable[[], Sequence[Section]],
        *,
        misses: str | None = None,
        allow_stale: bool = False,
        device: str | None = None,
    ) -> None:
        self._load = load
        self._allow_stale = allow_stale
        self._device = device
        self.misses = None if misses is None else MissLog(misses)
        self.memo: dict[Hashable, Served] = {}
        self._lock = threading.RLock()
        self._by_kernel: dict[str, list[Section]] | None = None
        # Kernels are known here by the id of their tunable or autotuner, which is kept alive so that no id is reused.
        self._owners: list[Any] = []
        self._usable: dict[tuple[int, Target], _Usable] = {}
        self._ignored: set[int] = set()  # kernels that no table has, and whose calls need not be logged
        self._said: set[str] = set()
        self._logging = os.environ.get("TUNEFLEET_LOG", "0") not in ("", "0")

    def tables(self) -> dict[str, list[Section]]:
        """The sections by kernel. They are loaded at the first call."""
        with self._lock:
            if self._by_kernel is None:
                by_kernel: dict[str, dict[str, Section]] = {}
                for section in self._load():
                    section.index()
                    by_kernel.setdefault(section.kernel, {})[section.target.device] = section  # A later table wins.
                self._by_kernel = {kernel: list(sections.values()) for kernel, sections in by_kernel.items()}
            return self._by_kernel

    def __call__(self, call: KernelCall) -> Any:
        """Runs a library's call with the table's config, or else as it is."""
        if id(call.owner) in self._ignored:
            return call.untuned()
        values = call.key_values()
        token = (values, marks(call.args, call.kwargs, values is None))
        config = self.config_for((id(call.owner), token), lambda: call)
        if config is None:
            return call.untuned()
        with contextlib.suppress(KeyError, TypeError):
            _, miss = self.memo[id(call.owner), token]
            if miss is None:  # A miss gets no shortcut, because each of its calls must be counted here.
                call.remember(self, token, config)
        return call.run(config)

    def config_for(self, token: Hashable, call: Callable[[], KernelCall]) -> Config | None:
        """``call`` is asked for only if the token is new."""
        try:
            config, miss = self.memo[token]
        except KeyError:
            if len(self.memo) >= MEMO_SIZE:
                self.memo.clear()
            config, miss = self.memo[token] = self._choose(call())
        except TypeError:  # Something in the token can't be hashed.
            config, miss = self._choose(call())
        if miss is not None and self.misses is not None:
            self.misses.count(miss)
        return config

    def _choose(self, call: KernelCall) -> Served:
        sections = self.tables().get(call.kernel, [])
        arguments, fields = call.key_parts()
        key = make_key(arguments, fields)
        here = self._device_of(arguments, sections)
        usable = self._usable_sections(call, here, sections)
        if not sections and self.misses is None and not self._logging:
            self._ignored.add(id(call.owner))
        config, choice = _first_allowed(call, key, usable)
        if choice is None:
            config = _fallback(call, key, usable)
        if self._logging:
            reason = "default: the table has nothing for it" if choice is None else f"{choice.match}: {choice.why()}"
            message = f"{call.kernel} {key} on {here.device}: {config or 'its own choice'} ({reason})"
            if self._is_news(message):
                print(f"tunefleet: {message}", file=sys.stderr)
        if self.misses is None or (choice is not None and choice.match == "exact"):
            return config, None
        return config, MissLog.name(call.kernel, key, here.device, here.arch)

    def _device_of(self, arguments: Mapping[str, Any], sections: list[Section]) -> Target:
        """The device that ``use`` was told to answer for, or else the one that the call's tensors are on."""
        if self._device is not None:
            for section in sections:
                if section.target.matches(self._device):
                    return section.target
            return Target(self._device, arch_of(self._device) or self._device, Fields())
        device = first_device(arguments)
        if device is None and any(section.target.arch != "cpu" for section in sections):
            device = hardware.current_accelerator()
        return hardware.target_of(device)

    def _usable_sections(self, call: KernelCall, here: Target, sections: list[Section]) -> _Usable:
        with self._lock:
            if (id(call.owner), here) not in self._usable:
                usable = [section for section in sections if section.target.arch.lower() == here.arch.lower()]
                if usable and not self._allow_stale:
                    usable = self._without_stale(call, usable)
                self._usable[id(call.owner), here] = _Usable(
                    own=[section for section in usable if section.target.device == here.device],
                    others=[section for section in usable if section.target.device != here.device],
                    target=Target(here.device, here.arch, usable[0].target.toolchain) if usable else here,
                )
                self._owners.append(call.owner)
            return self._usable[id(call.owner), here]

    def _without_stale(self, call: KernelCall, sections: list[Section]) -> list[Section]:
        from tunefleet.runtime.fingerprint import Walk

        walk = Walk(*call.code)
        backends = [backend for name, backend in BACKENDS.items() if name in walk.libraries]
        packages = [package for backend in backends for package in backend.checked_when_serving]
        causes = [_why_stale(section, walk.fingerprint, packages) for section in sections]
        if first_cause := next((cause for cause in causes if cause), None):
            advice = "Tune it again, or pass allow_stale=True to tunefleet.use."
            message = f"the table's entries for {call.kernel} are skipped: {first_cause}. {advice}"
            if self._is_news(message):
                warnings.warn(f"tunefleet: {message}", stacklevel=1)
        return [section for section, cause in zip(sections, causes, strict=True) if cause is None]

    def _is_news(self, message: str) -> bool:
        """True the first time for each message, up to a limit."""
        with self._lock:
            if message in self._said or len(self._said) >= MEMO_SIZE:
                return False
            self._said.add(message)
            return True


def _why_stale(section: Section, fingerprint: str, packages: Sequence[str]) -> str | None:
    if section.fingerprint != fingerprint:
        return "the kernel has changed"
    for name in packages:
        then = section.target.toolchain.get(name)
        if then is not None and then != (now := hardware.installed_version(name)):
            return f"it was tuned with {name} {then}, and this is {now}"
    return None


def _first_allowed(call: KernelCall, key: Key, usable: _Usable) -> tuple[Config, Choice] | tuple[None, None]:
    """The lookup's best choice that this call may run, and the user's own config that it stands for."""
    if not usable.own and not usable.others:
        return None, None
    space = as_space(call.space(usable.target))
    for choice in lookup(usable.own, usable.others, key):
        is_exact = choice.match == "exact"
        config = space.find(choice.config)
        if config is None and is_exact and call.has_hints:
            config = choice.config  # It may have been a hint, and those can take seconds to list.
        if config is not None and (is_exact or call.serves_nearest) and call.allows(config, usable.target):
            return config, choice
    return None, None


def _fallback(call: KernelCall, key: Key, usable: _Usable) -> Config | None:
    config = call.fallback(key, usable.target)
    if config is not None and any(each.refuses_default(config, key) for each in (*usable.own, *usable.others)):
        raise NoAnswer(f"{call.kernel} has no tuned config for {key}, and its default failed in tuning or is banned")
    return config
