"""A job's options, checked once for the command line and for Python."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.errors import BadInput, suggest
from tunefleet.search_spaces.strategy import STRATEGIES

TIMERS = ("events", "graph")
_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "": 1}
_DURATION_PART = r"(\d+\.?\d*|\.\d+)(ms|min|s|m|h|d|$)"  # a number and its unit, which the last part may leave out
_MAX_TAG_LENGTH = 200
_MISSING_WAIT_S = 60.0


def seconds(name: str, value: Any) -> float:
    """A duration from a number of seconds, or from text such as ``90s`` or ``1h30m``. Errors call it ``name``."""
    total = math.nan
    if type(value) in (int, float):
        total = value
    elif isinstance(value, str):
        text = value.replace(" ", "").lower()
        if re.fullmatch(f"({_DURATION_PART})+", text):
            total = sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(_DURATION_PART, text))
    if not 0 < total < math.inf:
        raise BadInput(f"{name} must be a duration above zero, such as 90s, 20m or 1h30m, not {value!r}")
    return float(total)


def arch_list(value: str | Sequence[str] | None) -> tuple[str, ...]:
    """The names in a string or in a list of strings, each of which may hold several between commas."""
    listed = [value] if isinstance(value, str) else value or []
    if not isinstance(listed, Sequence) or not all(isinstance(item, str) for item in listed):
        raise BadInput(f"arch must be a name such as sm_90 or h100, or a list of names, not {value!r}")
    return tuple(name.strip() for item in listed for name in item.split(",") if name.strip())


def path_list(value: Any) -> tuple[str, ...]:
    """The paths of ``start_from``, which may be one path or a list."""
    listed = value if isinstance(value, list | tuple) else [value]
    paths = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in listed]
    if not all(isinstance(path, str) and path.strip() and "\0" not in path for path in paths):
        raise BadInput(f"start_from must be the path of a file or a folder, or a list of paths, not {value!r}")
    if any("://" in path for path in paths):  # It may have a password, so it is not repeated.
        raise BadInput("start_from takes a file or a folder, not an address. For a store, use `tunefleet export`.")
    return tuple(dict.fromkeys(paths))


def _check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise BadInput(f"there is no {name} {value!r}. {suggest(str(value), choices)}")


def _check_whole_number(name: str, value: Any, least: int) -> None:
    if type(value) is not int or value < least:
        raise BadInput(f"{name} must be a whole number, {least} or more, not {value!r}")


@dataclass(frozen=True)
class Options:
    """The options of one job. A duration may be given as text, and is kept in seconds."""

    ray: str | None = None  # a cluster's HOST:PORT, "auto" or "local"; None for processes on this host
    arch: tuple[str, ...] = ()  # the architectures or device models to use; any, if empty
    strategy: str = "auto"
    budget: float | None = None  # for the whole job
    trials: int | None = None  # for each search
    max_shapes: int | None = None  # for each kernel of a recording
    timeout: float = 60.0  # for a config that hangs
    compile_timeout: float | None = None  # A compile gets this or `timeout`, whichever is longer.
    seed: int = 0
    timer: str = "events"
    tag: str = "default"  # the set of winners that the job reads and changes
    margin: float = 0.01  # A config must be faster than the stored winner by this share to replace it.
    max_devices: int | None = None  # for each target
    compile_workers: int | None = None  # on each host; None for its spare cores
    wait: float | None = None  # for a device that is missing or busy; see `missing_wait_s`
    verbose: bool = False
    start_from: tuple[str, ...] = ()  # files and folders with other tools' configs

    def __post_init__(self) -> None:
        _check_choice("strategy", self.strategy, STRATEGIES)
        _check_choice("timer", self.timer, TIMERS)
        for name, least in (("trials", 1), ("max_shapes", 1), ("max_devices", 1), ("compile_workers", 0)):
            if getattr(self, name) is not None:
                _check_whole_number(name, getattr(self, name), least)
        _check_whole_number("seed", self.seed, least=0)
        if type(self.margin) not in (int, float) or not 0 <= self.margin < 1:
            raise BadInput(f"margin must be a fraction such as 0.02, not {self.margin!r}")
        if not isinstance(self.tag, str) or not self.tag.strip() or len(self.tag) > _MAX_TAG_LENGTH:
            raise BadInput(f"tag must be a name of 1 to {_MAX_TAG_LENGTH} characters, not {self.tag!r}")
        # The class is frozen, so the parsed values are set through `object`.
        for name in ("budget", "compile_timeout", "wait"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, seconds(name, getattr(self, name)))
        object.__setattr__(self, "timeout", seconds("timeout", self.timeout))
        object.__setattr__(self, "arch", arch_list(self.arch))
        object.__setattr__(self, "start_from", path_list(self.start_from))

    @property
    def missing_wait_s(self) -> float:
        """For a device that the cluster lacks. Unless ``wait`` is set, one that is busy is waited for with no limit."""
        return self.wait or _MISSING_WAIT_S

    @classmethod
    def of(cls, **given: Any) -> Options:
        """An option given as None takes its default."""
        for name in given:
            if name not in cls.__dataclass_fields__:
                raise BadInput(f"there is no option {name}. {suggest(name, cls.__dataclass_fields__)}")
        return cls(**{name: value for name, value in given.items() if value is not None})
