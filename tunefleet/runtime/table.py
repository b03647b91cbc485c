"""Writes and reads the exported table: JSON with one tuned key on a line, sorted, so that it diffs well.

It holds no code. Each section lists its configs once, under short names, and its entries' candidates use those names.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from tunefleet.caching import cached_property
from tunefleet.errors import BadInput
from tunefleet.model import Config, Fields, Key, Target
from tunefleet.runtime import table_lines
from tunefleet.runtime.lookup import FAILED, Entry, Rule, Section

FORMAT = "tunefleet-table"
VERSION = 1

_MIN_NAME_DIGITS = 5
_ONE_LINE_DEPTH = 4  # that of one entry or config: table > kernels > section > entries > entry
_FAILURE = re.compile(rb'"([0-9a-f]+)": null')
_EXPORT_AGAIN = "Make it again with `tunefleet export`."


def _checksum(kernels: Any) -> str:
    return hashlib.sha256(table_lines.sorted_json(kernels).encode()).hexdigest()[: table_lines.CHECKSUM_DIGITS]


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


def _section_json(section: Section, origin: Mapping[str, Any] | None) -> dict[str, Any]:
    entries = section.entries(section.sorted_keys())
    names = _short_names({text for entry in entries for text in entry.slowdowns})
    outside_space = [json.loads(text) for text in sorted(section.outside_space) if text in names]
    return {
        "kernel": section.kernel,
        "fingerprint": section.fingerprint,
        "target": section.target.to_json(),
        **({"origin": origin} if origin else {}),
        "default": None if section.default is None else json.loads(section.default.text),
        "default_is_wrong": section.default_is_wrong,
        "failures": [
            {"key": json.loads(key.text), "configs": sorted(section.failures[key])}
            for key in sorted(section.failures, key=lambda key: key.text)
        ],
        "shape_failures": [
            {"key": json.loads(key.text), "config": json.loads(text)} for text, key in section.shape_failures.items()
        ],
        "bans": [{"key": json.loads(key.text), "config": json.loads(config.text)} for key, config in section.bans],
        **({"outside_space": outside_space} if outside_space else {}),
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
        depths = {name: _ONE_LINE_DEPTH if name == "origin" else depth + 1 for name in value}
        items = [f"{json.dumps(name)}: {_indented_json(item, depths[name])}" for name, item in value.items()]
    lines = ",\n".join(f"{indent} {item}" for item in items)
    return f"{opening}\n{lines}\n{indent}{closing}"


def dumps(
    sections: Sequence[Section],
    origin: Mapping[str, Any] | None = None,
    origins: Mapping[Section, Mapping[str, Any]] | None = None,
) -> str:
    """``origin`` says where the table came from, and ``origins`` each section. Serving reads neither.

    A kernel's versions on one device model keep their order. Give the newest last: release 0.1.0 serves only that one.
    """
    ordered = sorted(sections, key=lambda each: (each.kernel, each.target.device))
    kernels = [_section_json(section, (origins or {}).get(section)) for section in ordered]
    header = {"format": FORMAT, "version": VERSION, **({"origin": origin} if origin else {})}
    table = {**header, "checksum": _checksum(kernels), "kernels": kernels}
    return table_lines.with_crc(_indented_json(table) + "\n")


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


@contextlib.contextmanager
def _reporting_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise BadInput(f"the table {name} is damaged: {cause}. {_EXPORT_AGAIN}") from None


def _config_texts(data: Any) -> dict[str, str]:
    return {name: Config(_typed(config, dict)).text for name, config in data["configs"].items()}


def _read_header(data: Any) -> dict[str, Any]:
    """A section's arguments, but for its keys and entries."""
    target = data["target"]
    return dict(
        kernel=_typed(data["kernel"], str),
        fingerprint=_typed(data["fingerprint"], str),
        target=Target(
            _typed(target["device"], str), _typed(target["arch"], str), Fields(_typed(target["toolchain"], dict))
        ),
        default=None if data["default"] is None else Config(_typed(data["default"], dict)),
        rules={name: Rule.from_json(rule) for name, rule in data["rules"].items()},
    )


def _read_pairs(items: Any) -> list[tuple[Key, Config]]:
    return [(Key(_typed(item["key"], dict)), Config(_typed(item["config"], dict))) for item in items]


