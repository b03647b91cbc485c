"""The flags that commands share, and the NAME=VALUE words that make cases and keys."""

import itertools
import json
import math
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tunefleet.errors import BadInput
from tunefleet.model import MAX_CASES, parse_value, split_list
from tunefleet.wording import PER_TENSOR_FIELDS

Store = Annotated[
    str | None,
    typer.Option(
        metavar="PATH|URL", help="SQLite path or PostgreSQL URL. Default: TUNEFLEET_STORE, or your data folder."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
Tag = Annotated[str, typer.Option(metavar="NAME", help="Winners under one tag never change those under another.")]
Arch = Annotated[
    str | None, typer.Option(metavar="NAME", help="An architecture (sm_90, cpu) or a device model (h100).")
]
Archs = Annotated[
    list[str] | None,
    typer.Option("--arch", metavar="NAMES", help="Architectures (sm_90, cpu) or device models (h100). Default: all."),
]
Ray = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS", help="HOST:PORT, auto, or local for a private cluster. Default: RAY_ADDRESS, or no Ray."
    ),
]
Wait = Annotated[str | None, typer.Option(metavar="TIME", help="How long to wait for a missing or busy device.")]
Budget = Annotated[str | None, typer.Option(metavar="TIME", help="End within this time, such as 20m.")]
MaxDevices = Annotated[int | None, typer.Option(metavar="N", help="Use at most this many of each model.")]
CompileWorkers = Annotated[int | None, typer.Option(metavar="N", help="For each host. Default: its spare cores.")]
MaxShapes = Annotated[
    int | None, typer.Option(metavar="N", help="Tune at most this many shapes of each recorded kernel. Default: 32.")
]
StartFrom = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="A file or folder of another tool's configs, to try first. May be repeated."),
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show what compilers and your code print.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the plan. Measure and store nothing.")]
Timeout = Annotated[
    str | None, typer.Option(metavar="SECONDS", help="The limit for each stage of a trial. Default: 60.")
]
Workload = Annotated[
    str, typer.Argument(metavar="WORKLOAD", help="A recording, FILE.py:NAME, package.module:NAME, or a built-in.")
]
Kernel = Annotated[str, typer.Argument(metavar="KERNEL", help="module:name, or a short name that is unique.")]
CaseWords = Annotated[
    list[str] | None,
    typer.Argument(metavar="[NAME=V1,V2]...", help="The workload's parameters. Lists cross into cases."),
]
KeyWords = Annotated[
    list[str] | None, typer.Argument(metavar="[NAME=VALUE]...", help="Key fields. Those left out match anything.")
]

MAX_ID = 2**62  # A larger id could overflow the database's integers.

_LAYOUTS = {"contiguous", "padded", "transposed", "strided"}
_THOUSANDS = re.compile(r"(^|,)[1-9]\d{0,2},0\d\d(,|$)")  # Nobody lists 4 and 96 as 4,096.


def cases(words: list[str] | None) -> list[dict[str, Any]]:
    """The cases in words such as ``M=16,256 N=64``. The names are the workload's own, so every comma makes a list."""
    return _crossed(words, is_one_value=lambda name, text: False)


def combinations(words: list[str] | None) -> list[dict[str, Any]]:
    """The keys in words such as ``M=16,256 layout=contiguous,transposed``, of which there are two."""
    return _crossed(words, is_one_value=_describes_each_tensor)


def _describes_each_tensor(name: str, text: str) -> bool:
    """A kernel may have a ``layout`` of its own, with other words."""
    return name == "dtypes" or (name in PER_TENSOR_FIELDS and _LAYOUTS.issuperset(text.split(",")))


def _crossed(words: list[str] | None, is_one_value: Callable[[str, str], bool]) -> list[dict[str, Any]]:
    """Every combination of the words' values."""
    axes: dict[str, list[Any]] = {}
    for word in words or ():
        name, equals, text = word.partition("=")
        if (field := name.partition("[")[0]) != name and field in PER_TENSOR_FIELDS:
            raise BadInput(f"{name} is only how a table shortens {field}: give all of {field}, as --json shows it")
        if not equals or not name.isidentifier():
            raise BadInput(f"can't read {word!r}: write NAME=VALUE, such as M=256 or M=16,256")
        if name in axes:
            raise BadInput(f"{name} is given twice: write its values as one list, such as {name}=16,256")
        if _THOUSANDS.search(text):
            raise BadInput(f"a comma makes a list, so write the numbers in {word!r} with no thousands separator")
        items = [text] if is_one_value(name, text) else split_list(text)
        if not all(item.strip() for item in items):
            raise BadInput(f"{word!r} has an empty value")
        axes[name] = [parse_value(item) for item in items]
    if (count := math.prod(map(len, axes.values()))) > MAX_CASES:
        raise BadInput(f"these lists cross into {count:,} combinations, and the limit is {MAX_CASES:,}")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def one_combination(words: list[str] | None) -> dict[str, Any]:
    """The values in NAME=VALUE words, for a command that takes no lists."""
    first, *others = _crossed(words, is_one_value=lambda name, text: name in PER_TENSOR_FIELDS)
    if others:
        raise BadInput("this command takes one value for each name, not a list")
    return first


def config_values(texts: list[str]) -> dict[str, Any]:
    """Reads ``--config``: NAME=VALUE words with spaces or commas between them, or JSON as ``best --json`` gives it."""
    text = " ".join(texts).strip()
    if not text.startswith("{"):
        return one_combination(re.split(r"[\s,]+(?=\w+=)", text))
    try:
        return dict(json.loads(text))
    except ValueError as error:
        raise BadInput(f"--config is not valid JSON: {error}") from None
