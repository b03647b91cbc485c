"""Finds the entries in a table's text without parsing them, so that loading costs little more than reading the file.

It relies on the layout that ``table.dumps`` writes. Any other text is left to the JSON parser, which also words errors.
"""

from __future__ import annotations

import functools
import hashlib
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

CHECKSUM_DIGITS = 16

_START_OF_ENTRIES = b'\n   "entries": ['
_START_OF_ENTRY = b'    {"key": '
_END_OF_KEY = b'}, "config": {'
_CRC_LINE = re.compile(rb' "text_crc": "([0-9a-f]{8})",\n')
_HEADER_BYTES = 4096
_AFTER_KEY = re.compile(
    rb', "config": (\{.*?\}), "time_us": ([^,]+), "verified": (\w+), "untried": ([^,]+), "candidates": \{'
)
_SORTED_ENTRY = b'{"candidates":{%s},"config":%s,"key":%s,"time_us":%s,"untried":%s,"verified":%s}'

Span = tuple[int, int]  # of an entry's text, from the end of its key to the end of the entry


class Outline(NamedTuple):
    """A table that is parsed but for its entries."""

    data: Any  # the table's JSON, in which each section has no entries
    spans: list[dict[str, Span]]  # for each section, by the canonical text of each key


def sorted_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def with_crc(text: str) -> str:
    """Adds a line by which a reader sees at once that no byte has changed. ``checksum`` allows for another layout."""
    header, start, rest = text.partition(' "kernels": ')
    return f'{header} "text_crc": "{zlib.crc32(text.encode()):08x}",\n{start}{rest}'


def outline(content: bytes) -> Outline | None:
    """None unless the table is laid out as it was exported, and is unchanged."""
    try:
        found = _split(content)
        is_unchanged = _crc_holds(content) or found.data["checksum"] == _checksum(content, found)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    return found if is_unchanged else None


def _split(content: bytes) -> Outline:
    around: list[bytes] = []  # the text outside the lists of entries
    blocks = []
    at = 0
    while (start := content.find(_START_OF_ENTRIES, at)) >= 0:
        start += len(_START_OF_ENTRIES)
        around.append(content[at:start])
        spans, at = _read_block(content, start)
        blocks.append(spans)
    data = json.loads(b"".join([*around, content[at:]]))
    if len(blocks) != len(data["kernels"]) or any(section["entries"] for section in data["kernels"]):
        raise ValueError("some section is laid out in another way")
    return Outline(data, blocks)


def _read_block(content: bytes, at: int) -> tuple[dict[str, Span], int]:
    """The entries of the list that opens just before ``at``, and where their lines end."""
    key_texts = []
    spans = []
    has_more = content.startswith(b"\n", at)  # An empty list closes on the same line.
    if has_more:
        at += 1
    while has_more:
        if not content.startswith(_START_OF_ENTRY, at):
            raise ValueError("this line is not an entry")
        line_end = content.index(b"\n", at)
        key_end = _end_of_key(content, at + len(_START_OF_ENTRY), line_end)
        has_more = content.endswith(b",", at, line_end)
        key_texts.append(content[at + len(_START_OF_ENTRY) : key_end])
        spans.append((key_end, line_end - 1 if has_more else line_end))
        at = line_end + 1
    return dict(zip(_without_spaces(key_texts), spans, strict=True)), at


def _end_of_key(content: bytes, start: int, line_end: int) -> int:
    end = content.index(_END_OF_KEY, start, line_end) + 1
    if content.find(b"{", start + 1, end) < 0:
        return end
    # That may be the end of a dict within the key, before a field that is named config.
    _, length = json.JSONDecoder().raw_decode(content[start:line_end].decode("latin-1"))  # one character a byte
    return start + length


def _without_spaces(json_texts: list[bytes]) -> list[str]:
    """Drops the spaces that are outside strings. That makes a key canonical, since its fields were written sorted."""
    lines = b"\n".join(json_texts).decode()
    if "\\" in lines:  # A quote may then be within a string.
        return [sorted_json(json.loads(text)) for text in json_texts]
    pieces = lines.split('"')
    if " " not in "".join(pieces[1::2]):
        return lines.replace(" ", "").splitlines()
    pieces[::2] = [piece.replace(" ", "") for piece in pieces[::2]]
    return '"'.join(pieces).splitlines()


def _crc_holds(content: bytes) -> bool:
    line = _CRC_LINE.search(content, 0, _HEADER_BYTES)
    if line is None:
        return False
    crc = zlib.crc32(memoryview(content)[line.end() :], zlib.crc32(content[: line.start()]))
    return crc == int(line[1], 16)


def _checksum(content: bytes, found: Outline) -> str:
    """The checksum of the parsed table, from its text. The tables of release 0.1.0 have this, and no CRC."""
    marker = '"entries":['
    first, *others = sorted_json(found.data["kernels"]).split(marker)
    digest = hashlib.sha256(first.encode())
    for spans, text_after in zip(found.spans, others, strict=True):
        digest.update(marker.encode())
        for index, entry in enumerate(_sorted_entries(content, spans)):
            digest.update(b"," + entry if index else entry)
        digest.update(text_after.encode())
    return digest.hexdigest()[:CHECKSUM_DIGITS]


def _sorted_entries(content: bytes, spans: dict[str, Span]) -> Iterator[bytes]:
    """Each entry as ``sorted_json`` would give it."""
    sorted_config = functools.cache(lambda text: sorted_json(json.loads(text)).encode())
    for key_text, (start, end) in spans.items():
        fields = _AFTER_KEY.match(content, start, end)
        if fields is None or not content.endswith(b"}}", start, end):
            raise ValueError("this entry is laid out in another way")
        config, time_us, verified, untried = fields.groups()
        candidates = content[fields.end() : end - 2].translate(None, b" ").decode().split(",")
        candidates.sort()  # as text, which Python sorts faster than bytes
        parts = (",".join(candidates).encode(), sorted_config(config), key_text.encode(), time_us, untried, verified)
        yield _SORTED_ENTRY % parts
