"""The exported table: JSON with one tuned key on a line, sorted, so that it diffs well. It holds no code."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.model import Config, Fields, Key, Target
from tunefleet.runtime.lookup import FAILED, Entry, Rule, Section

FORMAT, VERSION = "tunefleet-table", 1


def _checksum(kernels: Any) -> str:
    return hashlib.sha256(json.dumps(kernels, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:16]


def _section_json(section: Section) -> dict[str, Any]:
    entries = section.entries(section.sorted_keys())
    texts = {text for entry in entries for text in entry.slowdowns}
    # A config's name comes from its values, so adding one changes no other line.
    hashes = {text: hashlib.sha256(text.encode()).hexdigest() for text in texts}
    length = next(n for n in range(5, 65) if len({value[:n] for value in hashes.values()}) == len(texts))
    return {
        "kernel": section.kernel,
        "fingerprint": section.fingerprint,
        "target": section.target.to_json(),
        "default": section.default,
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
        "configs": dict(sorted((hashes[text][:length], json.loads(text)) for text in texts)),
        "entries": [
            {
                "key": json.loads(entry.key.text),
                "config": json.loads(entry.config.text),
                "time_us": entry.time_us and float(f"{entry.time_us:.5g}"),
                "verified": entry.verified,
                "untried": entry.untried,
                "candidates": {
                    hashes[text][:length]: None if slowdown == FAILED else slowdown
                    for text, slowdown in entry.slowdowns.items()
                },
            }
            for entry in entries
        ],
    }


def _lay_out(value: Any, depth: int) -> str:
    """Down to a section's entries and configs, each item has a line of its own."""
    if depth == 4 or not isinstance(value, dict | list) or not value:
        return json.dumps(value)
    pad = " " * depth
    if isinstance(value, list):
        return "[\n" + ",\n".join(f"{pad} {_lay_out(item, depth + 1)}" for item in value) + f"\n{pad}]"
    return (
        "{\n" + ",\n".join(f"{pad} {json.dumps(n)}: {_lay_out(v, depth + 1)}" for n, v in value.items()) + f"\n{pad}}}"
    )


def dumps(sections: Sequence[Section]) -> str:
    kernels = [_section_json(section) for section in sorted(sections, key=lambda s: (s.kernel, s.target.device))]
    return (
        _lay_out({"format": FORMAT, "version": VERSION, "checksum": _checksum(kernels), "kernels": kernels}, 0) + "\n"
    )


def _typed(value: Any, *kinds: Any) -> Any:
    if type(value) not in kinds or (type(value) is float and not math.isfinite(value)):
        raise TypeError(f"{json.dumps(value)[:60]} is not a {kinds[0].__name__}")
    return value


def _positive(value: Any) -> float:
    if _typed(value, float, int) <= 0:
        raise ValueError(f"{value} is not above zero")
    return float(value)


def _read_section(data: Any) -> Section:
    texts = {name: Config(_typed(config, dict)).text for name, config in data["configs"].items()}
    entries = [
        Entry(
            Key(_typed(entry["key"], dict)),
            Config(_typed(entry["config"], dict)),
            entry["time_us"] and _positive(entry["time_us"]),
            _typed(entry["verified"], bool),
            {texts[name]: FAILED if v is None else _positive(v) for name, v in entry["candidates"].items()},
            _positive(entry["untried"]),
        )
        for entry in data["entries"]
    ]
    target = data["target"]
    section = Section.of(
        _typed(data["kernel"], str),
        _typed(data["fingerprint"], str),
        Target(_typed(target["device"], str), _typed(target["arch"], str), Fields(_typed(target["toolchain"], dict))),
        None if data["default"] is None else Config(_typed(data["default"], dict)),
        entries,
        {name: Rule.from_json(rule) for name, rule in data["rules"].items()},
    )
    section.default_is_wrong = _typed(data["default_is_wrong"], bool)
    section.failures = {Key(_typed(item["key"], dict)): set(item["configs"]) for item in data["failures"]}
    section.bans = [(Key(_typed(ban["key"], dict)), Config(_typed(ban["config"], dict))) for ban in data["bans"]]
    return section


def loads(content: bytes, name: str) -> list[Section]:
    again = "Make it again with `tunefleet export`."
    try:
        data = json.loads(content)  # From bytes, which takes care of a BOM and of UTF-16.
    except (ValueError, RecursionError) as error:
        text = content.replace(b"\0", b"").rstrip()
        cut = not text or (FORMAT.encode() in text[:100] and not text.endswith((b"\n}", b"]}")))
        cause = "is truncated" if cut else "has merge conflict markers" if b"<<<<<<<" in text else "is not valid JSON"
        raise BadInput(f"the table {name} {cause} ({error}). {again}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise BadInput(f"{name} is not a tunefleet table. {again}")
    if type(data.get("version")) is int and data["version"] > VERSION:
        raise BadInput(
            f"the table {name} has version {data['version']}, from a newer tunefleet: upgrade, or export it again"
        )
    if "checksum" in data and data["checksum"] != _checksum(data.get("kernels")):
        raise BadInput(
            f"the table {name} was edited after it was exported. {again} To keep your edit, delete its checksum line."
        )
    try:
        _typed(data["version"], int)
        return [_read_section(section) for section in _typed(data["kernels"], list)]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise BadInput(f"the table {name} is damaged: {cause}. {again}") from None
