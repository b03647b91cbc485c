"""Writes winners in other tools' formats: Python, CSV, the fused MoE files of vLLM and SGLang, and T4.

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
from tunefleet.errors import BadInput
from tunefleet.model import Config, Key, canonical, digest, is_size, plain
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


# The dtypes that each server spells out in a file's name. Files for float16 and bfloat16 name no dtype.
_MOE_DTYPES = {
    "vllm": ("fp8_w8a8", "fp8_w8a16", "int8_w8a16", "int4_w4a16", "float32"),
    "sglang": ("fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16", "float32"),
}
_MOE_TILES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")


def _moe_file(consumer: str, section: Section, key: Key) -> str:
    """The path at which vLLM or SGLang looks for a key's config."""
    dtype = key.get("quant") or key.get("dtype", "float16")
    if dtype not in (*_MOE_DTYPES[consumer], "float16", "bfloat16"):
        raise BadInput(
            f"{consumer} has no files for {dtype}: give the key a field quant: {', '.join(_MOE_DTYPES[consumer])}"
        )
    block = key.get("block_shape")
    if block and not (isinstance(block, list) and all(map(is_size, block))):
        raise BadInput(f"block_shape must be a list of sizes, not {block!r}")
    suffix = f",dtype={dtype}" if dtype in _MOE_DTYPES[consumer] else ""
    if block and all(block):
        comma = "," if consumer == "vllm" else ", "
        suffix += f",block_shape={json.dumps(block, separators=(comma, ':'))}"
    if consumer == "vllm":
        return _vllm_file(section, key, dtype=dtype, suffix=suffix)
    return _sglang_file(section, key, suffix)


def _vllm_file(section: Section, key: Key, *, dtype: str, suffix: str) -> str:
    device = re.sub(r"[\s/]+", "_", section.target.device)
    if "H200" in device.split("_"):  # vLLM has one name for all variants of the H200.
        device = "NVIDIA_H200"
    width = 2 * key["N"] if dtype == "int4_w4a16" else key["N"]
    return f"E={key['E']},N={width},device_name={device}{suffix}.json"


def _sglang_file(section: Section, key: Key, suffix: str) -> str:
    device = re.sub(r"[ /]", "_", section.target.device)
    name = f"E={key['E']},N={key['N']},device_name={device}{suffix}"
    if key.get("per_channel_quant"):
        name += ",per_channel_quant=True"
    if key.get("down"):
        name += "_down"
    version = re.match(r"\d+(\.\d+)*", str(section.target.toolchain.get("triton", "")))
    if version is None:
        raise BadInput(f"sglang files are kept by Triton version, and {section.kernel} was tuned with no Triton")
    return f"configs/triton_{version[0].replace('.', '_')}/{name}.json"


def _is_moe(entry: Entry) -> bool:
    has_sizes = all(type(entry.key.get(name)) is int for name in ("M", "E", "N"))
    return has_sizes and all(name in entry.config for name in _MOE_TILES)


def _check_up_and_down_agree(files: dict[str, dict[int, Entry]]) -> None:
    """SGLang keeps the second GEMM's configs in a ``_down`` file, and needs the same BLOCK_SIZE_M in both."""
    for name, down in files.items():
        up = files.get(name.replace("_down.json", ".json"), {})
        for tokens in up.keys() & down.keys():
            if up[tokens].config["BLOCK_SIZE_M"] != down[tokens].config["BLOCK_SIZE_M"]:
                raise BadInput(
                    f"sglang needs the same BLOCK_SIZE_M for both GEMMs, and {name} differs: tune them as one kernel"
                )


def fused_moe(sections: Sequence[Section], consumer: str) -> dict[str, str]:
    """The config files of the fused MoE kernel of ``consumer``, "vllm" or "sglang", by their paths.

    They come from kernels whose keys have M (tokens), E (experts) and N (the intermediate size after gating).
    """
    files: dict[str, dict[int, Entry]] = {}  # by path, and then by the number of tokens
    for section in sections:
        for entry in filter(_is_moe, _entries(section)):
            name = _moe_file(consumer, section, entry.key)
            first = files.setdefault(name, {}).setdefault(entry.key["M"], entry)
            if first.config != entry.config:
                raise BadInput(
                    f"{first.key} and {entry.key} have different winners but the same place in {name}: "
                    "tune one model under each --tag, and export one tag"
                )
    if not files:
        raise BadInput(
            f"{consumer} files need a kernel with the key fields M, E and N, and {', '.join(_MOE_TILES)} in its configs"
        )
    _check_up_and_down_agree(files)
    # The order matters: of two token counts that are equally near, both servers take the one that comes first.
    bodies = {
        name: {str(tokens): plain(by_tokens[tokens].config) for tokens in sorted(by_tokens)}
        for name, by_tokens in files.items()
    }
    return {name: json.dumps(body, indent=4) + "\n" for name, body in bodies.items()}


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
