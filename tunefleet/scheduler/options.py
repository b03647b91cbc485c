"""A job's options, checked once for the command line and for Python."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.errors import BadInput, suggest
from tunefleet.search_spaces.strategy import STRATEGIES

TIMERS = ("events", "graph")
_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "": 1}


def seconds(name: str, value: Any) -> float:
    """A duration from a number of seconds, or from text such as ``90s``, ``20m`` or ``1h30m``."""
    total = value if type(value) in (int, float) else math.nan
    part = r"(\d+\.?\d*|\.\d+)(ms|min|s|m|h|d|$)"
    if isinstance(value, str) and re.fullmatch(f"({part})+", text := value.replace(" ", "").lower()):
        total = sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(part, text))
    if not 0 < total < math.inf:
        raise BadInput(f"{name} must be a duration above zero, such as 90s, 20m or 1h30m, not {value!r}")
    return float(total)


def arch_list(value: str | Sequence[str] | None) -> tuple[str, ...]:
    listed = [value] if isinstance(value, str) else value or []
    if not isinstance(listed, Sequence) or not all(isinstance(item, str) for item in listed):
        raise BadInput(f"arch must be a name such as sm_90 or h100, or a list of names, not {value!r}")
    return tuple(name.strip() for item in listed for name in item.split(",") if name.strip())


@dataclass(frozen=True)
class Options:
    ray: str | None = None
    arch: tuple[str, ...] = ()
    strategy: str = "auto"
    budget: float | None = None
    trials: int | None = None
    timeout: float = 60.0
    compile_timeout: float | None = None  # if it is to be longer
    seed: int = 0
    timer: str = "events"
    tag: str = "default"
    margin: float = 0.01
    max_devices: int | None = None
    compile_workers: int | None = None
    wait: float = 60.0
    verbose: bool = False

    def __post_init__(self) -> None:
        for name, choices in (("strategy", STRATEGIES), ("timer", TIMERS)):
            if getattr(self, name) not in choices:
                raise BadInput(
                    f"there is no {name} {getattr(self, name)!r}. {suggest(str(getattr(self, name)), choices)}"
                )
        for name, least in (("trials", 1), ("max_devices", 1), ("compile_workers", 0), ("seed", 0)):
            value = getattr(self, name)
            if (value is not None or name == "seed") and (type(value) is not int or value < least):
                raise BadInput(f"{name} must be a whole number, {least} or more, not {value!r}")
        if type(self.margin) not in (int, float) or not 0 <= self.margin < 1:
            raise BadInput(f"margin must be a fraction such as 0.02, not {self.margin!r}")
        if not isinstance(self.tag, str) or not self.tag.strip() or len(self.tag) > 200:
            raise BadInput(f"tag must be a name of 1 to 200 characters, not {self.tag!r}")
        for name in ("budget", "compile_timeout", "timeout", "wait"):
            if getattr(self, name) is not None or name in ("timeout", "wait"):
                object.__setattr__(self, name, seconds(name, getattr(self, name)))
        object.__setattr__(self, "arch", arch_list(self.arch))

    @classmethod
    def of(cls, **given: Any) -> Options:
        """An option given as None takes its default."""
        for name in given:
            if name not in cls.__dataclass_fields__:
                raise BadInput(f"there is no option {name}. {suggest(name, cls.__dataclass_fields__)}")
        return cls(**{name: value for name, value in given.items() if value is not None})
