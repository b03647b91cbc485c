"""Writes winners in other tools' formats: Python, CSV and T4. Those of vLLM and SGLang are in ``engines``.

Text from users is escaped, so that it can't become code, a spreadsheet formula or a path.
"""

from __future__ import annotations

import csv as csv_module
import io
import json
import re
from collections.abc import Sequence
from typing import Any

from tunefleet.db.trials import Trial
from tunefleet.model import Config, canonical, digest, plain
from tunefleet.runtime.lookup import Entry, Section

# The values that `triton.Config` takes as arguments of its own, and not in its dict.
_TRITON_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


def _entries(section: Section) -> Sequence[Entry]:
    return section.entries(section.sorted_keys())


def _literal(value: Any) -> Any:
    """The value with tuples in place of lists, since dict keys must be hashable and kernels expect tuples."""
    if isinstance(value, dict):
        return {name: _literal(item) for name, item in value.items()}
    return tuple(map(_literal, value)) if isinstance(value, list | tuple) else value


def _as_triton(config: Config) -> str:
    kwargs = {name: value for name, value in _literal(config).items() if name not in _TRITON_OPTIONS}
    options = "".join(f", {name}={plain(config[name])!r}" for name in _TRITON_OPTIONS if name in config)
    return f"triton.Config({kwargs!r}{options})"


def _variable_name(section: Section, taken: set[str]) -> str:
    """A Python name for a kernel on a device model, which is not among those ``taken``."""
    words = f"{section.kernel.rpartition(':')[2]} {section.target.device}"
    name = re.sub(r"[^A-Z0-9]+", "_", words.upper()).strip("_")
    if not name[:1].isalpha():
        name = f"KERNEL_{name}"
    if name in taken:
        name += f"_{digest(section.kernel, section.target.device)[:6].upper()}"
    return name


def _dict_lines(name: str, entries: Sequence[Entry]) -> list[str]:
    """The source of a dict from tuples of key values to configs, and of the tuple of those values' names."""
    fields = sorted({field for entry in entries for field in entry.key})
    lines = [f"{name}_KEY = {tuple(fields)!r}", f"{name} = {{"]
    for entry in entries:
        values = (entry.key.get(field) for field in fields)
        key = tuple(canonical(value) if isinstance(value, dict) else _literal(value) for value in values)
        comment = "" if entry.verified else "  # unverified"
        lines.append(f"    {key!r}: {_literal(entry.config)!r},{comment}")
    return [*lines, "}"]


def python(sections: Sequence[Section]) -> str:
    """For each kernel and device, a dict from key to config, and for Triton kernels the list for triton.autotune."""
    lines = []
    names: set[str] = set()
    needs_triton = False
    for section in sections:
        name = _variable_name(section, names)
        names.add(name)
        entries = _entries(section)
        lines += ["", f"# {section.kernel!r} on {section.target.device!r}", *_dict_lines(name, entries)]
        if all("num_warps" in entry.config for entry in entries):
            needs_triton = True
            configs = dict.fromkeys(entry.config for entry in entries)
            lines += [f"{name}_CONFIGS = [", *(f"    {_as_triton(config)}," for config in configs), "]"]
    header = ['"""Tuned configs, written by tunefleet export."""']
    if needs_triton:
        header += ["", "import triton"]
    return "\n".join([*header, *lines, ""])


def _cell(value: Any) -> Any:
    """A value for a CSV cell. Text that starts like a formula gets a leading quote, or a spreadsheet would run it."""
    if isinstance(value, list | dict):
        value = canonical(value)
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value


def csv(sections: Sequence[Section]) -> str:
    """One row for each winner, with a column for each key field and each config parameter."""
    rows = [
        {
            "kernel": section.kernel,
            "device": section.target.device,
            "arch": section.target.arch,
            **{f"key.{name}": value for name, value in entry.key.items()},
            **{f"config.{name}": value for name, value in entry.config.items()},
            "time_us": None if entry.time_us is None else round(entry.time_us, 3),
            "verified": entry.verified,
        }
        for section in sections
        for entry in _entries(section)
    ]
    names = sorted({name for row in rows for name in row})
    key_columns = [name for name in names if name.startswith("key.")]
    config_columns = [name for name in names if name.startswith("config.")]
    text = io.StringIO()
    columns = ["kernel", "device", "arch", *key_columns, *config_columns, "time_us", "verified"]
    writer = csv_module.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


_MAX_STEM_CHARS = 150
# T4's word for each status. All others are "runtime".
_INVALIDITY = {"ok": "correct", "wrong": "correctness", "compile_error": "compile", "timeout": "timeout"}


def _t4_result(trial: Trial) -> dict[str, Any]:
    times_ms = [trial.time_us / 1e3] if trial.time_us else []
    # The T4 schema and Kernel Tuner have different names for the compile time, so both are written.
    compiling = dict.fromkeys(("compilation_time", "compilation"), 1e3 * (trial.compile_s or 0))
    return {
        "configuration": plain(trial.config),
        "times": {**compiling, "runtimes": times_ms},
        "invalidity": _INVALIDITY.get(trial.status, "runtime"),
        "correctness": int(trial.status == "ok"),
        "objectives": ["time"],
        "measurements": [{"name": "time", "value": time_ms, "unit": "ms"} for time_ms in times_ms],
    }


def t4(searches: Sequence[Sequence[Trial]]) -> dict[str, str]:
    """Every trial, in the T4 format that autotuners share results in.

    There is a file for each search, since a T4 result has no place for a shape or a device.
    """
    files = {}
    for trials in searches:
        if not trials:
            continue
        first = trials[0]
        about = dict(kernel=first.kernel, key=plain(first.key), case=plain(first.case), device=first.target.device)
        stem = re.sub(r"[^\w=-]+", "_", f"{first.kernel} {first.target.device} {first.case}", flags=re.ASCII)
        stem = stem[:_MAX_STEM_CHARS].lstrip("_-")
        document = dict(
            schema_version="1.0.0",
            metadata={"timeunit": "milliseconds", **about},
            results=list(map(_t4_result, trials)),
        )
        files[f"{stem}-{digest(about)[:6]}_T4.json"] = json.dumps(document, indent=1) + "\n"
    return files
