"""Tells which tool wrote a JSON file, and reads the configs that the tool would run. Nothing in a file is executed."""

from __future__ import annotations

import json
import math
import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.model import Config, Fields, arch_of, is_size
from tunefleet.runtime import table
from tunefleet.starting_points import shapes
from tunefleet.starting_points.shapes import Shape

_TRITON_ENDING = ".autotune.json"
_NOT_PARAMETERS = ("kwargs", "pre_hook", "ir_override")  # of a triton.Config. The last names a file of compiler IR.
_TILELANG_WINNER = "best_config"


class Unusable(Exception):
    """The file gives no config. The message says why, with the file as "it"."""


class OtherContent(Unusable):
    """It is JSON, but not of any format that has configs."""


@dataclass(frozen=True)
class Choice:
    """One config in a file, with as much as the file says of what it was chosen for."""

    config: Config
    format: str
    kernel: str | None = None
    device: str | None = None
    shape: Shape | None = None
    weights: Fields = field(default_factory=Fields)  # the E, N and K in the name of an engine's file


def parse(path: Path, content: bytes, *, named_by_user: bool) -> list[Choice]:
    """Raises ``Unusable``. A bare config counts only if the user named its file, or it has TileLang's name."""
    if not content.strip():
        raise Unusable("it is empty")
    try:
        data = json.loads(content)  # From bytes, which takes care of a BOM and of UTF-16. It reads Triton's Infinity.
    except (ValueError, RecursionError) as error:
        raise Unusable(f"it is not valid JSON ({error})") from None
    try:
        choices = _choices(path, content, data, named_by_user) if isinstance(data, dict) else None
    except BadInput as error:
        raise Unusable(str(error)) from None
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise Unusable(f"it is damaged: {cause}") from None
    if choices is None:
        raise OtherContent("it is no config file of vLLM, SGLang, Triton, TileLang, fla, T4 or tunefleet")
    if not choices:
        raise Unusable("it has no valid config")
    return choices


def _choices(path: Path, content: bytes, data: dict[str, Any], named_by_user: bool) -> list[Choice] | None:
    if data.get("format") == table.FORMAT:
        return _table(path, content)
    if "configs_timings" in data:
        return _triton(path, data)
    if "autotune_entries" in data or "default_config" in data or isinstance(data.get("kwargs"), dict):
        return _fla(path, data)
    if "results" in data and ("schema_version" in data or path.stem.upper().endswith("T4")):
        return _t4(data)
    if any(name.isdecimal() and (row is None or _is_flat(row)) for name, row in data.items()):
        return _engine(path, data)
    if data and _is_flat(data) and (named_by_user or _TILELANG_WINNER in path.stem):
        return [Choice(_config(data), "tilelang")]
    return None


def _is_flat(values: Any) -> bool:
    """As a config is. Only TileLang's compiler options are nested."""
    if not isinstance(values, dict):
        return False
    return not any(isinstance(value, dict) for name, value in values.items() if name != "pass_configs")


def _config(values: Any) -> Config:
    if not isinstance(values, dict):
        raise TypeError(f"{json.dumps(values)[:60]} is not a config")
    if any(isinstance(value, float) and not math.isfinite(value) for value in values.values()):
        raise ValueError("a config has a number that is not finite")
    return Config(values)


def _table(path: Path, content: bytes) -> list[Choice]:
    return [
        Choice(entry.config, "tunefleet", section.kernel, section.target.device, shapes.named(entry.key))
        for section in table.loads(content, path.name)
        for entry in section.entries(list(section.keys))
    ]


def _triton_config(fields: Mapping[str, Any]) -> Config:
    """From the attributes of a ``triton.Config``."""
    options = {name: value for name, value in fields.items() if name not in _NOT_PARAMETERS and value is not None}
    return _config({**fields["kwargs"], **options})


def _triton(path: Path, data: dict[str, Any]) -> list[Choice]:
    """Each config has its median time and two quantiles, or one time. Triton runs the one with the least."""
    timed = [(times[0] if isinstance(times, list) else times, config) for config, times in data["configs_timings"]]
    passed = [(time, config) for time, config in timed if is_size(time) and math.isfinite(time)]
    if not passed:
        return []
    _, fastest = min(passed, key=lambda pair: pair[0])
    kernel = path.name.removesuffix(_TRITON_ENDING) if path.name.endswith(_TRITON_ENDING) else None
    return [Choice(_triton_config(fastest), "triton", kernel, shape=_positional(data.get("key")))]


def _positional(key: Any) -> Shape | None:
    return shapes.positional(key) if isinstance(key, list) else None


def _fla(path: Path, data: dict[str, Any]) -> list[Choice]:
    """fla keeps a file for each kernel in a folder named after the GPU, or in one below that for a Triton version."""
    kernel = str(data.get("kernel_name") or path.stem)
    device = next((folder.name for folder in path.absolute().parents[:2] if arch_of(folder.name)), None)
    choices = [
        Choice(_triton_config(entry["config"]), "fla", kernel, device, _positional(entry.get("autotune_key")))
        for entry in (data.get("autotune_entries") or {}).values()
    ]
    default = data if "kwargs" in data else data.get("default_config")  # Its oldest files are one bare config.
    if default is not None:
        choices.append(Choice(_triton_config(default), "fla", kernel, device))
    return choices


def _t4(data: dict[str, Any]) -> list[Choice]:
    """Only tunefleet's own files say which kernel, key and device they are for."""
    passed = [each for each in data["results"] if each["invalidity"] == "correct" and each.get("correctness", 1)]
    if not passed:
        return []
    about = data.get("metadata") or {}
    kernel, device = (about[name] if isinstance(about.get(name), str) else None for name in ("kernel", "device"))
    shape = shapes.named(about["key"]) if isinstance(about.get("key"), dict) else None
    return [Choice(_config(min(passed, key=_t4_time)["configuration"]), "t4", kernel, device, shape)]


def _t4_time(result: Mapping[str, Any]) -> float:
    """In the file's own unit. A failed measurement may be text."""
    stated = [each.get("value") for each in result.get("measurements") or () if each.get("name") == "time"]
    samples = (result.get("times") or {}).get("runtimes") or []
    for values in (stated, samples):
        if numbers := [value for value in values if is_size(value) and 0 < value < math.inf]:
            return float(statistics.median(numbers))
    return math.inf


def _engine(path: Path, data: dict[str, Any]) -> list[Choice]:
    """A name such as ``E=8,N=3584,device_name=NVIDIA_H100,dtype=fp8_w8a8.json``, and a row for each token count."""
    sizes = {name.upper(): int(size) for name, size in re.findall(r"(?i)(?:^|,)([ENK])=(\d+)", path.stem)}
    device = re.search(r"(?i)device_name=([^,]+)", path.stem.removesuffix("_down"))
    options = shapes.engine_options(path.stem) if sizes else Fields()
    # Where a row is null, SGLang runs a kernel that has no config.
    rows = {int(tokens): row for tokens, row in data.items() if tokens != "triton_version" and row is not None}
    return [
        Choice(_config(row), "engine", None, device and device[1], shapes.engine_row(tokens, options), Fields(sizes))
        for tokens, row in rows.items()
    ]