def _read_refusals(data: Any, section: Section) -> None:
    """Tells a section what must not be served."""
    section.default_is_wrong = _typed(data["default_is_wrong"], bool)
    section.failures = {Key(_typed(item["key"], dict)): set(item["configs"]) for item in data["failures"]}
    section.bans = _read_pairs(data["bans"])
    section.outside_space = {Config(_typed(config, dict)).text for config in data.get("outside_space", ())}
    if "shape_failures" in data:  # For a table of release 0.1.0, the section works them out from its entries.
        section.shape_failures = {config.text: key for key, config in _read_pairs(data["shape_failures"])}


def _read_section(data: Any) -> Section:
    texts = _config_texts(data)
    section = Section.of(entries=[_read_entry(entry, texts) for entry in data["entries"]], **_read_header(data))
    _read_refusals(data, section)
    return section


class _LazyKeys(Collection[Key]):
    """Holds the texts of a section's keys, which are enough to find a tuned one. They are parsed when listed."""

    def __init__(self, texts: Collection[str]) -> None:
        self._texts = texts

    @cached_property
    def _keys(self) -> list[Key]:
        return Key.parse_all(self._texts)

    def __contains__(self, key: Any) -> bool:
        return key.text in self._texts

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._texts)


class _LazySection(Section):
    """Holds a table's text, and those of one section's entries that have been asked for. Any thread may ask."""

    def __init__(self, data: Any, spans: dict[str, table_lines.Span], *, content: bytes, name: str) -> None:
        self._data = data
        self._spans = spans
        self._content = content
        self._name = name
        self._texts = _config_texts(data)
        self._names = {text: name for name, text in self._texts.items()}
        self._parsed: dict[Key, Entry] = {}
        super().__init__(keys=(), entries=self._entries, **_read_header(data))
        self.keys = _LazyKeys(spans)
        _read_refusals(data, self)

    def _entries(self, keys: Sequence[Key]) -> list[Entry]:
        for key in keys:
            if key not in self._parsed:
                start, end = self._spans[key.text]
                with _reporting_damage(self._name):
                    data = json.loads(b'{"key": %s%s' % (key.text.encode(), self._content[start:end]))
                    self._parsed[key] = _read_entry(data, self._texts)
        return [self._parsed[key] for key in keys]

    # These two may be asked about every key, so they search the text instead of parsing it.

    def _candidates(self, key: Key) -> bytes:
        start, end = self._spans[key.text]
        return self._content[self._content.rindex(b'"candidates": {', start, end) : end]

    def failed_configs(self, key: Key) -> Collection[str]:
        candidates = self._candidates(key)
        first = candidates.find(b"null")
        if first < 0:
            return []
        return [
            self._texts[name.decode()] for name in _FAILURE.findall(candidates, candidates.rfind(b' "', 0, first) + 1)
        ]

    def has_passed(self, key: Key, config_texts: Collection[str]) -> bool:
        candidates = self._candidates(key)
        labels = (b'"%s": ' % self._names[text].encode() for text in config_texts if text in self._names)
        return any(label in candidates and label + b"null" not in candidates for label in labels)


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
    """Reads and checks a table. ``name`` is what errors call it.

    The entries of a table that is as it was exported are parsed when they are asked for. Any other is parsed whole.
    """
    outline = table_lines.outline(content)
    try:
        data = outline.data if outline else json.loads(content)  # From bytes, which takes care of a BOM and of UTF-16.
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the table {name} {_why_not_json(content)} ({error}). {_EXPORT_AGAIN}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise BadInput(f"{name} is not a tunefleet table. {_EXPORT_AGAIN}")
    if type(data.get("version")) is int and data["version"] > VERSION:
        raise BadInput(
            f"the table {name} has version {data['version']}, from a newer tunefleet: upgrade, or export it again"
        )
    if outline is None and "checksum" in data and data["checksum"] != _checksum(data.get("kernels")):
        raise BadInput(
            f"the table {name} was edited after it was exported. {_EXPORT_AGAIN} "
            "To keep your edit, delete its checksum line."
        )
    with _reporting_damage(name):
        _typed(data["version"], int)
        if outline is None:
            return [_read_section(section) for section in _typed(data["kernels"], list)]
        return [
            _LazySection(section, spans, content=content, name=name)
            for section, spans in zip(data["kernels"], outline.spans, strict=True)
        ]
