"""Reads and checks a sweep file: TOML with a job's options at the top, and a ``[[sweep]]`` table for each entry."""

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
from tunefleet.scheduler.options import Options, path_list
from tunefleet.scheduler.sweeps import shapes

MAX_FILE_BYTES = 2 << 20
MAX_LIST_BYTES = 8 << 20  # of a shape list or a miss log

_DEFAULT_MARGIN = 0.02
_DEFAULT_THRESHOLD = 0.05

# The keys that are fields of `Options`.
_OPTION_KEYS = (
    "arch",
    "budget",
    "compile_workers",
    "margin",
    "max_devices",
    "max_shapes",
    "ray",
    "seed",
    "tag",
    "timeout",
    "timer",
    "wait",
)
_TOP_KEYS = (*_OPTION_KEYS, "store", "threshold", "webhook", "start_from", "sweep")
_ENTRY_KEYS = ("workload", "recording", "cases", "grid", "start_from")
_INHERITED_KEYS = ("strategy", "trials", "weight", "shapes", "misses")  # At the top, each is every entry's default.
# The key to suggest for an unknown one that has this in it, such as `regression_limit`.
_KEY_FOR_FRAGMENT = {"regress": "threshold", "promot": "margin"}
# A URL, or PostgreSQL's `name=value` form. Any other store is a path.
_DATABASE_ADDRESS = re.compile(r"://|^postgres|^\w+=")


@dataclass(frozen=True)
class SweepEntry:
    """One ``[[sweep]]`` table: a workload or a recording, how to search it, and where its cases come from."""

    workload: str  # or the path of a recording
    settings: SearchSettings
    cases: Sequence[Mapping[str, Any]]
    grid: Mapping[str, Sequence[Any]]  # Each case is tuned with every combination of these values.
    shapes: shapes.Sheet | None
    misses: Sequence[Mapping[str, Any]] | None  # the lines of a miss log; None if it names no log


@dataclass(frozen=True)
class SweepFile:
    """A sweep file that has passed every check that needs no workload."""

    path: Path
    entries: Sequence[SweepEntry]
    options: dict[str, Any]  # arguments for `Options.of`
    threshold: float  # A slowdown of more than this share is a regression.
    # These two may hold secrets, so they are never printed.
    store: str | None = field(repr=False)
    webhook: str | None = field(repr=False)
    notes: list[str]  # messages for the user

    @property
    def notes_on_rows(self) -> list[str]:
        """What its shape lists had beside cases. That is known only once the job has listed the cases."""
        sheets = (entry.shapes for entry in self.entries if entry.shapes)
        return list(dict.fromkeys(note for sheet in sheets for note in sheet.notes))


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


def _check_keys(table: Mapping[str, Any], allowed: Sequence[str], misplaced: Sequence[str], their_place: str) -> None:
    """``misplaced`` are the keys that belong in the other part of the file, which ``their_place`` describes."""
    for key in table:
        if key in allowed:
            continue
        if key in misplaced:
            raise BadInput(f"{key} belongs {their_place}")
        known = (*allowed, *misplaced)
        raise BadInput(f"there is no key {key}. {suggest(_likely_meant(key, known), known)}")


def _likely_meant(key: str, known: Sequence[str]) -> str:
    """The known key that an unknown one has a word of, as ``time_budget`` has. Otherwise the key itself."""
    for fragment, name in _KEY_FOR_FRAGMENT.items():
        if fragment in key.lower():
            return name
    words = key.lower().split("_")
    return next((name for name in known if name in words), key)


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


def _cases_and_grid(table: Mapping[str, Any]) -> tuple[list[dict[str, Any]], dict[str, list[Any]]]:
    cases = table.get("cases", [])
    grid = table.get("grid", {})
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
        shapes.weight_of(weight)  # It raises for a bad one.
    return cases, grid


def _most_cases(entry: SweepEntry) -> int:
    """How many cases an entry may give, apart from its misses."""
    rows = len(entry.cases)
    if entry.shapes is not None:
        rows += entry.shapes.most_rows
    return max(rows, 1) * math.prod(len(values) for values in entry.grid.values())


