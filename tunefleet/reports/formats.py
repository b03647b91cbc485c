"""Winners in other tools' formats. Users' text stays text in code, in a spreadsheet and in a file name."""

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

_TRITON_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


def _entries(section: Section) -> Sequence[Entry]:
    return section.entries(section.sorted_keys())


def _literal(value: Any) -> Any:
    """With tuples for lists, as keys need and kernels expect."""
    if isinstance(value, dict):
        return {name: _literal(item) for name, item in value.items()}
    return tuple(map(_literal, value)) if isinstance(value, list | tuple) else value


def _as_triton(config: Config) -> str:
    kwargs = {name: value for name, value in _literal(config).items() if name not in _TRITON_OPTIONS}
    return f"triton.Config({kwargs!r}{''.join(f', {n}={plain(config[n])!r}' for n in _TRITON_OPTIONS if n in config)})"


def python(sections: Sequence[Section]) -> str:
    """For each kernel and device, a dict from key to config, and for Triton kernels the list for triton.autotune."""
    lines, names, needs_triton = [], set(), False
    for section in sections:
        stem = re.sub(r"[^A-Z0-9]+", "_", f"{section.kernel.rpartition(':')[2]} {section.target.device}".upper()).strip(
            "_"
        )
        name = stem if stem[:1].isalpha() else f"KERNEL_{stem}"
        name += f"_{digest(section.kernel, section.target.device)[:6].upper()}" * (name in names)
        names.add(name)
        entries = _entries(section)
        fields = sorted({field for entry in entries for field in entry.key})
        lines += [
            "",
            f"# {section.kernel!r} on {section.target.device!r}",
            f"{name}_KEY = {tuple(fields)!r}",
            f"{name} = {{",
        ]
        for entry in entries:
            key = tuple(canonical(v) if isinstance(v := entry.key.get(f), dict) else _literal(v) for f in fields)
            lines.append(f"    {key!r}: {_literal(entry.config)!r},{'' if entry.verified else '  # unverified'}")
        lines.append("}")
        if all("num_warps" in entry.config for entry in entries):
            needs_triton = True
            lines += [
                f"{name}_CONFIGS = [",
                *(f"    {_as_triton(c)}," for c in dict.fromkeys(e.config for e in entries)),
                "]",
            ]
    return "\n".join(
        ['"""Tuned configs, written by tunefleet export."""', *["", "import triton"] * needs_triton, *lines, ""]
    )


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    value = canonical(value) if isinstance(value, list | dict) else value
    return (
        f"'{value}"
        if isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r"))
        else value
    )


def csv(sections: Sequence[Section]) -> str:
    rows = [
        {
            **dict(kernel=section.kernel, device=section.target.device, arch=section.target.arch),
            **{f"key.{name}": value for name, value in entry.key.items()},
            **{f"config.{name}": value for name, value in entry.config.items()},
            **dict(time_us=entry.time_us and round(entry.time_us, 3), verified=entry.verified),
        }
        for section in sections
        for entry in _entries(section)
    ]
    named = [
        sorted({name for row in rows for name in row if name.startswith(prefix)}) for prefix in ("key.", "config.")
    ]
    text = io.StringIO()
    writer = csv_module.DictWriter(text, ["kernel", "device", "arch", *named[0], *named[1], "time_us", "verified"])
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


_MOE_DTYPES = {
    "vllm": ("fp8_w8a8", "fp8_w8a16", "int8_w8a16", "int4_w4a16", "float32"),
    "sglang": ("fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16", "float32"),
}
_MOE_TILES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")


