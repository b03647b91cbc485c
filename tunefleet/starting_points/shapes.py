"""The three ways in which files say what a config was tuned for, and a kernel's key in each of those ways."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tunefleet.model import Fields, dtype_name, is_size, parse_value
from tunefleet.reports import engines

WEIGHT_SIZES = ("E", "N", "K")  # An engine's file is for one value of each of these that its name has.
_TOKEN_COUNTS = ("M", "m", "num_tokens", "tokens")
# As the engines' file names spell a dtype. They leave out those of 16 bits.
_QUANT_BY_DTYPE = {"float16": "", "bfloat16": "", "float8": "fp8_w8a8", "int8": "int8_w8a8"}


class Spelling(enum.Enum):
    NAMED = enum.auto()  # a key of ours
    POSITIONAL = enum.auto()  # Triton's: the values of the key arguments, and then the tensors' dtypes
    ENGINE = enum.auto()  # vLLM's and SGLang's: a row's number of tokens, and the options in the file's name


class Shape(NamedTuple):
    spelling: Spelling
    sizes: Fields
    options: Fields


def named(key: Mapping[str, Any]) -> Shape:
    sizes = Fields({name: key[name] for name in sorted(key) if is_size(key[name])})
    return Shape(Spelling.NAMED, sizes, Fields({name: value for name, value in key.items() if name not in sizes}))


def positional(items: Iterable[Any]) -> Shape:
    """Later versions of Triton write every item as text. The order of the dtypes depends on how a call is spelt."""
    values = [parse_value(str(item)) for item in items]
    numbers = list(filter(is_size, values))
    others = [str(value) for value in values if not is_size(value)]
    dtypes = {text for text in others if text.startswith("torch.")}
    sizes = Fields({f"{place} of {len(numbers)}": number for place, number in enumerate(numbers, 1)})
    flags = [text for text in others if text not in dtypes]
    return Shape(Spelling.POSITIONAL, sizes, Fields(flags=flags, dtypes=sorted(map(dtype_name, dtypes))))


def engine_row(tokens: int, options: Fields) -> Shape:
    return Shape(Spelling.ENGINE, Fields(M=tokens), options)


def engine_options(stem: str) -> Fields:
    """From a file's name without its ending."""
    dtype = re.search(r"dtype=(\w+)", stem.removesuffix("_down"))
    block = re.search(r"block_shape=\[(\d+), ?(\d+)\]", stem)
    return Fields(
        quant=_quant(dtype[1].removesuffix("_channelwise")) if dtype else "",
        block=[int(block[1]), int(block[2])] if block else None,
        per_channel="per_channel_quant=True" in stem or "_channelwise" in stem,
        down=stem.endswith("_down"),
    )


def _quant(name: str) -> str:
    """From a dtype or a quantization. All kinds of float8 are one."""
    return _QUANT_BY_DTYPE.get(re.sub(r"_e\dm\d\w*", "", dtype_name(name)), name)


def as_engine(key: Fields) -> Shape:
    """The row and the file in which an engine would look for a key's config."""
    quant, block = engines.quantization(key)
    options: dict[str, Any] = dict(
        block=block, per_channel=bool(key.get("per_channel_quant")), down=bool(key.get("down"))
    )
    if "quant" in key or "dtype" in key:
        options["quant"] = _quant(quant)
    tokens = [key[name] for name in _TOKEN_COUNTS if is_size(key.get(name))]
    return Shape(Spelling.ENGINE, Fields(M=tokens[0]) if tokens else Fields(), Fields(options))
