"""Chooses configs from a table in a serving process. It never tunes, and does no I/O on a call's path."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from tunefleet.backends.hooks import COMPILERS, KernelCall
from tunefleet.errors import NoAnswer
from tunefleet.model import Config, Fields, Target, arch_of
from tunefleet.runtime import hardware
from tunefleet.runtime.keys import first_device, make_key, marks
from tunefleet.runtime.lookup import Section, lookup
from tunefleet.runtime.misses import MissLog
from tunefleet.search_spaces.space import as_space

MEMO_SIZE = 16384

Served = tuple[Config | None, str | None]  # the config, and the name to count in the log of misses


class Server:
    marks = staticmethod(marks)

    def __init__(
        self,
        load: Callable[[], Sequence[Section]],
        misses: str | None = None,
        allow_stale: bool = False,
        device: str | None = None,
    ) -> None:
        self._load, self._allow_stale, self._device = load, allow_stale, device
        self.misses = None if misses is None else MissLog(misses)
        self.memo: dict[Hashable, Served] = {}
        self._lock = threading.RLock()
        self._by_kernel: dict[str, list[Section]] | None = None
        self._usable: dict[tuple[Any, Target], tuple[list[Section], list[Section], Target]] = {}
        self._owners: list[Any] = []  # kept alive, because they are known by their ids
        self._absent: set[int] = set()  # those of them that the tables know nothing of, and no log is kept for
        self._said: set[str] = set()
        self._logging = os.environ.get("TUNEFLEET_LOG", "0") not in ("", "0")

    def tables(self) -> dict[str, list[Section]]:
        with self._lock:
            if self._by_kernel is None:
                by_kernel: dict[str, dict[str, Section]] = {}
                for section in self._load():
                    section.index()
                    by_kernel.setdefault(section.kernel, {})[section.target.device] = section  # A later table wins.
                self._by_kernel = {kernel: list(sections.values()) for kernel, sections in by_kernel.items()}
            return self._by_kernel

    def __call__(self, call: KernelCall) -> Any:
        if id(call.owner) in self._absent:
            return call.untuned()
        values = call.key_values()
        token = (values, marks(call.args, call.kwargs, values is None))
        config = self.config_for((id(call.owner), token), lambda: call)
        if config is None:
            return call.untuned()
        with contextlib.suppress(KeyError, TypeError):
            if self.memo[id(call.owner), token][1] is None:  # A miss must come back here to be counted.
                call.remember(self, token, config)
        return call.run(config)

    def config_for(self, token: Hashable, call: Callable[[], KernelCall]) -> Config | None:
        """``token`` must tell apart any two calls whose keys or devices differ."""
        try:
            config, miss = self.memo[token]
        except KeyError:
            if len(self.memo) >= MEMO_SIZE:
                self.memo.clear()
            config, miss = self.memo[token] = self._choose(call())
        except TypeError:  # Something in it can't be hashed.
            config, miss = self._choose(call())
        if miss is not None and self.misses is not None:
            self.misses.count(miss)
        return config

    def _target(self, arguments: Mapping[str, Any], sections: list[Section]) -> Target:
        if self._device is not None:
            named = (section.target for section in sections if section.target.matches(self._device))
            return next(named, None) or Target(self._device, arch_of(self._device) or self._device, Fields())
        device = first_device(arguments)
        if device is None and any(section.target.arch != "cpu" for section in sections):
            device = hardware.current_accelerator()
        return hardware.target_of(device)

    def _choose(self, call: KernelCall) -> Served:
        sections = self.tables().get(call.kernel, [])
        arguments, fields = call.key_parts()
        key, here = make_key(arguments, fields), self._target(arguments, sections)
        own, others, target = self._sections_for(call, here, sections)
        if not sections and self.misses is None and not self._logging:
            self._absent.add(id(call.owner))
        config, match, why = None, "default", "the table has nothing for it"
        space = as_space(call.space(target)) if own or others else None
        for choice in lookup(own, others, key):
            live = space.find(choice.config) if space is not None else None
            if live is None and call.has_hints and choice.match == "exact":
                live = choice.config  # It may have been a hint, and those can take seconds to list.
            if live is not None and (call.travels or choice.match == "exact") and call.allows(live, target):
                config, match = live, choice.match
                why = choice.why() if self._logging else ""
                break
        else:
            config = call.fallback(key, target)
            if config is not None and any(section.refuses_default(config, key) for section in (*own, *others)):
                raise NoAnswer(
                    f"{call.kernel} has no tuned config for {key}, and its default failed in tuning or is banned"
                )
        if self._logging:
            self._say_once(
                f"{call.kernel} {key} on {here.device}: {config or 'its own choice'} ({match}: {why})", warn=False
            )
        missed = match != "exact" and self.misses is not None
        return config, MissLog.name(call.kernel, key, here.device, here.arch) if missed else None

    def _sections_for(
        self, call: KernelCall, here: Target, sections: list[Section]
    ) -> tuple[list[Section], list[Section], Target]:
        with self._lock:
            if (id(call.owner), here) not in self._usable:
                kin = [section for section in sections if section.target.arch.lower() == here.arch.lower()]
                usable = kin if self._allow_stale or not kin else self._current(call, kin)
                own = [section for section in usable if section.target.device == here.device]
                target = Target(here.device, here.arch, usable[0].target.toolchain) if usable else here
                self._usable[id(call.owner), here] = (own, [s for s in usable if s not in own], target)
                self._owners.append(call.owner)
            return self._usable[id(call.owner), here]

    def _current(self, call: KernelCall, sections: list[Section]) -> list[Section]:
        from tunefleet.runtime.fingerprint import Walk

        walk = Walk(*call.code)
        compilers = [name for name in COMPILERS if name in walk.libraries]
        packages = [*compilers, *["triton-ascend"] * ("triton" in compilers)]
        current, causes = [], []
        for section in sections:
            changed = ["the kernel has changed"] * (section.fingerprint != walk.fingerprint)
            for name in packages:
                then = section.target.toolchain.get(name)
                if then is not None and then != (now := hardware.installed_version(name)):
                    changed.append(f"it was tuned with {name} {then}, and this is {now}")
            causes += changed
            current += [section] * (not changed)
        if causes:
            advice = "Tune it again, or pass allow_stale=True to tunefleet.use."
            self._say_once(f"the table's entries for {call.kernel} are skipped: {causes[0]}. {advice}", warn=True)
        return current

    def _say_once(self, message: str, warn: bool) -> None:
        with self._lock:
            if message in self._said or len(self._said) >= MEMO_SIZE:
                return
            self._said.add(message)
        if warn:
            warnings.warn(f"tunefleet: {message}", stacklevel=2)
        else:
            print(f"tunefleet: {message}", file=sys.stderr)
