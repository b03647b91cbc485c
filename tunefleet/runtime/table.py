"""Writes and reads the exported table: JSON with one tuned key on a line, sorted, so that it diffs well.

It holds no code. Each section lists its configs once, under short names, and its entries' candidates use those names.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from collections.abc import Collection, Sequence
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.model import Config, Fields, Key, Target
from tunefleet.runtime.lookup import FAILED, Entry, Rule, Section

FORMAT = "tunefleet-table"
VERSION = 1

_CHECKSUM_DIGITS = 16
_MIN_NAME_DIGITS = 5
_ONE_LINE_DEPTH = 4  # that of one entry or config: table > kernels > section > entries > entry
_EXPORT_AGAIN = "Make it again with `tunefleet export`."


def _checksum(kernels: Any) -> str:
    text = json.dumps(kernels, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:_CHECKSUM_DIGITS]


def _short_names(config_texts: Collection[str]) -> dict[str, str]:
    """Names configs by the shortest prefixes of their hashes that all differ.

    A name comes from the config's values, not its position, so adding a config changes no other line of the table.
    """
    hashes = {text: hashlib.sha256(text.encode()).hexdigest() for text in config_texts}
    length = _MIN_NAME_DIGITS
    while len({digits[:length] for digits in hashes.values()}) < len(hashes):
        length += 1
    return {text: digits[:length] for text, digits in hashes.items()}


def _entry_json(entry: Entry, names: dict[str, str]) -> dict[str, Any]:
    return {
        "key": json.loads(entry.key.text),
        "config": json.loads(entry.config.text),
        "time_us": float(f"{entry.time_us:.5g}") if entry.time_us else entry.time_us,
        "verified": entry.verified,
        "untried": entry.untried,
        # JSON has no infinity, so a failure is null.
        "candidates": {
            names[text]: None if slowdown == FAILED else slowdown for text, slowdown in entry.slowdowns.items()
        },
    }


def _section_json(section: Section) -> dict[str, Any]:
    entries = section.entries(section.sorted_keys())
    names = _short_names({text for entry in entries for text in entry.slowdowns})
    return {
        "kernel": section.kernel,
        "fingerprint": section.fingerprint,
        "target": section.target.to_json(),
        "default": None if section.default is None else json.loads(section.default.text),
        "default_is_wrong": section.default_is_wrong,
        "failures": [
            {"key": json.loads(key.text), "configs": sorted(section.failures[key])}
            for key in sorted(section.failures, key=lambda key: key.text)
        ],
        "bans": [{"key": json.loads(key.text), "config": json.loads(config.text)} for key, config in section.bans],
        "rules": {
            name: dict(dataclasses.asdict(rule), scales=list(rule.scales))
            for name, rule in sorted(section.rules.items())
        },
        "configs": dict(sorted((name, json.loads(text)) for text, name in names.items())),
        "entries": [_entry_json(entry, names) for entry in entries],
    }


def _indented_json(value: Any, depth: int = 0) -> str:
    """JSON in which each item has a line of its own, down to a section's entries and configs."""
    if depth == _ONE_LINE_DEPTH or not isinstance(value, dict | list) or not value:
        return json.dumps(value)
    indent = " " * depth
    if isinstance(value, list):
        opening, closing = "[", "]"
        items = [_indented_json(item, depth + 1) for item in value]
    else:
        opening, closing = "{", "}"
        items = [f"{json.dumps(name)}: {_indented_json(item, depth + 1)}" for name, item in value.items()]
    lines = ",\n".join(f"{indent} {item}" for item in items)
    return f"{opening}\n{lines}\n{indent}{closing}"


def dumps(sections: Sequence[Section]) -> str:
    ordered = sorted(sections, key=lambda section: (section.kernel, section.target.device))
    kernels = [_section_json(section) for section in ordered]
    table = {"format": FORMAT, "version": VERSION, "checksum": _checksum(kernels), "kernels": kernels}
    return _indented_json(table) + "\n"


def _typed(value: Any, *kinds: Any) -> Any:
    """Returns the value if it has exactly one of these types, and is neither infinite nor NaN."""
    if type(value) not in kinds or (type(value) is float and not math.isfinite(value)):
        raise TypeError(f"{json.dumps(value)[:60]} is not a {kinds[0].__name__}")
    return value


def _positive(value: Any) -> float:
    if _typed(value, float, int) <= 0:
        raise ValueError(f"{value} is not above zero")
    return float(value)


def _read_entry(data: Any, texts: dict[str, str]) -> Entry:
    """``texts`` has the section's configs by their short names."""
    return Entry(
        key=Key(_typed(data["key"], dict)),
        config=Config(_typed(data["config"], dict)),
        time_us=_positive(data["time_us"]) if data["time_us"] else data["time_us"],
        verified=_typed(data["verified"], bool),
        slowdowns={
            texts[name]: FAILED if slowdown is None else _positive(slowdown)
            for name, slowdown in data["candidates"].items()
        },
        untried=_positive(data["untried"]),
    )


def _read_section(data: Any) -> Section:
    texts = {name: Config(_typed(config, dict)).text for name, config in data["configs"].items()}
    entries = [_read_entry(entry, texts) for entry in data["entries"]]
    target = data["target"]
    section = Section.of(
        kernel=_typed(data["kernel"], str),
        fingerprint=_typed(data["fingerprint"], str),
        target=Target(
            _typed(target["device"], str), _typed(target["arch"], str), Fields(_typed(target["toolchain"], dict))
        ),
        default=None if data["default"] is None else Config(_typed(data["default"], dict)),
        entries=entries,
        rules={name: Rule.from_json(rule) for name, rule in data["rules"].items()},
    )
    section.default_is_wrong = _typed(data["default_is_wrong"], bool)
    section.failures = {Key(_typed(item["key"], dict)): set(item["configs"]) for item in data["failures"]}
    section.bans = [(Key(_typed(ban["key"], dict)), Config(_typed(ban["config"], dict))) for ban in data["bans"]]
    return section


def _why_not_json(content: bytes) -> str:
    """The likely cause of a parse error, worded to follow the table's name."""
    text = content.replace(b"\0", b"").rstrip()  # Without its zero bytes, UTF-16 reads as ASCII.
    starts_as_table = FORMAT.encode() in text[:100]
    ends_as_table = text.endswith((b"\n}", b"]}"))
    if not text or (starts_as_table and not ends_as_table):
        return "is truncated"
    if b"<<<<<<<" in text:
        return "has merge conflict markers"
    return "is not valid JSON"


def loads(content: bytes, name: str) -> list[Section]:
    """Reads and checks a table. ``name`` is what errors call it."""
    try:
        data = json.loads(content)  # From bytes, which takes care of a BOM and of UTF-16.
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the table {name} {_why_not_json(content)} ({error}). {_EXPORT_AGAIN}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise BadInput(f"{name} is not a tunefleet table. {_EXPORT_AGAIN}")
    if type(data.get("version")) is int and data["version"] > VERSION:
        raise BadInput(
            f"the table {name} has version {data['version']}, from a newer tunefleet: upgrade, or export it again"
        )
    if "checksum" in data and data["checksum"] != _checksum(data.get("kernels")):
        raise BadInput(
            f"the table {name} was edited after it was exported. {_EXPORT_AGAIN} "
            "To keep your edit, delete its checksum line."
        )
    try:
        _typed(data["version"], int)
        return [_read_section(section) for section in _typed(data["kernels"], list)]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise BadInput(f"the table {name} is damaged: {cause}. {_EXPORT_AGAIN}") from None
