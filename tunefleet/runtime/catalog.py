"""The loaded tables, and which of their sections fit a kernel as it is in this process, on the device of a call."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tunefleet.backends.kernel_call import KernelCall
from tunefleet.backends.registry import BACKENDS
from tunefleet.model import Fields, Target, arch_of
from tunefleet.naming.kernels import plain_name
from tunefleet.runtime import hardware
from tunefleet.runtime.fingerprint import Walk
from tunefleet.runtime.keys import first_device
from tunefleet.runtime.lookup import Section
from tunefleet.runtime.merging import MergedSection

_loading = threading.RLock()  # keeps several threads from each reading the same tables


def _unlock_in_child() -> None:
    """The thread that was loading does not exist in a forked child, which then loads for itself."""
    global _loading
    _loading = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


class Usable(NamedTuple):
    """The sections that may answer for one kernel on one device, from under one of its names."""

    own: list[Section]  # of this device model: one, or none
    others: list[Section]  # one for each other model of its architecture
    target: Target  # to give to the user's `space` and `where`
    stale: list[tuple[Section, str]]  # those of its architecture that are skipped, each with the cause

    @property
    def sections(self) -> list[Section]:
        return [*self.own, *self.others]


class Version(NamedTuple):
    """A kernel as it is in this process."""

    fingerprints: list[str]  # today's, and then any that an earlier release would have stored for the same code
    packages: list[str]  # the compilers that it uses

    @classmethod
    def of(cls, walk: Walk, *, with_released: bool) -> Version:
        fingerprints = [walk.fingerprint, *(walk.released_fingerprints() if with_released else ())]
        backends = [backend for library, backend in BACKENDS.items() if library in walk.libraries]
        return cls(fingerprints, [package for backend in backends for package in backend.checked_when_serving])

    def why_stale(self, section: Section) -> str | None:
        if section.fingerprint not in self.fingerprints:
            return "the kernel has changed"
        for name in self.packages:
            then = section.target.toolchain.get(name)
            if then is not None and then != (now := hardware.installed_version(name)):
                return f"it was tuned with {name} {then}, and this is {now}"
        return None

    def fit(self, section: Section) -> tuple[Any, ...]:
        """Is greater for a section that suits this process better, and equal only for the same version and target."""
        toolchain = sorted(section.target.toolchain.items())
        return (
            self.why_stale(section) is None,
            section.fingerprint in self.fingerprints,
            sum(version == _version_here(name) for name, version in toolchain),
            section.fingerprint == self.fingerprints[0],
            [[int(number) for number in re.findall(r"[0-9]+", str(version))] for _, version in toolchain],  # the newer
            section.target.toolchain.text,
            section.fingerprint,
        )


@dataclass(frozen=True)
class Identity:
    """All that a catalog needs to know of a kernel. It stands for a call where the program's code is not at hand."""

    plain_name: str
    suffixed_name: str
    version: Version

    @property
    def owner(self) -> Identity:
        return self


def _version_here(tool: str) -> str | None:
    if tool == "python":
        return f"{sys.version_info.major}.{sys.version_info.minor}"
    return hardware.installed_version(tool)


