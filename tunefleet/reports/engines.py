"""Sorts winners into the config files of vLLM and SGLang: those of the fused MoE kernel and of the block-fp8 GEMM.

A file is for one weight shape and device, which its name spells out. It has a row for each number of tokens, M, and
the engine passes the nearest row to its own kernel as keyword arguments. This follows vLLM 0.35 and SGLang 1.0.1.
"""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tunefleet.errors import BadInput
from tunefleet.model import Key, Target, plain
from tunefleet.runtime.lookup import Entry, Section
from tunefleet.wording import count, short_key

TITLES = {"vllm": "vLLM", "sglang": "SGLang"}  # by the name of the format, which is also that of the engine's package

Rows = dict[int, dict[str, Any]]  # configs, by the number of tokens

# The dtypes that each engine spells out in a MoE file's name. Files for float16 and bfloat16 name no dtype.
_MOE_DTYPES = {
    "vllm": ("fp8_w8a8", "fp8_w8a16", "int8_w8a16", "int4_w4a16", "float32"),
    "sglang": ("fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16", "float32"),
}
_TILES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")
_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_VENDOR_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack", "grf_mode")

# vLLM names these AMD cards by their PCI id, which a store does not hold. So they are known by torch's names for them.
# Cards that share an id share a name.
_VLLM_AMD_NAMES = {
    r"MI300A": "AMD_Instinct_MI300A",
    r"MI300X ?HF": "AMD_Instinct_MI300X_HF",
    r"MI300X": "AMD_Instinct_MI300X",
    r"MI308X(?! HF)": "AMD_Instinct_MI308X",
    r"MI325X?": "AMD_Instinct_MI325X",
    r"RX 7900( XTX| XT| GRE|M)": "AMD_Radeon_RX7900XTX",
    r"RX 9070": "AMD_Radeon_RX9070XT",
    r"R9700|R9600D": "AMD_Radeon_R9700",
    r"Radeon 8[89]0M": "AMD_Radeon_890M",
    r"Radeon 80[456]0S": "AMD_Radeon_8060S",
}


class Place(NamedTuple):
    """Which of an engine's files a winner belongs in."""

    kind: str  # "moe" or "gemm"
    name: str
    version_folder: str = ""  # such as "triton_3_6_0". Only SGLang's MoE files are kept by Triton version.

    @property
    def path(self) -> str:
        """The file's path within an export's folder."""
        return f"configs/{self.version_folder}/{self.name}" if self.version_folder else self.name


@dataclass
class EngineFiles:
    """The rows that winners give an engine's files. ``collect`` fills it in."""

    engine: str
    rows: dict[Place, Rows] = field(default_factory=dict)
    winners: Counter[str] = field(default_factory=Counter)  # how many went in, by kernel
    notes: list[str] = field(default_factory=list)  # what was left out or changed, and why


class _Winner(NamedTuple):
    section: Section
    entry: Entry

    def __str__(self) -> str:
        return f"{self.section.kernel} {short_key(self.entry.key)} on {self.section.target.device}"


def collect(sections: Sequence[Section], engine: str) -> EngineFiles:
    """The files of ``engine``, "vllm" or "sglang". Raises ``BadInput`` if no winner fits, or two need the same row."""
    files = EngineFiles(engine)
    placed: dict[Place, list[_Winner]] = {}
    left_out: Counter[tuple[str, str]] = Counter()  # by kernel and reason
    for section in sections:
        for entry in section.entries(section.sorted_keys()):
            reason = _why_unfit(engine, entry)
            if reason:
                left_out[section.kernel, reason] += 1
            else:
                placed.setdefault(_place(engine, section, entry.key), []).append(_Winner(section, entry))
                files.winners[section.kernel] += 1
    for (kernel, reason), number in left_out.items():
        files.notes.append(f"Left out {count(number, 'winner')} of {kernel}: {reason}.")
    if not placed:
        raise BadInput(
            f"{engine} files need a kernel with {', '.join(_TILES)} in its configs, and the key fields M, E and N "
            f"(fused MoE) or M, N, K and block_shape (block-fp8 GEMM). {' '.join(files.notes)}"
        )
    for place, winners in placed.items():
        files.rows[place] = _rows(engine, place, winners)
        files.notes += _remarks(engine, place, winners)
    files.notes += _check_down_files(files)
    files.notes = list(dict.fromkeys(files.notes))
    return files


