"""``tunefleet export``."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefleet.api.files import refuse_store, write_whole
from tunefleet.api.queries import Store, resolve_kernel
from tunefleet.db import sections as section_rows
from tunefleet.db import trials
from tunefleet.db.database import Database
from tunefleet.errors import BadInput, NoAnswer, suggest
from tunefleet.model import Record
from tunefleet.reports import formats, trimming
from tunefleet.runtime import table
from tunefleet.runtime.lookup import Section

FORMATS = ("json", "python", "csv", "vllm", "sglang", "t4")


@dataclass(frozen=True)
class Exported(Record):
    files: list[str]
    kernels: list[str]
    entries: int
    covers: list[trimming.Cover]
    text: str = field(default="", repr=False)  # the content, where no output was named


def read_sections(store: Store, tag: str) -> list[Section]:
    with Database(store) as database:
        if database.revision is None:
            raise BadInput(f"there is no store at {database.address}")
        found = database.read(lambda c: [trimming.trimmed(s) for s in section_rows.sections(c, tag)], [])
        if not found:
            raise BadInput(f"nothing in {database.address} was tuned under the tag {tag}")
        return found


def _render(
    format: str, sections: list[Section], stored: list[section_rows.StoredSection], connection: Any
) -> str | dict[str, str]:
    """One text, or several by their paths within a folder."""
    if format == "json":
        return table.dumps([trimming.trimmed(section) for section in sections])
    if format == "t4":
        winners = [winner for section in stored for winner in section.stored(section.sorted_keys())]
        ids = [case.search for winner in winners for case in winner.winner.times]
        return formats.t4([trials.find_trials(connection, searches=[search]) for search in ids])
    if format in ("vllm", "sglang"):
        return formats.fused_moe(sections, format)
    return formats.python(sections) if format == "python" else formats.csv(sections)


def export(
    output: str | os.PathLike[str] | None = None,
    kernels: Sequence[Any] = (),
    *,
    format: str = "json",
    arch: str | None = None,
    max_configs: int | None = None,
    tag: str = "default",
    store: Store = None,
) -> Exported:
    """Writes the current winners of some kernels, or of all, as a table for ``tunefleet.use`` or in another format."""
    if format not in FORMATS:
        raise BadInput(f"there is no format {format}. {suggest(format, FORMATS)}")
    if max_configs is not None and (max_configs < 1 or format == "t4"):
        raise BadInput("--max-configs must be 1 or more, and does not go with t4, which holds every trial")
    with Database(store) as database:
        refuse_store(database, output)
        names = {resolve_kernel(database, name) for name in ([kernels] if isinstance(kernels, str) else kernels)}

        def read(connection: Any) -> tuple[list[Section], list[trimming.Cover], str | dict[str, str]] | None:
            found = (s for s in section_rows.sections(connection, tag) if s.keys and (not names or s.kernel in names))
            stored = [section for section in found if arch is None or section.target.matches(arch)]
            reduced = [trimming.covered(section, max_configs) for section in stored] if max_configs else []
            sections = [section for section, _ in reduced] or list[Section](stored)
            return (
                (sections, [cover for _, cover in reduced], _render(format, sections, stored, connection))
                if stored
                else None
            )

        found = database.read(read, None, snapshot=True)
        if found is None:
            raise NoAnswer(
                f"{database.address} has no winners to export under the tag {tag}" + f" for {arch}" * bool(arch)
            )
    sections, covers, content = found
    if isinstance(content, dict) and len(content) == 1 and format == "t4" and str(output or ".json").endswith(".json"):
        (content,) = content.values()
    if isinstance(content, dict) and output is None:
        raise BadInput(f"--format {format} writes files into a folder: name it with -o")
    files = (
        {}
        if output is None
        else {Path(output): content}
        if isinstance(content, str)
        else {Path(output, n): t for n, t in content.items()}
    )
    for path, text in files.items():
        write_whole(path, text)
    shown = content if output is None and isinstance(content, str) else ""
    return Exported(
        list(map(str, files)), sorted({s.kernel for s in sections}), sum(len(s.keys) for s in sections), covers, shown
    )