def _moe_file(consumer: str, section: Section, key: Key) -> str:
    device, dtype = section.target.device, key.get("quant") or key.get("dtype", "float16")
    if dtype not in (*_MOE_DTYPES[consumer], "float16", "bfloat16"):
        raise BadInput(
            f"{consumer} has no files for {dtype}: give the key a field quant: {', '.join(_MOE_DTYPES[consumer])}"
        )
    if consumer == "vllm":
        device = re.sub(r"[\s/]+", "_", device)
        device = "NVIDIA_H200" if "H200" in device.split("_") else device
    else:
        device = re.sub(r"[ /]", "_", device)
    width = key["N"] * (2 if consumer == "vllm" and dtype == "int4_w4a16" else 1)
    name = f"E={key['E']},N={width},device_name={device}" + f",dtype={dtype}" * (dtype in _MOE_DTYPES[consumer])
    block = key.get("block_shape")
    if block and not (isinstance(block, list) and all(map(is_size, block))):
        raise BadInput(f"block_shape must be a list of sizes, not {block!r}")
    if block and all(block):
        name += f",block_shape={json.dumps(block, separators=(',' if consumer == 'vllm' else ', ', ':'))}"
    if consumer == "vllm":
        return f"{name}.json"
    name += ",per_channel_quant=True" * bool(key.get("per_channel_quant")) + "_down" * bool(key.get("down"))
    version = re.match(r"\d+(\.\d+)*", str(section.target.toolchain.get("triton", "")))
    if version is None:
        raise BadInput(f"sglang files are kept by Triton version, and {section.kernel} was tuned with no Triton")
    return f"configs/triton_{version[0].replace('.', '_')}/{name}.json"


def fused_moe(sections: Sequence[Section], consumer: str) -> dict[str, str]:
    """From kernels whose keys have M (tokens), E (experts) and N (the intermediate size after gating)."""
    files: dict[str, dict[int, tuple[Key, Config]]] = {}
    for section in sections:
        for entry in _entries(section):
            if all(type(entry.key.get(name)) is int for name in "MEN") and all(
                name in entry.config for name in _MOE_TILES
            ):
                name = _moe_file(consumer, section, entry.key)
                other, config = files.setdefault(name, {}).setdefault(entry.key["M"], (entry.key, entry.config))
                if config != entry.config:
                    raise BadInput(
                        f"{other} and {entry.key} have different winners but the same place in {name}: "
                        "tune one model under each --tag, and export one tag"
                    )
    if not files:
        raise BadInput(
            f"{consumer} files need a kernel with the key fields M, E and N, and {', '.join(_MOE_TILES)} in its configs"
        )
    for name, down in files.items():
        up = files.get(name.replace("_down.json", ".json"), {})
        if any(up[tokens][1]["BLOCK_SIZE_M"] != down[tokens][1]["BLOCK_SIZE_M"] for tokens in up.keys() & down.keys()):
            raise BadInput(
                f"sglang needs the same BLOCK_SIZE_M for both GEMMs, and {name} differs: tune them as one kernel"
            )
    # Of two token counts that are equally near, the loaders take the earlier.
    bodies = {
        name: {str(tokens): plain(by_tokens[tokens][1]) for tokens in sorted(by_tokens)}
        for name, by_tokens in files.items()
    }
    return {name: json.dumps(body, indent=4) + "\n" for name, body in bodies.items()}


_INVALIDITY = {"ok": "correct", "wrong": "correctness", "compile_error": "compile", "timeout": "timeout"}


def _t4_result(trial: Trial) -> dict[str, Any]:
    times_ms = [trial.time_us / 1e3] if trial.time_us else []
    # The schema spells it one way, and Kernel Tuner the other.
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
    """A file for each search, since the format has no place for a shape or a device in a result."""
    files = {}
    for trials in filter(None, searches):
        first = trials[0]
        about = dict(kernel=first.kernel, key=plain(first.key), case=plain(first.case), device=first.target.device)
        stem = re.sub(r"[^\w=-]+", "_", f"{first.kernel} {first.target.device} {first.case}", flags=re.ASCII)[
            :150
        ].lstrip("_-")
        document = dict(
            schema_version="1.0.0",
            metadata={"timeunit": "milliseconds", **about},
            results=list(map(_t4_result, trials)),
        )
        files[f"{stem}-{digest(about)[:6]}_T4.json"] = json.dumps(document, indent=1) + "\n"
    return files