def dumps(rows: Rows) -> str:
    """A file's text. The order matters: of two rows that are equally near, both engines take the first."""
    return json.dumps({str(tokens): rows[tokens] for tokens in sorted(rows)}, indent=4) + "\n"


def loads(text: str | bytes) -> Rows:
    """A file's rows. Raises ``ValueError`` if it is no such file."""
    body = json.loads(text)
    if not isinstance(body, dict):
        raise ValueError("it is not a JSON object")
    body.pop("triton_version", None)
    if not all(isinstance(config, dict) for config in body.values()):
        raise ValueError("a row is not a config")
    return {int(tokens): config for tokens, config in body.items()}


def _kind(key: Key) -> str:
    return "moe" if "E" in key else "gemm"


def _quant(key: Key) -> str:
    return str(key.get("quant") or key.get("dtype", "float16"))


def _stated_block(key: Key) -> Any:
    """The size of a block of weights that share a scale, under any of the names that the engines' own code uses."""
    for along_n, along_k in (("block_n", "block_k"), ("group_n", "group_k")):
        if "block_shape" not in key and along_n in key and along_k in key:
            return [key[along_n], key[along_k]]
    return key.get("block_shape")


def _block(key: Key) -> list[int] | None:
    """The key's ``[block_n, block_k]``, or None if it has none. As in the engines, a 0 in it means none."""
    block = _stated_block(key)
    is_pair = isinstance(block, list) and len(block) == 2
    return block if is_pair and all(type(size) is int and size > 0 for size in block) else None


def quantization(key: Key) -> tuple[str, list[int] | None]:
    """A key's quantization or else its dtype, and its block shape."""
    return _quant(key), _block(key)


def device_names(target: Target) -> set[str]:
    """What the engines' files call a device."""
    return {_device_name(engine, kind, target) for engine in TITLES for kind in ("moe", "gemm")}


def _why_unfit(engine: str, entry: Entry) -> str | None:
    """Why a winner has no place in the engine's files, or None if it has one."""
    key, kind = entry.key, _kind(entry.key)
    sizes = ("M", "E", "N") if kind == "moe" else ("M", "N", "K")
    if missing := [name for name in sizes if type(key.get(name)) is not int]:
        return f"the key has no whole number for {', '.join(missing)}"
    block = _block(key)
    if kind == "gemm" and block is None:
        return "the key has neither E nor a block_shape such as [128, 128], so it is no MoE and no block-fp8 GEMM"
    if kind == "gemm" and not _quant(key).startswith(("fp8_w8a8", "float8")):
        return f"it is for {_quant(key)}, and a block-fp8 GEMM has a float8 dtype or the key field quant=fp8_w8a8"
    if missing := [name for name in _TILES if type(entry.config.get(name)) is not int or entry.config[name] < 1]:
        return f"the config has no size for {', '.join(missing)}"
    # These kernels apply one scale to a whole tile along K. Only vLLM's MoE shrinks a tile that spans several blocks.
    one_scale = kind == "gemm" or (engine == "sglang" and _quant(key).endswith("w8a8"))
    if block and one_scale and block[1] % entry.config["BLOCK_SIZE_K"]:
        return (
            f"{TITLES[engine]}'s kernel gives wrong results unless BLOCK_SIZE_K divides the block's {block[1]}; "
            "rule the other sizes out with where=, and tune again"
        )
    return None


def _vllm_amd_name(target: Target) -> str | None:
    for pattern, name in _VLLM_AMD_NAMES.items():
        if re.search(rf"\b({pattern})\b", target.device.replace("_", " ")):
            return name
    return None


def _device_name(engine: str, kind: str, target: Target) -> str:
    if engine == "sglang":
        return re.sub(r"[ /]", "_", target.device)
    name = _vllm_amd_name(target) or re.sub(r"[\s/]+", "_", target.device)
    # All variants of the H200 share their MoE files, but not their GEMM files.
    return "NVIDIA_H200" if kind == "moe" and "H200" in name.split("_") else name


