"""Reads exported tables and compares them, with no store and none of the user's code."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.model import Config, Key, Record, Target
from tunefleet.reports.retention import some_keys, version_name
from tunefleet.rows import Tabular
from tunefleet.runtime import table
from tunefleet.runtime.lookup import Entry, Section

TablePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Table:
    """A table's sections, and where they came from. Tables of release 0.1.0 do not say that."""

    sections: list[Section]  # Of a kernel's sections on one device model, the last is the newest.
    origin: dict[str, Any] = field(default_factory=dict)
    origins: dict[Section, dict[str, Any]] = field(default_factory=dict)

    def lineages(self) -> dict[tuple[str, str], list[Section]]:
        """By kernel and device model, the sections with the newest first."""
        found: dict[tuple[str, str], list[Section]] = {}
        for section in self.sections:
            found.setdefault((section.kernel, section.target.device), []).insert(0, section)
        return found


def _origin_in(data: Any) -> dict[str, Any]:
    return data["origin"] if isinstance(data.get("origin"), dict) else {}


def read_table(path: TablePath) -> Table:
    if "://" in os.fspath(path):  # It may have a password, so it is not repeated.
        raise BadInput("a store's address was given in place of a table: write one with `tunefleet export`")
    try:
        with open(Path(path).expanduser(), "rb") as file:
            if file.peek().startswith(b"SQLite format"):
                raise BadInput(f"{path} is a store and not a table: write one with `tunefleet export`")
            content = file.read()
    except OSError as error:
        raise BadInput(f"can't read the table {path}: {error.strerror}") from None
    sections = table.loads(content, str(path))
    data = json.loads(content)
    return Table(sections, _origin_in(data), dict(zip(sections, map(_origin_in, data["kernels"]), strict=True)))


@dataclass(frozen=True)
class KeyChange(Record):
    """A key whose winner differs between two tables."""

    kernel: str
    key: Key
    target: Target
    fingerprint: str
    before: Config | None  # None if it was added
    config: Config | None  # None if it was removed
    before_us: float | None
    time_us: float | None


@dataclass(frozen=True)
class Difference(Record, Tabular):
    """What ``diff`` found."""

    added: list[KeyChange]
    removed: list[KeyChange]
    changed: list[KeyChange]
    notes: list[str] = field(default_factory=list, repr=False)  # the versions that came or went
    origins: tuple[dict[str, Any], ...] = field(default=(), repr=False)  # of the old table and of the new

    def _lists(self) -> dict[str, list[KeyChange]]:
        return {"added": self.added, "removed": self.removed, "changed": self.changed}


def _same_version(section: Section, others: Sequence[Section]) -> list[Section]:
    return [other for other in others if (other.fingerprint, other.target) == (section.fingerprint, section.target)]


def _pairs(lineage: Sequence[Section], others: Sequence[Section]) -> Iterator[tuple[Section, Entry, Entry | None]]:
    """Each entry, with the other table's for its key: of the same version, or failing that the newest that has it."""
    seen: set[Key] = set()  # in the versions that the other table lacks, of which only the newest counts
    for section in lineage:
        same = _same_version(section, others)
        for entry in section.entries([key for key in section.sorted_keys() if same or key not in seen]):
            holder = next((other for other in same or others if entry.key in other.keys), None)
            yield section, entry, None if holder is None else holder.entries([entry.key])[0]
        if not same:
            seen.update(section.keys)


def _change(section: Section, key: Key, *, before: Entry | None, after: Entry | None) -> KeyChange:
    return KeyChange(
        kernel=section.kernel,
        key=key,
        target=section.target,
        fingerprint=section.fingerprint,
        before=None if before is None else before.config,
        config=None if after is None else after.config,
        before_us=None if before is None else before.time_us,
        time_us=None if after is None else after.time_us,
    )


def _version_notes(lineage: Sequence[Section], others: Sequence[Section], verb: str) -> Iterator[str]:
    for section in lineage:
        if others and not _same_version(section, others):
            name = version_name(section.fingerprint, section.target, others[0].target)
            yield f"{section.kernel} on {section.target.device}: {verb} {name}, with {some_keys(section.keys)}"


def diff(old: TablePath, new: TablePath) -> Difference:
    """Compares two tables by kernel, device model and key. A change of time alone is no change."""
    tables = read_table(old), read_table(new)
    before, after = (each.lineages() for each in tables)
    found = Difference(added=[], removed=[], changed=[], origins=tuple(each.origin for each in tables))
    for place in sorted({*before, *after}):
        olds, news = before.get(place, []), after.get(place, [])
        for section, entry, earlier in _pairs(news, olds):
            if earlier is None:
                found.added.append(_change(section, entry.key, before=None, after=entry))
            elif earlier.config != entry.config:
                found.changed.append(_change(section, entry.key, before=earlier, after=entry))
        for section, entry, later in _pairs(olds, news):
            if later is None:
                found.removed.append(_change(section, entry.key, before=entry, after=None))
        found.notes.extend([*_version_notes(news, olds, "added"), *_version_notes(olds, news, "removed")])
    return found


@dataclass(frozen=True)
class Loss(Record):
    """The keys of one version that a table had, and that the table which overwrote it lacks."""

    kernel: str
    target: Target
    fingerprint: str
    keys: list[Key]
    message: str


def losses(path: TablePath, sections: Sequence[Section]) -> list[Loss]:
    """What is lost if these sections overwrite a file. Nothing, unless it is a table that can be read."""
    if not Path(path).is_file():
        return []
    try:
        old = read_table(path)
    except BadInput:
        return []
    after = Table(list(sections)).lineages()
    found = []
    for section in old.sections:
        news = after.get((section.kernel, section.target.device), [])
        same = _same_version(section, news)
        keys = [key for key in section.sorted_keys() if not any(key in each.keys for each in same)]
        if not keys:
            continue
        name = version_name(section.fingerprint, section.target, (news or [section])[0].target)
        message = f"{section.kernel} on {section.target.device}: {path} has lost {some_keys(keys)} of {name}."
        if elsewhere := sum(any(key in each.keys for each in news) for key in keys):
            message += f" It has {elsewhere:,} of them for other versions, which do not serve the same code."
        found.append(Loss(section.kernel, section.target, section.fingerprint, keys, message))
    return found
