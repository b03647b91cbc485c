"""``tunefleet export``: writes a store's winners as a table, or in another tool's format."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefleet.api import engine_folders
from tunefleet.api.files import refuse_store, write_whole
from tunefleet.api.queries import Store, resolve_kernel
from tunefleet.db import sections as section_rows
from tunefleet.db import trials
from tunefleet.db.database import Database
from tunefleet.errors import BadInput, NoAnswer, suggest
from tunefleet.model import Record
from tunefleet.reports import engines, formats, trimming
from tunefleet.runtime import table
from tunefleet.runtime.lookup import Section

FORMATS = ("json", "python", "csv", "vllm", "sglang", "t4")

# One text, several by their paths within a folder, or the rows of an engine's files.
_Content = str | dict[str, str] | engines.EngineFiles


@dataclass(frozen=True)
class Exported(Record):
    """What ``export`` wrote."""

    files: list[str]
    kernels: list[str]
    entries: int  # how many winners
    covers: list[trimming.Cover]  # what `max_configs` costs, for each kernel and device model
    text: str = field(default="", repr=False)  # the content, where no output was named
    notes: list[str] = field(default_factory=list)  # what was left out, and how to make an engine read the files


@dataclass(frozen=True)
class _Rendered:
    """An export that is ready to be written."""

    sections: list[Section]
    covers: list[trimming.Cover]
    content: _Content


def read_sections(store: Store, tag: str) -> list[Section]:
    """What an exported table would hold, for when ``tunefleet.use`` is given a store instead of a table."""

    def read(connection: Any) -> list[Section]:
        return [trimming.trimmed(section) for section in section_rows.sections(connection, tag)]

    with Database(store) as database:
        if database.revision is None:
            raise BadInput(f"there is no store at {database.address}")
        found = database.read(read, empty=[])
        if not found:
            raise BadInput(f"nothing in {database.address} was tuned under the tag {tag}")
        return found


def _render(
    connection: Any, stored: list[section_rows.StoredSection], *, format: str, max_configs: int | None
) -> _Rendered:
    sections: list[Section] = list(stored)
    covers = []
    if max_configs:
        reduced = [trimming.limit_configs(section, max_configs) for section in stored]
        sections = [section for section, _ in reduced]
        covers = [cover for _, cover in reduced]
    content: _Content
    if format == "json":
        content = table.dumps([trimming.trimmed(section) for section in sections])
    elif format == "t4":
        winners = [winner for section in stored for winner in section.winners_of(section.sorted_keys())]
        searches = [case.search for winner in winners for case in winner.winner.times]
        content = formats.t4([trials.find_trials(connection, searches=[search]) for search in searches])
    elif format in engines.TITLES:
        content = engines.collect(sections, format)
    elif format == "python":
        content = formats.python(sections)
    else:
        content = formats.csv(sections)
    return _Rendered(sections, covers, content)


def _write(content: str | dict[str, str], output: str | os.PathLike[str]) -> list[str]:
    """Writes one file, or several into a folder, and returns their paths."""
    if isinstance(content, str):
        files = {Path(output): content}
    else:
        files = {Path(output, name): text for name, text in content.items()}
    for path, text in files.items():
        write_whole(path, text)
    return list(map(str, files))


def export(
    output: str | os.PathLike[str] | None = None,
    kernels: Sequence[Any] = (),
    *,
    format: str = "json",
    arch: str | None = None,
    max_configs: int | None = None,
    tag: str = "default",
    store: Store = None,
    engine_path: str | os.PathLike[str] | None = None,
) -> Exported:
    """Writes the current winners of some kernels, or of all, as a table for ``tunefleet.use`` or in another format.

    ``engine_path`` is the package folder of the vLLM or SGLang that will serve. By default it is the installed one.
    """
    if format not in FORMATS:
        raise BadInput(f"there is no format {format}. {suggest(format, FORMATS)}")
    if max_configs is not None and (max_configs < 1 or format == "t4"):
        raise BadInput("--max-configs must be 1 or more, and does not go with t4, which holds every trial")
    if engine_path is not None and format not in engines.TITLES:
        raise BadInput(f"--engine-path goes with --format vllm or sglang, not {format}")
    with Database(store) as database:
        refuse_store(database, output)
        names = {resolve_kernel(database, name) for name in ([kernels] if isinstance(kernels, str) else kernels)}

        def read(connection: Any) -> _Rendered | None:
            stored = [section for section in section_rows.sections(connection, tag) if section.keys]
            if names:
                stored = [section for section in stored if section.kernel in names]
            if arch is not None:
                stored = [section for section in stored if section.target.matches(arch)]
            return _render(connection, stored, format=format, max_configs=max_configs) if stored else None

        rendered = database.read(read, empty=None, snapshot=True)
        if rendered is None:
            for_arch = f" for {arch}" if arch else ""
            raise NoAnswer(f"{database.address} has no winners to export under the tag {tag}{for_arch}")
    content = rendered.content
    # T4 has a file for each search. If there is only one, it can go to stdout or to a named .json file.
    wants_one_file = not output or str(output).endswith(".json")
    if format == "t4" and wants_one_file and isinstance(content, dict) and len(content) == 1:
        (content,) = content.values()
    if not isinstance(content, str) and output is None:
        raise BadInput(f"--format {format} writes files into a folder: name it with -o")
    if isinstance(content, engines.EngineFiles):
        assert output is not None
        files, notes = engine_folders.write(content, output, engine_path)
        return Exported(
            files=files,
            kernels=sorted(content.winners),
            entries=content.winners.total(),
            covers=[cover for cover in rendered.covers if cover.kernel in content.winners],
            notes=notes,
        )
    return Exported(
        files=[] if output is None else _write(content, output),
        kernels=sorted({section.kernel for section in rendered.sections}),
        entries=sum(len(section.keys) for section in rendered.sections),
        covers=rendered.covers,
        text=content if output is None and isinstance(content, str) else "",
    )