def _place(engine: str, section: Section, key: Key) -> Place:
    """The file in which the engine looks for a key's config."""
    kind, block = _kind(key), _block(key)
    device = _device_name(engine, kind, section.target)
    comma = "," if engine == "vllm" else ", "
    block_part = f",block_shape=[{block[0]}{comma}{block[1]}]" if block else ""
    if kind == "gemm":
        return Place(kind, f"N={key['N']},K={key['K']},device_name={device},dtype=fp8_w8a8{block_part}.json")

    quant, stated = _quant(key), _stated_block(key)
    if quant not in (*_MOE_DTYPES[engine], "float16", "bfloat16"):
        choices = ", ".join(_MOE_DTYPES[engine])
        raise BadInput(f"{engine} has no MoE files for {quant}: give the key a field quant: {choices}")
    if stated and not block and not (isinstance(stated, list) and 0 in stated):
        raise BadInput(f"block_shape must be a list of two sizes, such as [128, 128], not {stated!r}")
    # Two int4 weights are packed into each element, and only vLLM counts both.
    width = 2 * key["N"] if engine == "vllm" and quant == "int4_w4a16" else key["N"]
    name = f"E={key['E']},N={width},device_name={device}"
    if quant in _MOE_DTYPES[engine]:
        name += f",dtype={quant}"
    name += block_part
    if engine == "sglang" and key.get("per_channel_quant"):
        name += ",per_channel_quant=True"
    if key.get("down"):
        name += "_down"
    return Place(kind, f"{name}.json", _version_folder(section) if engine == "sglang" else "")


def _version_folder(section: Section) -> str:
    version = re.match(r"\d+(\.\d+)*", str(section.target.toolchain.get("triton", "")))
    if version is None:
        raise BadInput(f"sglang files are kept by Triton version, and {section.kernel} was tuned with no Triton")
    return f"triton_{version[0].replace('.', '_')}"


def required_parameters(engine: str, kind: str) -> dict[str, int]:
    """What every row needs beside its tiles, with the values that do what a kernel without the parameter does."""
    if engine == "vllm" and kind == "moe":  # Its kernel for group-quantized weights has no default for SPLIT_K.
        return {"GROUP_SIZE_M": 1, "SPLIT_K": 1}
    return {"GROUP_SIZE_M": 1}


def _row(engine: str, kind: str, winner: _Winner) -> dict[str, Any]:
    """A config as the engine's kernel takes it. A launch fails on a parameter that is unknown, or missing."""
    config = winner.entry.config
    required = required_parameters(engine, kind)
    optional = [*_TILES, *_LAUNCH_OPTIONS, *_VENDOR_OPTIONS]
    # In SGLang's GEMM, either of these selects a Hopper kernel that takes both. Its other kernels take neither.
    splits_or_swaps = config.get("SPLIT_K", 1) != 1 or config.get("SWAP_AB")
    if kind == "moe":
        optional.append("USE_TMA")
    elif engine == "sglang" and winner.section.target.arch == "sm_90" and splits_or_swaps:
        optional += ["SPLIT_K", "SWAP_AB"]
    known = {name: plain(value) for name, value in config.items() if name in optional or name in required}
    return dict(sorted({**required, **known}.items()))


def _rows(engine: str, place: Place, winners: Sequence[_Winner]) -> Rows:
    first_by_tokens: dict[int, _Winner] = {}
    for winner in winners:
        first = first_by_tokens.setdefault(winner.entry.key["M"], winner)
        if first.entry.config == winner.entry.config:
            continue
        if first.section.kernel != winner.section.kernel:
            fix = "name one of the kernels"
        elif first.section.target.device != winner.section.target.device:
            fix = "choose one device with --arch, or tune each under its own --tag"
        else:
            fix = "tune one model under each --tag, and export one tag"
        raise BadInput(f"{first} and {winner} have different winners but the same place in {place.path}: {fix}")
    return {tokens: _row(engine, place.kind, winner) for tokens, winner in first_by_tokens.items()}


