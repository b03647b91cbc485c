"""Finds, for a kernel and key, the configs that the other tools would run there, and notes why others go unused."""

from __future__ import annotations

import enum
import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tunefleet.caching import cached_property
from tunefleet.model import Config, Fields, Record, Target, log_scale
from tunefleet.naming.kernels import plain_name
from tunefleet.reports import engines
from tunefleet.runtime.nearest import Point, PointIndex
from tunefleet.scheduler.state.starts import Start
from tunefleet.search_spaces.fitting import Fitted, Misfit, fit
from tunefleet.search_spaces.space import Space
from tunefleet.starting_points import shapes, sources
from tunefleet.starting_points.formats import Choice
from tunefleet.starting_points.shapes import Shape, Spelling
from tunefleet.starting_points.sources import Source
from tunefleet.workers import protocol as p

MOST_FOR_A_KEY = 16  # configs of one format from one path
_MOST_CONSIDERED = 16 * MOST_FOR_A_KEY  # of those that are equally near, many of which may be the same
_TRITON_NAME_LENGTH = 150  # Triton cuts a function's name to this in the name of its file.
_OUTRANKED = "another file is nearer to the job's keys and devices"


@dataclass(frozen=True)
class Unused(Record):
    """A file, or a part of one, that gave no starting point."""

    file: str
    reason: str
    source: str  # the file or folder that the user named


class _Progress(enum.IntEnum):
    """How near a file came to being used. The reason that is reported is from its furthest attempt."""

    OTHER_KERNEL = enum.auto()
    OTHER_WEIGHTS = enum.auto()
    OTHER_SIZES = enum.auto()
    MISFIT = enum.auto()
    OUTRANKED = enum.auto()
    USED = enum.auto()


class _Part(NamedTuple):
    """What one file has for one kernel."""

    source: str
    file: str
    kernel: str | None


class _Rank(NamedTuple):
    """How far a config is from having been chosen for this very key and device. The least is the best."""

    other_options: int
    other_device: bool
    distance: float  # infinite if the file's sizes can't be compared with the key's

    @property
    def match(self) -> str:
        if self.other_device:
            return "other-device"
        if self.distance == math.inf:
            return "unknown"
        return "nearest" if self.other_options or self.distance else "exact"


def _position(sizes: Fields, names: Iterable[str], spelling: Spelling) -> Point:
    """The engines take the row whose number of tokens differs least. Other sizes are compared by their ratios."""
    return tuple(sizes[name] if spelling is Spelling.ENGINE else log_scale(sizes[name]) for name in names)


@dataclass
class _Family:
    """Holds the choices of one source that differ only in their sizes, by those sizes."""

    first: Choice
    members: dict[Point, list[tuple[_Part, Config]]] = field(default_factory=lambda: defaultdict(list))

    @cached_property
    def parts(self) -> set[_Part]:
        return {part for members in self.members.values() for part, _ in members}

    @cached_property
    def _index(self) -> tuple[list[Point], PointIndex]:
        points = list(self.members)
        return points, PointIndex(points)

    @cached_property
    def _distinct(self) -> list[tuple[_Part, Config]]:
        return list(dict.fromkeys(member for members in self.members.values() for member in members))

    def nearest(self, wanted: Shape | None) -> tuple[float, list[tuple[_Part, Config]]]:
        """All its members, at an infinite distance, if their sizes can't be compared with these."""
        own = self.first.shape
        if own is None or wanted is None or not own.sizes.keys() <= wanted.sizes.keys():
            return math.inf, self._distinct
        if wanted.sizes and not own.sizes:
            return math.inf, self._distinct
        points, index = self._index
        ((distance, place),) = index.nearest(_position(wanted.sizes, own.sizes, own.spelling), 1)
        return distance, self.members[points[place]]


