"""Turns a config from another tool into one that a kernel can take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tunefleet.model import Config, canonical, dtype_name, is_size, parse_value
from tunefleet.search_spaces.space import Listed, Space

# Options of Triton's launches and of the serving engines' kernels, each with the value that it has when left out.
# A file may have one that the kernel lacks, or lack one that the kernel has.
_OPTIONS: dict[str, Any] = {
    "num_warps": 4,
    "num_stages": 3,
    "num_ctas": 1,
    "maxnreg": None,
    "waves_per_eu": 0,
    "matrix_instr_nonkdim": 0,
    "kpack": 1,
    "grf_mode": "default",
    "GROUP_SIZE_M": 1,
    "SPLIT_K": 1,
    "SWAP_AB": False,
    "USE_TMA": False,
}


class Misfit(Exception):
    """The kernel can't take the config. The message says why, with the kernel as "it"."""


class Fitted(NamedTuple):
    config: Config
    changes: tuple[str, ...]  # how it differs from what the other tool would run, such as "without kpack=2"


def fit(given: Mapping[str, Any], space: Space, default: Config | None = None) -> Fitted:
    """The config with the space's parameters. It may lie outside the space, but only by its numbers.

    Any other value picks a path through the kernel's code, so it must be one that the space has.
    A parameter that ``given`` lacks is taken from ``default``.
    """
    values = space.values
    if unknown := [name for name in given if name not in values and name not in _OPTIONS]:
        raise Misfit(f"it has no parameter {', '.join(unknown)}")
    if values.keys().isdisjoint(given):
        raise Misfit(f"its parameters are {', '.join(values)}")
    config = {}
    changes = [
        f"without {name}={given[name]}" for name in given if name not in values and given[name] != _OPTIONS[name]
    ]
    for name, known in values.items():
        if given.get(name) is not None:
            config[name] = _as_known(name, given[name], known)
        elif None in known:
            # A listed space has None for a parameter that some of its configs leave out.
            if not isinstance(space, Listed) or all(name in member for member in space):
                config[name] = None
        elif name in _OPTIONS and _OPTIONS[name] in known:
            config[name] = _as_known(name, _OPTIONS[name], known)
        else:
            config[name] = _stand_in(name, known, default)
            changes.append(f"with {name}={config[name]}")
    return Fitted(Config(config), tuple(changes))


def _as_known(name: str, value: Any, known: list[Any]) -> Any:
    """Other tools write 64 as 64.0 or "64", a flag as 0 or 1, and a dtype in their own way."""
    spellings = [value, parse_value(value), dtype_name(value)] if isinstance(value, str) else [value]
    texts = set(map(canonical, known))
    for spelling in spellings:
        if canonical(spelling) in texts:
            return spelling
    for spelling in spellings:
        if spelling in known:
            return known[known.index(spelling)]
    number = next(filter(is_size, spellings), None)
    kinds = {type(each) for each in known}
    if number is not None and float in kinds:
        return float(number)
    if number is not None and int in kinds and number % 1 == 0:
        return int(number)
    raise Misfit(f"its {name} is one of {', '.join(map(str, known))}, and not {value!r}")


def _stand_in(name: str, known: list[Any], default: Config | None) -> Any:
    if len(known) == 1:
        return known[0]
    if default is not None and name in default:
        return default[name]
    if _OPTIONS.get(name) is not None:
        return _as_known(name, _OPTIONS[name], known)
    raise Misfit(f"it also needs a value for {name}")
