"""Chooses configs from a table in a serving process. It never tunes, and does no I/O on a call's path."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tunefleet.backends.kernel_call import KernelCall
from tunefleet.backends.registry import BACKENDS
from tunefleet.errors import NoAnswer
from tunefleet.model import Config, Fields, Key, Target, arch_of
from tunefleet.naming.kernels import plain_name
from tunefleet.runtime import hardware
from tunefleet.runtime.keys import first_device, key_without_objects, make_key, marks
from tunefleet.runtime.lookup import Choice, Section, lookup
from tunefleet.runtime.misses import MissLog
from tunefleet.search_spaces.space import as_space

MEMO_SIZE = 16384


class Served(NamedTuple):
    """The answer for one kind of call."""

    config: Config | None  # None leaves the choice to the library.
    miss: str | None  # the name to count in the log of misses, if any
    match: str  # exact, nearest, other-device or default


class _Usable(NamedTuple):
    """The sections that may answer for one kernel on one device, from under one of its names."""

    own: list[Section]  # of this device model
    others: list[Section]  # of other models of its architecture
    target: Target  # to give to the user's `space` and `where`

    @property
    def sections(self) -> list[Section]:
        return [*self.own, *self.others]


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
        self._with_suffixes: set[str] = set()  # the plain names of the tables' kernels that have a suffix
        # Kernels are known here by the id of their tunable or autotuner, which is kept alive so that no id is reused.
        self._owners: list[Any] = []
        self._usable: dict[tuple[int, str, Target], _Usable] = {}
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
                self._with_suffixes = {plain_name(kernel) for kernel in by_kernel if plain_name(kernel) != kernel}
                self._by_kernel = {kernel: list(sections.values()) for kernel, sections in by_kernel.items()}
            return self._by_kernel

    def __call__(self, call: KernelCall) -> Any:
        """Runs a library's call with the table's config, or else as it is."""
        if id(call.owner) in self._ignored:
            return call.untuned()
        values = call.key_values()
        token = (values, marks(call.args, call.kwargs, values is None, call.launch_grid))
        config = self.config_for((id(call.owner), token), lambda: call)
        if config is None:
            return call.untuned()
        with contextlib.suppress(KeyError, TypeError):
            if self.memo[id(call.owner), token].miss is None:  # Each call of a miss must come here to be counted.
                call.remember(self, token, config)
        return call.run(config)

    def config_for(self, token: Hashable, call: Callable[[], KernelCall]) -> Config | None:
        """``call`` is asked for only if the token is new."""
        try:
            config, miss, _ = self.memo[token]
        except KeyError:
            if len(self.memo) >= MEMO_SIZE:
                self.memo.clear()
            config, miss, _ = self.memo[token] = self.choose(call())
        except TypeError:  # Something in the token can't be hashed.
            config, miss, _ = self.choose(call())
        if miss is not None and self.misses is not None:
            self.misses.count(miss)
        return config

    def _sections_by_name(self, call: KernelCall) -> dict[str, list[Section]]:
        """The tables' sections under the kernel's suffixed name, and then under its plain one.

        Both are tried, because a script may call a kernel before it has defined the others that make a suffix needed,
        and because release 0.1.0 had no suffixes.
        """
        tables = self.tables()
        plain = call.plain_name
        names = [call.suffixed_name, plain] if plain in self._with_suffixes else [plain]
        return {name: tables[name] for name in names if name in tables}

    def choose(self, call: KernelCall) -> Served:
        """Looks a call up, without the memo, and runs nothing."""
        by_name = self._sections_by_name(call)
        arguments, fields = call.key_parts()
        key = make_key(arguments, fields)
        here = self._device_of(arguments, [section for sections in by_name.values() for section in sections])
        usables = [self._usable_sections(call, here, sections) for sections in by_name.values()]
        usables = [usable for usable in usables if usable.sections]
        if not by_name and self.misses is None and not self._logging:
            self._ignored.add(id(call.owner))
            self._owners.append(call.owner)
        older_key = key_without_objects(arguments, fields) if usables else key
        config, choice = _first_allowed(call, usables, key=key, older_key=older_key)
        if choice is None:
            config = call.fallback(key, usables[0].target if usables else here)
            if config is not None and _default_is_refused(config, usables, keys=(key, older_key)):
                cause = "its default failed in tuning or is banned"
                raise NoAnswer(f"{call.kernel} has no tuned config for {key}, and {cause}")
        if self._logging:
            reason = "default: the table has nothing for it" if choice is None else f"{choice.match}: {choice.why()}"
            shown = "its own choice" if config is None else str(config) or "{}"
            message = f"{call.kernel} {key} on {here.device}: {shown} ({reason})"
            if self._is_news(message):
                print(f"tunefleet: {message}", file=sys.stderr)
        match = "default" if choice is None else choice.match
        if self.misses is None or match == "exact":
            return Served(config, None, match)
        return Served(config, MissLog.name(call.kernel, key, here.device, here.arch), match)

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
        place = (id(call.owner), sections[0].kernel, here)
        with self._lock:
            if place not in self._usable:
                usable = [section for section in sections if section.target.arch.lower() == here.arch.lower()]
                if usable and not self._allow_stale:
                    usable = self._without_stale(call, usable)
                self._usable[place] = _Usable(
                    own=[section for section in usable if section.target.device == here.device],
                    others=[section for section in usable if section.target.device != here.device],
                    target=Target(here.device, here.arch, usable[0].target.toolchain) if usable else here,
                )
                self._owners.append(call.owner)
            return self._usable[place]

    def _without_stale(self, call: KernelCall, sections: list[Section]) -> list[Section]:
        from tunefleet.runtime.fingerprint import Walk

        walk = Walk(*call.code)
        backends = [backend for name, backend in BACKENDS.items() if name in walk.libraries]
        packages = [package for backend in backends for package in backend.checked_when_serving]
        fingerprints = {walk.fingerprint}
        if any(section.fingerprint != walk.fingerprint for section in sections):
            fingerprints.add(Walk(*call.code, into_launchers=False).fingerprint)
        causes = [_why_stale(section, fingerprints, packages) for section in sections]
        first_cause = next((cause for cause in causes if cause), None)
        # Entries under the plain name may be another kernel's, and are not missed by one that has entries of its own.
        is_borrowed = sections[0].kernel == call.plain_name != call.kernel
        if first_cause is not None and not (is_borrowed and call.kernel in self.tables()):
            if is_borrowed:
                first_cause += f", or they are those of another {call.plain_name}"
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


def _why_stale(section: Section, fingerprints: set[str], packages: Sequence[str]) -> str | None:
    if section.fingerprint not in fingerprints:
        return "the kernel has changed"
    for name in packages:
        then = section.target.toolchain.get(name)
        if then is not None and then != (now := hardware.installed_version(name)):
            return f"it was tuned with {name} {then}, and this is {now}"
    return None


def _choices(usables: Sequence[_Usable], key: Key, older_key: Key) -> Iterator[Choice]:
    """The configs for a key, the best first. Entries with the plain name or the older key follow those without."""
    if len(usables) == 1 and older_key == key:
        yield from lookup(usables[0].own, usables[0].others, key)
        return
    sections = [section for usable in usables for section in usable.sections]
    # An entry with the older key does not say which function it was tuned with. It is trusted until the key is tuned
    # again, and is offered to other shapes until any key is.
    added = key.keys() - older_key.keys()
    tuned_again = [
        {name: value for name, value in tuned.items() if name not in added}
        for section in sections
        for tuned in section.keys
        if added and all(tuned.get(name) is not None for name in added)
    ]
    exact_keys = [key] if older_key in tuned_again else [key, older_key]
    nearest_keys = [key] if tuned_again else [key, older_key]
    exact = (
        next(section.choices(each))
        for each in dict.fromkeys(exact_keys)
        for usable in usables
        for section in usable.own
        if each in section.keys
    )
    nearest = (
        choice
        for each in dict.fromkeys(nearest_keys)
        for usable in usables
        for choice in lookup(usable.own, usable.others, each)
    )
    own = [section for usable in usables for section in usable.own]
    for choice in itertools.chain(exact, nearest):
        is_own_winner = choice.match == "exact" and key in choice.section.keys and choice.section in usables[0].own
        if is_own_winner or not any(section.refuses(key, choice.config) for section in own):
            yield choice


def _first_allowed(
    call: KernelCall, usables: Sequence[_Usable], *, key: Key, older_key: Key
) -> tuple[Config, Choice] | tuple[None, None]:
    """The lookup's best choice that this call may run, and the user's own config that it stands for."""
    if not usables:
        return None, None
    target = usables[0].target
    space = as_space(call.space(target))
    default = call.default()
    for choice in _choices(usables, key, older_key):
        is_exact = choice.match == "exact"
        config = space.find(choice.config)
        if config is None and choice.config == default:
            config = default  # It competes whether or not the space has it.
        if config is None and is_exact and call.has_hints:
            config = choice.config  # It may have been a hint, and those can take seconds to list.
        if config is not None and (is_exact or call.serves_nearest) and call.allows(config, target):
            return config, choice
    return None, None


def _default_is_refused(config: Config, usables: Sequence[_Usable], keys: Sequence[Key]) -> bool:
    return any(
        section.refuses_default(config, key) for usable in usables for section in usable.sections for key in keys
    )