def _families_of(source: Source) -> list[_Family]:
    families: dict[object, _Family] = {}
    for file, choices in source.choices.items():
        for choice in choices:
            shape = choice.shape
            alike = None if shape is None else (tuple(shape.sizes), shape.options)
            identity = (choice.format, choice.kernel, choice.device, choice.weights, alike)
            family = families.setdefault(identity, _Family(choice))
            point = () if shape is None else _position(shape.sizes, shape.sizes, shape.spelling)
            family.members[point].append((_Part(source.name, file, choice.kernel), choice.config))
    return list(families.values())


def _short_name(kernel: str) -> str:
    return re.split(r"[:.]", plain_name(kernel))[-1][:_TRITON_NAME_LENGTH]


def _names(choice: Choice, kernel: str, function_names: tuple[str, ...]) -> bool:
    """Whether a file names this kernel. The module is left out, since other tools don't keep it."""
    return choice.kernel is not None and _short_name(choice.kernel) in _short_names(kernel, function_names)


@functools.cache
def _short_names(kernel: str, function_names: tuple[str, ...]) -> set[str]:
    return {_short_name(name) for name in (kernel, *function_names)}


@functools.cache
def _is_same_device(name: str, format_name: str, target: Target) -> bool:
    if format_name == "fla":  # People name those folders themselves, as in h100.
        return target.matches(name)

    def words(text: str) -> list[str]:
        return re.findall(r"[a-z0-9]+", text.lower())

    return words(name) in map(words, [target.device, *engines.device_names(target)])


def _has_weights(choice: Choice, sizes: Fields) -> bool:
    """Whether an engine would open this file for a key with these sizes. A size that the key lacks may be any."""
    weights = choice.weights
    is_moe_key, is_gemm_key = "E" in sizes, sizes.keys() == {"N", "K"}
    if weights and (is_gemm_key if "E" in weights else is_moe_key):
        return False
    is_int4 = choice.shape is not None and choice.shape.options.get("quant") == "int4_w4a16"
    if is_int4 and weights.get("N") == 2 * sizes.get("N", 0):  # Only vLLM counts both weights in an element.
        sizes = Fields(sizes, N=weights["N"])
    return all(sizes.get(name, size) == size for name, size in weights.items())


