"""Reads and checks a sweep file."""

from __future__ import annotations

import math
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefleet.errors import BadInput, suggest
from tunefleet.model import MAX_CASES
from tunefleet.runtime.misses import read_misses
from tunefleet.scheduler.job_spec import SearchSettings
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.sweeps import shapes

MAX_FILE_BYTES = 2 << 20
MAX_LIST_BYTES = 8 << 20  # of a shape list or a miss log

_OPTIONS = (
    "arch",
    "budget",
    "compile_workers",
    "margin",
    "max_devices",
    "ray",
    "seed",
    "tag",
    "timeout",
    "timer",
    "wait",
)
_JOB = (*_OPTIONS, "store", "threshold", "webhook", "sweep")
_EITHER = ("strategy", "trials", "weight", "shapes", "misses")  # At the top, each is every entry's default.
_ENTRY = ("workload", "cases", "grid")
_MEANT = {"regress": "threshold", "promot": "margin"}


@dataclass(frozen=True)
class SweepEntry:
    workload: str
    terms: SearchSettings
    cases: Sequence[Mapping[str, Any]]
    grid: Mapping[str, Sequence[Any]]
    shapes: shapes.Sheet | None
    misses: Sequence[Mapping[str, Any]] | None


@dataclass(frozen=True)
class SweepFile:
    path: Path
    entries: Sequence[SweepEntry]
    options: dict[str, Any]
    threshold: float
    store: str | None = field(repr=False)
    webhook: str | None = field(repr=False)
    notes: list[str]


def _check_size(path: Path, limit: int) -> None:
    if not path.is_file():
        raise BadInput(f"there is no file {path}")
    if (size := path.stat().st_size) > limit:
        raise BadInput(f"{path} has {size / 2**20:,.1f} MB, and the limit is {limit >> 20} MB")


def _read(path: Path, limit: int) -> bytes:
    try:
        _check_size(path, limit)
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"can't read {path}: {error.strerror}") from None


def _check_keys(table: Mapping[str, Any], allowed: Sequence[str], elsewhere: Sequence[str], there: str) -> None:
    for key in (key for key in table if key not in allowed):
        if key in elsewhere:
            raise BadInput(f"{key} belongs {there}")
        known = (*allowed, *elsewhere)
        within = (name for name in known if name in key.lower().split("_"))
        meant = next((name for part, name in _MEANT.items() if part in key.lower()), None) or next(within, key)
        raise BadInput(f"there is no key {key}. {suggest(meant, known)}")


def _fraction(name: str, value: Any) -> float:
    if isinstance(value, str) and (percent := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", value)):
        value = float(percent[1]) / 100
    if type(value) not in (int, float) or not 0 <= value < 1:
        raise BadInput(f'{name} must be a fraction below 1, such as 0.05, or a percentage such as "5%", not {value!r}')
    return float(value)


def _text(table: Mapping[str, Any], name: str) -> str | None:
    value = table.get(name)
    if value is not None and (not isinstance(value, str) or not value.strip() or "\0" in value):
        raise BadInput(f"{name} must be text in quotes")
    return value


def _cases(table: Mapping[str, Any]) -> tuple[list[dict[str, Any]], dict[str, list[Any]]]:
    cases, grid = table.get("cases", []), table.get("grid", {})
    if not isinstance(cases, list) or not all(isinstance(case, dict) for case in cases):
        raise BadInput("cases must be a list of tables, such as [{ M = 16 }, { M = 256 }]")
    if not isinstance(grid, dict):
        raise BadInput("grid must be a table of lists, such as { M = [16, 256] }")
    grid = {name: values if isinstance(values, list) else [values] for name, values in grid.items()}
    for name, values in grid.items():
        if not values:
            raise BadInput(f"the grid has no values for {name}")
        if any(name in case for case in cases):
            raise BadInput(f"{name} is in both the cases and the grid: keep one")
    for weight in (*grid.get("weight", ()), *(case["weight"] for case in cases if "weight" in case)):
        shapes.weight_of(weight)
    return cases, grid


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._notes = path, list[str]()
        self._misses: dict[Path, list[dict[str, Any]]] = {}

    def _beside(self, name: str) -> Path:
        return self._path.parent / os.path.expanduser(name)

    def _miss_log(self, path: Path) -> list[dict[str, Any]]:
        if path not in self._misses:
            if not path.exists():
                self._notes.append(f"{path} does not exist yet, so there are no misses to tune")
            has_text = path.exists() and _read(path, MAX_LIST_BYTES).strip()
            self._misses[path] = read_misses(str(path))
            if has_text and not self._misses[path]:
                raise BadInput(f"{path} is not a log of misses from tunefleet.use")
        return self._misses[path]

    def _entry(self, own: Mapping[str, Any], top: Mapping[str, Any]) -> SweepEntry:
        _check_keys(own, (*_ENTRY, *_EITHER), _JOB, "at the top of the file, above the first [[sweep]]")
        table = {**{name: top[name] for name in _EITHER if name in top}, **own}
        workload, listed, missed = (_text(table, name) for name in ("workload", "shapes", "misses"))
        if workload is None:
            raise BadInput('it needs a workload, such as workload = "work.py:gemm"')
        search = Options.of(strategy=table.get("strategy"), trials=table.get("trials"))
        return SweepEntry(
            workload,
            SearchSettings(search.strategy, search.trials, shapes.weight_of(table.get("weight", 1.0))),
            *_cases(table),
            shapes.Sheet.of(listed, _read(self._beside(listed), MAX_LIST_BYTES)) if listed else None,
            self._miss_log(self._beside(missed)) if missed else None,
        )

    def read(self, top: Mapping[str, Any]) -> SweepFile:
        _check_keys(top, (*_JOB, *_EITHER), _ENTRY, "under a [[sweep]] line")
        tables = top.get("sweep")
        if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise BadInput("it needs at least one [[sweep]] table, with two brackets on each side")
        options = {name: top[name] for name in _OPTIONS if name in top}
        options["margin"] = _fraction("margin", top.get("margin", 0.02))
        _text(top, "ray")
        Options.of(**options)
        entries, count = [], 0
        for number, table in enumerate(tables, 1):
            try:
                entries.append(entry := self._entry(table, top))
            except BadInput as error:
                raise BadInput(f"[[sweep]] {number}: {error}") from None
            rows = len(entry.cases) + (entry.shapes.most_rows if entry.shapes else 0)
            count += max(rows, 1) * math.prod(map(len, entry.grid.values()))
            if count > MAX_CASES:
                raise BadInput(f"it has {count:,} cases or more, and the limit is {MAX_CASES:,}: split it")
        store = _text(top, "store")
        if store and not re.search(r"://|^postgres|^\w+=", store):
            store = str(self._beside(store))
        threshold = _fraction("threshold", top.get("threshold", 0.05))
        return SweepFile(self._path, entries, options, threshold, store, _text(top, "webhook"), self._notes)


def read(path: str | os.PathLike[str]) -> SweepFile:
    file = Path(path).expanduser().absolute()
    data = _read(file, MAX_FILE_BYTES)
    try:
        return _Reader(file).read(tomllib.loads(data.decode("utf-8-sig")))
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text: save it as that") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not valid TOML: {error}") from None
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
