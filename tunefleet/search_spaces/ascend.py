"""The compiler options of Triton-Ascend, expanded over base configs as its ``max_autotune`` expands them."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tunefleet.errors import BadInput
from tunefleet.search_spaces.space import as_config


class _Option(NamedTuple):
    """One option of the compiler."""

    kernel_types: tuple[str, ...]  # those for which it is tuned
    allowed: tuple[Any, ...]
    default: tuple[Any, ...]  # the values to try when the user gives none


_KERNEL_TYPES = ("cube", "mix", "vector")
_BOOL = (False, True)
_OPTIONS = {
    "enable_hivm_auto_cv_balance": _Option(("mix",), _BOOL, (True,)),
    "enable_ubuf_saving": _Option(("mix", "vector"), _BOOL, (True,)),
    "limit_auto_multi_buffer_of_local_buffer": _Option(("cube", "mix"), ("no-limit", "no-l0c"), ("no-l0c",)),
    "limit_auto_multi_buffer_only_for_local_buffer": _Option(("mix",), _BOOL, (False,)),
    "multibuffer": _Option((), _BOOL, ()),  # The compiler knows it, but num_stages is the switch that is tuned.
    "num_stages": _Option(_KERNEL_TYPES, (1, 2), (2,)),
    "set_workspace_multibuffer": _Option(("mix",), (2, 4), (2, 4)),
    "tile_mix_cube_loop": _Option(("mix",), (2, 4, 8), (2, 4)),
    "tile_mix_vector_loop": _Option(("mix",), (2, 4, 8), (2, 4)),
    "unit_flag": _Option(("cube", "mix"), _BOOL, (False,)),
}
# The GPU options that every triton.Config has, with their defaults. max_autotune's configs don't list them.
_GPU_DEFAULTS = dict(num_ctas=1, num_buffers_warp_spec=0, num_consumer_groups=0, reg_dec_producer=0, reg_inc_consumer=0)
_DEFAULT_NUM_WARPS = 4
_DEFAULT_NUM_STAGES = 3  # of a triton.Config


def ascend_space(
    base_configs: Iterable[Any], kernel_type: str = "mix", **option_lists: Sequence[Any]
) -> list[dict[str, Any]]:
    """What Triton-Ascend's ``max_autotune`` would try for a cube, mix or vector kernel, as flat configs.

    ``base_configs`` are dicts or ``triton.Config``s. Each option that the kernel type has takes the values listed
    for it, or else the base config's value, or else the vendor's default list.
    """
    kind = "mix" if kernel_type == "mixcv" else kernel_type
    if kind not in _KERNEL_TYPES:
        raise BadInput(f"unknown kernel_type {kernel_type!r}: choose from {', '.join(_KERNEL_TYPES)}")
    names = sorted(name for name, option in _OPTIONS.items() if kind in option.kernel_types)
    for name, values in option_lists.items():
        if name not in _OPTIONS:
            raise BadInput(
                f"unknown Ascend option {name}: a {kind} kernel has {', '.join(names)}. "
                "Vary anything else in the base configs"
            )
        if name in names:
            _check(name, values)
    bases = _base_dicts(base_configs)
    if dropped := [name for name in option_lists if name not in names]:
        warnings.warn(f"ignoring the values of {', '.join(dropped)}: not tuned for a {kind} kernel", stacklevel=2)
    configs = []
    for base in bases:
        axes = [option_lists.get(name) or _values_when_unlisted(name, base) for name in names]
        for values in itertools.product(*axes):
            configs.append({**base, **dict(zip(names, values, strict=True))})
    return configs


def _base_dicts(base_configs: Iterable[Any]) -> list[dict[str, Any]]:
    if isinstance(base_configs, str | Mapping) or not isinstance(base_configs, Iterable):
        raise BadInput(f"base_configs must be a grid, or a list of dicts or triton.Configs, not {base_configs!r}")
    bases = []
    for given in base_configs:
        base = dict(as_config(given))
        if not isinstance(given, Mapping):
            base = {name: value for name, value in base.items() if not _is_gpu_default(name, value)}
        base.setdefault("num_warps", _DEFAULT_NUM_WARPS)
        bases.append(base)
    if not bases:
        raise BadInput("base_configs is empty: give at least one config, such as dict(BLOCK=1024)")
    return bases


def _is_gpu_default(name: str, value: Any) -> bool:
    return name in _GPU_DEFAULTS and value == _GPU_DEFAULTS[name]


def _values_when_unlisted(name: str, base: Mapping[str, Any]) -> Sequence[Any]:
    """What to try for an option that the user gave no list for."""
    if name not in base:
        return _OPTIONS[name].default
    if name == "num_stages" and base[name] == _DEFAULT_NUM_STAGES:
        raise BadInput(
            "a base config has num_stages=3, which is triton.Config's default, and Ascend takes only 1 or 2: "
            "set num_stages=2 in the base config, or pass num_stages=[1, 2] to ascend_space"
        )
    _check(name, [base[name]])
    return [base[name]]


def _check(name: str, values: Any) -> None:
    allowed = _OPTIONS[name].allowed
    if not isinstance(values, list | tuple) or not values:
        raise BadInput(f"{name} must be a non-empty list of values from {list(allowed)}, not {values!r}")
    for value in values:
        # The type is checked too, because True == 1 and neither may be given for the other.
        if type(value) is not type(allowed[0]) or value not in allowed:
            raise BadInput(f"{name} can't be {value!r}: choose from {list(allowed)}")