def _remarks(engine: str, place: Place, winners: Sequence[_Winner]) -> list[str]:
    """What the user can't tell from one file: how it differs from its winners, and whether its name is in doubt."""
    notes = []
    sources: dict[tuple[str, str, Key], _Winner] = {}
    for winner in winners:
        kernel, target, config = winner.section.kernel, winner.section.target, winner.entry.config
        row = _row(engine, place.kind, winner)
        if dropped := ", ".join(name for name in config if name not in row):
            notes.append(f"Left {dropped} out of configs of {kernel}: {TITLES[engine]}'s kernel would not launch.")
        if added := ", ".join(f"{name}={value}" for name, value in row.items() if name not in config):
            notes.append(f"Added {added} to configs of {kernel}, for {TITLES[engine]}'s kernel.")
        if engine == "vllm" and target.arch.startswith("gfx") and not _vllm_amd_name(target):
            notes.append(
                f"vLLM names AMD cards by PCI id or as amd-smi does, so it may not call this one {target.device!r}. "
                "If its log says 'Config file not found at', rename the files to the device_name shown there."
            )
        shape = Key({name: value for name, value in winner.entry.key.items() if name != "M"})
        sources.setdefault((kernel, target.device, shape), winner)
    if len(sources) > 1:
        first, second, *_ = sources.values()
        notes.append(f"{place.path} mixes winners that its name can't tell apart, such as {first} and {second}.")
    return notes


def _nearest_row(rows: Rows, tokens: int) -> dict[str, Any]:
    """The row that the engine runs."""
    return rows[min(rows, key=lambda listed: abs(listed - tokens))]


def aligned_down_rows(up: Rows, down: Rows) -> Rows:
    """The second GEMM's rows, changed so that at every M the engine finds the first GEMM's BLOCK_SIZE_M in them.

    It takes the nearest row of each file apart. So rows are added where the two files would change over at different M.
    """
    if not down or not up or not all("BLOCK_SIZE_M" in row for row in up.values()):
        return down

    def wanted(tokens: int) -> dict[str, Any]:
        return _nearest_row(down, tokens) | {"BLOCK_SIZE_M": _nearest_row(up, tokens)["BLOCK_SIZE_M"]}

    def differs(rows: Rows, tokens: int) -> bool:
        return bool(_nearest_row(rows, tokens)["BLOCK_SIZE_M"] != wanted(tokens)["BLOCK_SIZE_M"])

    rows = {tokens: wanted(tokens) for tokens in sorted({*up, *down})}
    for low, high in itertools.pairwise(sorted(up)):
        halfway = (low + high) // 2
        if differs(rows, halfway) or differs(rows, halfway + 1):
            rows = dict(sorted((rows | {halfway: wanted(halfway), halfway + 1: wanted(halfway + 1)}).items()))
    is_same = all(_nearest_row(down, tokens) == row for tokens, row in rows.items())
    return down if is_same else rows


def _check_down_files(files: EngineFiles) -> list[str]:
    """A ``_down`` file has the configs of a MoE layer's second GEMM. Both GEMMs run with the first's BLOCK_SIZE_M."""
    notes = []
    for place, down in files.rows.items():
        if not place.name.endswith("_down.json"):
            continue
        up = files.rows.get(place._replace(name=place.name.removesuffix("_down.json") + ".json"), {})
        shared = sorted(up.keys() & down.keys())
        differing = ", ".join(str(m) for m in shared if up[m]["BLOCK_SIZE_M"] != down[m]["BLOCK_SIZE_M"])
        if differing and files.engine == "sglang":
            raise BadInput(
                f"sglang needs the same BLOCK_SIZE_M for both GEMMs, and {place.path} differs at M={differing}: "
                "tune them as one kernel"
            )
        if differing:
            notes.append(f"vLLM will replace BLOCK_SIZE_M in {place.path} with the first GEMM's, at M={differing}.")
        is_read = place.name.endswith(",dtype=fp8_w8a8,block_shape=[128,128]_down.json")
        if files.engine == "vllm" and not (is_read and all(row.get("USE_TMA") for row in down.values())):
            notes.append(
                f"vLLM will ignore some or all of {place.path}: it runs a down config only on Hopper, for fp8_w8a8 "
                "with block_shape [128, 128], and if the config has USE_TMA=True."
            )
    return notes