class _Reader:
    """Reads one file. On the way it collects notes for the user, and keeps each miss log so as to read it only once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._notes: list[str] = []
        self._misses: dict[Path, list[dict[str, Any]]] = {}

    def _resolve(self, name: str) -> Path:
        """A relative path starts at the sweep file's folder."""
        return self._path.parent / os.path.expanduser(name)

    def _start_from(self, table: Mapping[str, Any]) -> tuple[str, ...]:
        return tuple(str(self._resolve(name)) for name in path_list(table.get("start_from", [])))

    def _miss_log(self, path: Path) -> list[dict[str, Any]]:
        if path not in self._misses:
            content = b""
            if path.exists():
                content = _read(path, MAX_LIST_BYTES)
            else:
                self._notes.append(f"{path} does not exist yet, so there are no new misses to tune")
            self._misses[path] = read_misses(str(path))
            if content.strip() and not self._misses[path]:
                raise BadInput(f"{path} is not a log of misses from tunefleet.use")
        return self._misses[path]

    def _entry(self, own: Mapping[str, Any], top: Mapping[str, Any]) -> SweepEntry:
        _check_keys(
            own,
            allowed=(*_ENTRY_KEYS, *_INHERITED_KEYS),
            misplaced=_TOP_KEYS,
            their_place="at the top of the file, above the first [[sweep]]",
        )
        inherited = {name: top[name] for name in _INHERITED_KEYS if name in top}
        table = {**inherited, **own}
        workload = _text(table, "workload")
        if recording := _text(table, "recording"):
            if clash := next((name for name in ("workload", "cases", "grid", "shapes", "misses") if name in own), None):
                raise BadInput(f"a recording has its own cases, so {clash} needs a [[sweep]] of its own")
            workload = os.path.join(recording, "")  # The slash marks it as a recording, even if it is missing.
            table = {name: value for name, value in table.items() if name not in ("shapes", "misses")}
        shapes_file = _text(table, "shapes")
        misses_file = _text(table, "misses")
        if workload is None:
            raise BadInput('it needs a workload, such as workload = "work.py:gemm", or recording = "model.rec"')
        search = Options.of(strategy=table.get("strategy"), trials=table.get("trials"))
        weight = shapes.weight_of(table.get("weight", 1.0))
        settings = SearchSettings(search.strategy, search.trials, weight, start_from=self._start_from(own))
        cases, grid = _cases_and_grid(table)
        sheet = None
        if shapes_file:
            sheet = shapes.Sheet.of(shapes_file, _read(self._resolve(shapes_file), MAX_LIST_BYTES))
        misses = self._miss_log(self._resolve(misses_file)) if misses_file else None
        return SweepEntry(workload, settings, cases=cases, grid=grid, shapes=sheet, misses=misses)

    def _entries(self, tables: Sequence[Mapping[str, Any]], top: Mapping[str, Any]) -> list[SweepEntry]:
        entries = []
        count = 0
        for number, table in enumerate(tables, 1):
            try:
                entry = self._entry(table, top)
            except BadInput as error:
                raise BadInput(f"[[sweep]] {number}: {error}") from None
            entries.append(entry)
            count += _most_cases(entry)
            if count > MAX_CASES:
                raise BadInput(f"it has {count:,} cases or more, and the limit is {MAX_CASES:,}: split it")
        return entries

    def read(self, top: Mapping[str, Any]) -> SweepFile:
        """``top`` is the whole parsed file."""
        _check_keys(
            top, allowed=(*_TOP_KEYS, *_INHERITED_KEYS), misplaced=_ENTRY_KEYS, their_place="under a [[sweep]] line"
        )
        tables = top.get("sweep")
        if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise BadInput("it needs at least one [[sweep]] table, with two brackets on each side")
        options = {name: top[name] for name in _OPTION_KEYS if name in top}
        options["margin"] = _fraction("margin", top.get("margin", _DEFAULT_MARGIN))
        options["start_from"] = self._start_from(top)
        # These two are called for their checks alone.
        _text(top, "ray")
        Options.of(**options)
        entries = self._entries(tables, top)
        store = _text(top, "store")
        if store and not _DATABASE_ADDRESS.search(store):
            store = str(self._resolve(store))
        return SweepFile(
            path=self._path,
            entries=entries,
            options=options,
            threshold=_fraction("threshold", top.get("threshold", _DEFAULT_THRESHOLD)),
            store=store,
            webhook=_text(top, "webhook"),
            notes=self._notes,
        )


def read(path: str | os.PathLike[str]) -> SweepFile:
    file = Path(path).expanduser().absolute()
    data = _read(file, MAX_FILE_BYTES)
    try:
        parsed = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text: save it as that") from None
    except (ValueError, RecursionError) as error:  # A number of thousands of digits is no `TOMLDecodeError`.
        raise BadInput(f"{path} is not valid TOML: {error}") from None
    try:
        return _Reader(file).read(parsed)
    except (BadInput, RecursionError) as error:
        raise BadInput(f"{path}: {error}") from None
