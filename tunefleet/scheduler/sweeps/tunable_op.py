"""Reads the GEMMs in a CSV file of PyTorch's TunableOp, tuned or untuned, as a workload's cases.

A row such as ``GemmTunableOp_Half_TN,tn_4096_16_1024_ld_1024_1024_4096`` has BLAS's column-major view, in which torch
computes the transposed product. So its sizes are N, M and K, in that order, and its two letters are for B and then A.
That row is ``F.linear`` on 16 tokens: M=16, N=4096, K=1024, with B transposed.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.model import Fields
from tunefleet.wording import count
from tunefleet.workers.protocol import Signature

# A spreadsheet may have saved the file with quotes or another separator. Early versions have no leading dimensions.
_ROW = re.compile(
    r"[\s\"]*(?P<op>[a-z]+)TunableOp_(?P<types>\S{1,80}?)_[NT]{2}\W+"
    r"(?P<b>[nt])(?P<a>[nt])_(?P<N>\d{1,18})_(?P<M>\d{1,18})_(?P<K>\d{1,18})(_B_(?P<batch>\d{1,18}))?(?P<rest>_\w+|\b)",
    re.IGNORECASE,
)
_OPERATOR = re.compile(r"[\s\"]*[a-z]+TunableOp_", re.IGNORECASE)
_VALIDATOR = re.compile(r"[\s\"]*Validator\W+\w+_(VERSION|NAME)\b", re.IGNORECASE)
_COMMENT = re.compile(r"[\s\"]*(#|//)")
_FIRST_TYPE = re.compile(r"float8_[a-z0-9]+|[^_]+")  # A scaled GEMM lists the types of both inputs and the output.
_DTYPES = {
    "half": "float16",
    "float": "float32",
    "tf32": "float32",
    "double": "float64",
    "c10::complex<float>": "complex64",
    "c10::complex<double>": "complex128",
}
# For each thing that a row says, the names that a workload's parameter for it may have, without case or underscores.
_PARAMETERS = {
    "M": ("m",),
    "N": ("n",),
    "K": ("k",),
    "dtype": ("dtype",),
    "batch": ("batch", "batchsize", "b"),
    "trans_a": ("transa", "transposea"),
    "trans_b": ("transb", "transposeb"),
    "bias": ("bias", "hasbias"),
}
_LINES_NAMED = 10


def is_one(text: str) -> bool:
    """An ordinary shape list may have TunableOp's names as its labels, but names its columns above them."""
    for line in text.splitlines():
        if _VALIDATOR.match(line) or _OPERATOR.match(line):
            return True
        if {"m", "n", "k"} <= set(re.split(r"\W+", line.lower())) and not _COMMENT.match(line):
            return False
    return False


def cases(name: str, text: str, signature: Signature) -> tuple[list[dict[str, Any]], list[str]]:
    """The distinct cases, and notes on what was passed over. ``name`` is what those call the file."""
    parameters = _parameters(name, signature)
    found: dict[Fields, None] = {}
    gemms = []
    passed_over = defaultdict(list)  # lines, by the reason
    for number, line in enumerate(text.splitlines(), 1):
        row = _ROW.match(line)
        if row is None:
            if _OPERATOR.match(line):
                raise BadInput(f"{name}, line {number}: can't find a GEMM's sizes in {line[:100]!r}")
            if re.search(r"\w", line) and not _VALIDATOR.match(line):
                passed_over["no GEMM"].append(number)
            continue
        gemm = _gemm(row)
        if not all(gemm[size] for size in ("M", "N", "K", "batch")):
            passed_over["an empty GEMM"].append(number)
        elif gemm["batch"] > 1 and "batch" not in parameters:
            passed_over[f"a batched GEMM, and {signature.workload} has no parameter batch"].append(number)
        else:
            gemms.append(gemm)
            found[Fields({parameter: gemm[field] for field, parameter in parameters.items()})] = None
    notes = [f"{name}, {_lines(numbers)}: passed over as {reason}" for reason, numbers in passed_over.items()]
    if not found:
        raise BadInput(". ".join([f"{name} lists no GEMM that {signature.workload} can take", *notes]))
    varying = [field for field in _PARAMETERS if field not in parameters and len({gemm[field] for gemm in gemms}) > 1]
    if ignored := list(dict.fromkeys(["dtype"] * ("dtype" not in parameters) + varying)):
        notes.append(
            f"{name}: {signature.workload} has no parameter {' or '.join(ignored)}, so that is ignored, "
            f"and {count(len(gemms), 'GEMM')} gave {count(len(found), 'case')}"
        )
    return [dict(case) for case in found], notes


def _parameters(name: str, signature: Signature) -> dict[str, str]:
    """The workload's parameter for each thing that it takes."""
    by_spelling = {parameter.lower().replace("_", ""): parameter for parameter in signature.parameters}
    parameters = {}
    for field, spellings in _PARAMETERS.items():
        if spelling := next((each for each in spellings if each in by_spelling), None):
            parameters[field] = by_spelling[spelling]
        elif signature.open_ended and field in ("M", "N", "K", "dtype"):
            parameters[field] = field
    if missing := [size for size in "MNK" if size not in parameters]:
        raise BadInput(f"{name} lists GEMMs by M, N and K, and {signature.workload} has no {' or '.join(missing)}")
    return parameters


def _gemm(row: re.Match[str]) -> dict[str, Any]:
    """In torch's own terms: A is [M, K] and B is [K, N], and a transposed one is stored the other way round."""
    first_type = _FIRST_TYPE.search(row["types"].lower())
    dtype = first_type[0] if first_type else ""
    return {
        **{size: int(row[size]) for size in "MNK"},
        "dtype": _DTYPES.get(dtype, dtype),
        "batch": int(row["batch"] or 1),
        "trans_a": row["a"].lower() == "t",
        "trans_b": row["b"].lower() == "t",
        "bias": row["op"].lower() == "gemmandbias" or bool(re.search(r"_bias_(?!none)", row["rest"].lower())),
    }


def _lines(numbers: list[int]) -> str:
    named = ", ".join(map(str, numbers[:_LINES_NAMED]))
    more = f" and {len(numbers) - _LINES_NAMED:,} more" if len(numbers) > _LINES_NAMED else ""
    return f"{'line' if len(numbers) == 1 else 'lines'} {named}{more}"