class StartingPoints:
    """Holds the configs of all a job's ``start_from`` paths, and how near each file has come to being used."""

    def __init__(self, paths: Iterable[str]) -> None:
        """Reads the paths, and raises ``BadInput`` for one that gives no config."""
        self._sources = {path: sources.read(path) for path in dict.fromkeys(paths)}
        self._families = {path: _families_of(source) for path, source in self._sources.items()}
        self._progress: dict[_Part, tuple[_Progress, str]] = {}
        self._misfits: dict[_Part, dict[str, None]] = defaultdict(dict)  # of configs meant for one of the job's keys
        self._families_for = functools.cache(self._find_families)
        for families in self._families.values():
            for family in families:
                reason = "the job has no kernel that it could be for"
                if family.first.kernel is not None:
                    reason = f"it is for {family.first.kernel}, which the job does not tune"
                self._reach(family.parts, _Progress.OTHER_KERNEL, reason)

    def _reach(self, parts: Iterable[_Part], progress: _Progress, reason: str = "") -> None:
        for part in parts:
            if part not in self._progress or self._progress[part][0] < progress:
                self._progress[part] = (progress, reason)

    def for_kernel(self, info: p.KernelInfo, target: Target, space: Space, paths: Sequence[str]) -> list[Start]:
        """From each path, and each format in it, the configs that are nearest to the kernel's key and device."""
        kernel, key = info.kernel_key.kernel, info.kernel_key.key
        spelt = (shapes.named(key), shapes.positional(info.call_key), shapes.as_engine(key))
        wanted = {shape.spelling: shape for shape in spelt}
        sizes = Fields({name: key[name] for name in shapes.WEIGHT_SIZES if name in key})
        starts: list[Start] = []
        for path in paths:
            by_format: dict[str, list[tuple[_Rank, _Part, Fitted]]] = defaultdict(list)
            for family in self._families_for(path, kernel, info.function_names, info.is_tunable, sizes):
                candidates = self._candidates(family, wanted, info, target=target, space=space)
                by_format[family.first.format] += itertools.islice(candidates, _MOST_CONSIDERED)
            for format_name, found in by_format.items():
                starts += self._best(found, format_name)
        return starts

    def _find_families(
        self, path: str, kernel: str, function_names: tuple[str, ...], is_tunable: bool, sizes: Fields
    ) -> list[_Family]:
        """Those that may be meant for this kernel."""
        # A tunable launches kernels of other names, so it takes any such file that the user has named by itself.
        any_name = ("triton", "fla") if is_tunable and not self._sources[path].is_folder else ()
        found = []
        for family in self._families[path]:
            choice = family.first
            if not (choice.kernel is None or _names(choice, kernel, function_names) or choice.format in any_name):
                continue
            if _has_weights(choice, sizes):
                found.append(family)
                self._reach(family.parts, _Progress.OTHER_SIZES, _OUTRANKED)
            else:
                kind = "a fused MoE" if "E" in choice.weights else "a GEMM"
                reason = f"it is for {kind} with {choice.weights}, and the job has no such key"
                self._reach(family.parts, _Progress.OTHER_WEIGHTS, reason)
        return found

    def _candidates(
        self, family: _Family, wanted: dict[Spelling, Shape], info: p.KernelInfo, *, target: Target, space: Space
    ) -> Iterator[tuple[_Rank, _Part, Fitted]]:
        choice, kernel = family.first, info.kernel_key.kernel
        shape = None if choice.shape is None else wanted[choice.shape.spelling]
        distance, members = family.nearest(shape)
        other_options = int(choice.kernel is not None and ":" in choice.kernel and choice.kernel != kernel)
        if choice.shape is not None and shape is not None:
            other_options += sum(shape.options.get(name, own) != own for name, own in choice.shape.options.items())
        other_device = choice.device is not None and not _is_same_device(choice.device, choice.format, target)
        rank = _Rank(other_options, other_device, distance)
        # If all that shows a config to be this kernel's is its parameters, it must have them all.
        is_meant = bool(choice.weights) or _names(choice, kernel, info.function_names)
        for part, config in members:
            try:
                yield rank, part, fit(config, space, info.default if is_meant else None)
            except Misfit as misfit:
                reason = f"{config} does not fit {kernel}: {misfit}"
                self._reach([part], _Progress.MISFIT, reason)
                if is_meant:
                    self._misfits[part][reason] = None

    def _best(self, candidates: list[tuple[_Rank, _Part, Fitted]], format_name: str) -> Iterator[Start]:
        least = min((rank for rank, _, _ in candidates), default=None)
        taken: set[Config] = set()
        for rank, part, fitted in candidates:
            if rank != least:
                self._reach([part], _Progress.OUTRANKED, _OUTRANKED)
            elif fitted.config in taken:
                self._reach([part], _Progress.USED)
            elif len(taken) == MOST_FOR_A_KEY:
                reason = f"a key takes at most {MOST_FOR_A_KEY} configs from one path"
                self._reach([part], _Progress.OUTRANKED, reason)
            else:
                taken.add(fitted.config)
                self._reach([part], _Progress.USED)
                yield Start(fitted.config, part.source, part.file, format_name, rank.match, fitted.changes)

    def unused(self) -> list[Unused]:
        """Each file that gave no starting point, and each kernel or config in the others that did not fit."""
        found = [
            Unused(file, reason, source.name)
            for source in self._sources.values()
            for file, reason in source.unreadable.items()
        ]
        for part, (progress, reason) in self._progress.items():
            reasons = list(self._misfits.get(part, ())) if progress is _Progress.USED else [reason]
            found += [Unused(part.file, each, part.source) for each in reasons]
        return sorted(found, key=lambda each: (each.source, each.file))

    def idle_sources(self) -> list[str]:
        """The paths that gave no starting point at all."""
        used = {part.source for part, (progress, _) in self._progress.items() if progress is _Progress.USED}
        return [path for path in self._sources if path not in used]