class Catalog:
    """Holds the tables' sections, and what it has worked out about each kernel that was called.

    Any thread may add to that. Only loading takes a lock: two threads that work out the same thing get the same result.
    """

    def __init__(self, load: Callable[[], Sequence[Section]], *, allow_stale: bool, device: str | None) -> None:
        self._load = load
        self._allow_stale = allow_stale
        self._device = device
        self.load_error: Exception | None = None
        self._by_kernel: dict[str, list[Section]] | None = None
        self._with_suffixes: set[str] = set()  # the plain names of the tables' kernels that have a suffix
        # Kernels are known here by the id of their tunable or autotuner, which the server keeps alive.
        self._versions: dict[tuple[int, str], Version] = {}
        self._usable: dict[tuple[int, str, Target], Usable] = {}

    def tables(self) -> dict[str, list[Section]]:
        """The sections by kernel, in the order of the tables. They are loaded at the first call, and only then."""
        if self._by_kernel is None:
            with _loading:
                if self._by_kernel is None and self.load_error is None:
                    self._load_once()
        if self._by_kernel is None:
            assert self.load_error is not None
            raise self.load_error.with_traceback(None)  # A traceback would grow with each raise.
        return self._by_kernel

    def _load_once(self) -> None:
        by_kernel: dict[str, list[Section]] = {}
        try:
            for section in self._load():
                by_kernel.setdefault(section.kernel, []).append(section)
        except Exception as error:
            self.load_error = error
            raise
        self._with_suffixes = {plain_name(kernel) for kernel in by_kernel if plain_name(kernel) != kernel}
        self._by_kernel = by_kernel

    def sections_by_name(self, call: KernelCall | Identity) -> dict[str, list[Section]]:
        """The tables' sections under the kernel's suffixed name, and then under its plain one.

        Both are tried, because a script may call a kernel before it has defined the others that make a suffix needed,
        and because release 0.1.0 had no suffixes.
        """
        tables = self.tables()
        plain = call.plain_name
        names = [call.suffixed_name, plain] if plain in self._with_suffixes else [plain]
        return {name: tables[name] for name in names if name in tables}

    def find(self, call: KernelCall, arguments: Mapping[str, Any]) -> tuple[Target, list[Usable]]:
        """The device to answer for, and what each of the kernel's names has for it."""
        here = self._device_of(call, arguments, list(self.sections_by_name(call).values()))
        return here, self.usables(call, here)

    def usables(self, call: KernelCall | Identity, here: Target) -> list[Usable]:
        """What each of the kernel's names has for a device."""
        usables = []
        for name, sections in self.sections_by_name(call).items():
            place = (id(call.owner), name, here)
            if place not in self._usable:
                self._usable[place] = self._sort_out(call, here, sections)
            usables.append(self._usable[place])
        return usables

    def _device_of(self, call: KernelCall, arguments: Mapping[str, Any], by_name: list[list[Section]]) -> Target:
        """The device that ``use`` was told to answer for, or else the one that the call's tensors are on."""
        if self._device is None:
            device = first_device(arguments)
            if device is None and any(section.target.arch != "cpu" for sections in by_name for section in sections):
                device = hardware.current_accelerator()
            return hardware.target_of(device)
        named = [section for sections in by_name for section in sections if section.target.matches(self._device)]
        if not named:
            return Target(self._device, arch_of(self._device) or self._device, Fields())
        if len({section.target.device for section in named}) > 1:  # An architecture stands for one of its models.
            fresh = [section for section in named if self._version(call, section.kernel).why_stale(section) is None]
            named = fresh or named
        target = min((section.target for section in named), key=lambda target: target.device)
        return Target(target.device, target.arch, Fields())

    def _version(self, call: KernelCall | Identity, name: str) -> Version:
        if isinstance(call, Identity):
            return call.version
        if (id(call.owner), name) not in self._versions:
            walk = Walk(*call.code)
            has_others = any(section.fingerprint != walk.fingerprint for section in self.tables()[name])
            self._versions[id(call.owner), name] = Version.of(walk, with_released=has_others)
        return self._versions[id(call.owner), name]

    def _sort_out(self, call: KernelCall | Identity, here: Target, sections: list[Section]) -> Usable:
        sections = [section for section in sections if section.target.arch.lower() == here.arch.lower()]
        if not sections:
            return Usable(own=[], others=[], target=here, stale=[])
        if self._allow_stale and len({section.target.device for section in sections}) == len(sections):
            version = None  # There is nothing to choose between, so the kernel's source need not be readable.
        else:
            version = self._version(call, sections[0].kernel)
        if version is not None and len(sections) > 1:
            sections = sorted(sections, key=version.fit)[::-1]  # Among equals, a later table now comes first.
        causes = {section: None if version is None else version.why_stale(section) for section in sections}
        by_device: dict[str, list[Section]] = {}
        for section in sections:
            if causes[section] is None or self._allow_stale:
                by_device.setdefault(section.target.device, []).append(section)
        merged = {}
        for device, parts in sorted(by_device.items()):
            fresh = [part for part in parts if causes[part] is None]
            merged[device] = parts[0] if len(parts) == 1 else MergedSection(parts, judges=fresh or parts)
        own = [merged.pop(here.device)] if here.device in merged else []
        usable = [*own, *merged.values()]
        return Usable(
            own=own,
            others=list(merged.values()),
            target=Target(here.device, here.arch, usable[0].target.toolchain) if usable else here,
            stale=[(section, cause) for section, cause in causes.items() if cause and not self._allow_stale],
        )
