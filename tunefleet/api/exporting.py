"""``tunefleet export``: writes a store's winners as a table, or in another tool's format."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tunefleet.api import engine_folders, tables
from tunefleet.api.files import refuse_store, write_whole
from tunefleet.api.queries import Store, resolve_kernel
from tunefleet.db import gates, jobs, past, prunes, trials
from tunefleet.db.database import Database, shown_time
from tunefleet.db.sections import StoredSection
from tunefleet.db.versions import Shelf, Version
from tunefleet.errors import BadInput, NoAnswer, suggest
from tunefleet.model import Record
from tunefleet.reports import engines, formats, retention, trimming
from tunefleet.reports.rules import fit_rules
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
    notes: list[str] = field(default_factory=list)  # what was kept, left out or lost, and how to start an engine
    lost: list[tables.Loss] = field(default_factory=list)  # what the table that it overwrote had, and it lacks
    origin: dict[str, Any] | None = None  # a table's job, date and commit


@dataclass(frozen=True)
class _Rendered:
    """An export that is ready to be written."""

    sections: list[Section]
    covers: list[trimming.Cover]
    content: _Content
    notes: list[str]
    origin: dict[str, Any] | None = None


def _section_of(shelf: Shelf, version: Version) -> StoredSection:
    section = shelf.section(version)
    if section.head.rules is None:
        section.rules = fit_rules(section)
    return section


def read_sections(store: Store, tag: str) -> list[Section]:
    """What an exported table would hold, for when ``tunefleet.use`` is given a store instead of a table."""

    def read(connection: Any) -> list[Section]:
        shelf = Shelf(connection, tag)
        kept = [retention.retained(lineage, retention.MAX_VERSIONS) for lineage in shelf.lineages()]
        return [trimming.trimmed(_section_of(shelf, version)) for each in kept for version in each.oldest_first()]

    with Database(store) as database:
        if database.revision is None:
            raise BadInput(f"there is no store at {database.address}")
        found = database.read(read, empty=[], snapshot=True)
        if not found:
            raise BadInput(f"nothing in {database.address} was tuned under the tag {tag}")
        return found


def _with_winning_times(shelf: Shelf, version: Version) -> Section:
    section = _section_of(shelf, version)
    times_us = shelf.winning_times(version)
    entries = section.entries(section.sorted_keys())
    return section.with_entries([replace(entry, time_us=times_us[entry.key]) for entry in entries])


def _origin_of(shelf: Shelf, kept: Sequence[retention.Retained], job: int | None) -> dict[str, Any] | None:
    """The last job that had a hand in a table. One that tuned nothing, such as a ban, has the last tuning's commit."""
    tuning = {stamp.job for each in kept for version in each.oldest_first() for stamp in version.jobs}
    stamps = [stamp for stamp in shelf.stamps.values() if stamp.job in tuning or not stamp.has_tuned]
    if job in shelf.stamps:
        stamps.append(shelf.stamps[job])
    code = [stamp for stamp in stamps if stamp.job in tuning]
    return dict(stamps[-1].origin(), commit=code[-1].commit, dirty=code[-1].dirty) if code else None


def _origin_of_section(shelf: Shelf, version: Version) -> dict[str, Any]:
    """The last job that changed one of its winners, and what ``verify`` and ``best`` need to know of its kernel."""
    origin = dict(version.changed_by.origin() if version.changed_by else {}, workloads=shelf.workloads(version))
    origin["library"] = shelf.section(version).is_librarys
    if version.noted.get("factory"):
        origin["factory"] = version.noted["factory"]
    return origin


def _render_table(
    shelf: Shelf, lineages: Sequence[list[Version]], *, max_configs: int | None, max_versions: int, job: int | None
) -> _Rendered:
    kept = [retention.retained(lineage, max_versions) for lineage in lineages]
    notes = [note for each in kept for note in retention.notes(each)]
    covers = []
    origins: dict[Section, dict[str, Any]] = {}
    for each in kept:
        for version in each.oldest_first():
            if not version.winner_ids and not each.earlier:  # Beside earlier versions, its failures still count.
                continue
            section = _with_winning_times(shelf, version)
            if max_configs and section.keys:
                try:
                    section, cover = trimming.limit_configs(section, max_configs)
                except BadInput as error:
                    if version is each.newest:
                        raise
                    notes.append(f"An earlier version has all its configs, since {error}.")
                if version is each.newest:
                    covers.append(cover)
            origins[trimming.trimmed(section)] = _origin_of_section(shelf, version)
    origin = _origin_of(shelf, kept, job)
    return _Rendered(list(origins), covers, table.dumps(list(origins), origin, origins), notes, origin)


def _render_other(
    connection: Any, shelf: Shelf, lineages: Sequence[list[Version]], *, format: str, max_configs: int | None
) -> _Rendered:
    stored = [shelf.section(newest) for newest, *_ in lineages if newest.winner_ids]
    sections: list[Section] = list(stored)
    covers = []
    if max_configs:
        reduced = [trimming.limit_configs(section, max_configs) for section in stored]
        sections = [section for section, _ in reduced]
        covers = [cover for _, cover in reduced]
    notes = [note for lineage in lineages for note in retention.notes_without_versions(lineage, format)]
    content: _Content
    if not sections:
        content = ""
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
    return _Rendered(sections, covers, content, notes)


def _tag_of(database: Database, job: int) -> str:
    """Raises unless the job has ended. A gate's is the tag that it judged against, since its own winners never ship."""
    found = next((each for each in database.read(jobs.list_jobs, empty=[]) if each.id == job), None)
    if found is None:
        raise BadInput(f"{database.address} has no job {job}: see `tunefleet jobs`")
    if found.status in jobs.UNENDED:
        raise BadInput(f"job {job} is still running: export without --job for its winners so far")
    if found.command == prunes.COMMAND:
        return "default"
    return gates.tag_judged(found.tag) if found.command == gates.COMMAND else found.tag


def _refuse_pruned_past(connection: Any, job: int) -> None:
    if horizon := past.pruned_past(connection, job):
        raise NoAnswer(
            f"the winners of job {job} can't be told any more: the store was pruned up to {shown_time(horizon)}"
        )


def _refuse_pruned_versions(shelf: Shelf, lineages: Sequence[list[Version]], *, max_versions: int, job: int) -> None:
    for lineage in lineages:
        for version in retention.retained(shelf.with_pruned(lineage), max_versions).earlier:
            if version not in lineage:
                name = retention.version_name(version.fingerprint, version.target, lineage[0].target)
                raise NoAnswer(
                    f"the table of job {job} may have held the earlier {name} of {version.kernel}, which has been "
                    "pruned. With --max-versions 1 it has the newest alone."
                )


def _warnings_of_the_past(shelf: Shelf, lineages: Sequence[list[Version]]) -> Iterator[str]:
    for newest, *_ in lineages:
        if keys := shelf.disowned(newest):
            yield (
                f"{newest.kernel} on {newest.target.device}: the winners of {retention.some_keys(keys)} have since "
                "failed or been banned."
            )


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
    tag: str | None = None,
    store: Store = None,
    engine_path: str | os.PathLike[str] | None = None,
    job: int | None = None,
    max_versions: int | None = None,
) -> Exported:
    """Writes the current winners of some kernels, or of all, as a table for ``tunefleet.use`` or in another format.

    ``engine_path`` is the package folder of the vLLM or SGLang that will serve. By default it is the installed one.
    With ``job``, the winners are those that held when that job ended, and ``tag`` is by default the job's own.
    A table holds up to ``max_versions`` versions of each kernel on each device model.
    """
    if format not in FORMATS:
        raise BadInput(f"there is no format {format}. {suggest(format, FORMATS)}")
    if max_configs is not None and (max_configs < 1 or format == "t4"):
        raise BadInput("--max-configs must be 1 or more, and does not go with t4, which holds every trial")
    if engine_path is not None and format not in engines.TITLES:
        raise BadInput(f"--engine-path goes with --format vllm or sglang, not {format}")
    if job is not None and type(job) is not int:
        raise BadInput(f"job must be a job's number, not {job!r}")
    max_versions = retention.MAX_VERSIONS if max_versions is None else max_versions
    if type(max_versions) is not int or max_versions < 1:
        raise BadInput(f"--max-versions must be 1 or more, not {max_versions!r}")
    with Database(store) as database:
        refuse_store(database, output)
        usual_tag = "default" if job is None else _tag_of(database, job)
        tag = usual_tag if tag is None else tag
        names = {resolve_kernel(database, name) for name in ([kernels] if isinstance(kernels, str) else kernels)}

        def read(connection: Any) -> _Rendered | None:
            gates.refuse_own_tag(connection, tag)
            if job is not None:
                _refuse_pruned_past(connection, job)
            shelf = Shelf(connection, tag, None if job is None else past.end_of(connection, job))
            lineages = shelf.lineages()
            if names:
                lineages = [lineage for lineage in lineages if lineage[0].kernel in names]
            if arch is not None:
                lineages = [lineage for lineage in lineages if lineage[0].target.matches(arch)]
            if format == "json":
                if job is not None:
                    _refuse_pruned_versions(shelf, lineages, max_versions=max_versions, job=job)
                found = _render_table(shelf, lineages, max_configs=max_configs, max_versions=max_versions, job=job)
            else:
                found = _render_other(connection, shelf, lineages, format=format, max_configs=max_configs)
            if job is not None:
                found.notes.extend(_warnings_of_the_past(shelf, lineages))
            return found

        rendered = database.read(read, empty=None, snapshot=True)
        if rendered is None or not rendered.sections:
            for_arch = f" for {arch}" if arch else ""
            then = "" if job is None else f" as of job {job}"
            problem = f"{database.address} has no winners to export under the tag {tag}{for_arch}{then}"
            raise NoAnswer("\n".join([problem, *(rendered.notes if rendered else ())]))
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
            notes=[*rendered.notes, *notes],
        )
    lost = tables.losses(output, rendered.sections) if output is not None and format == "json" else []
    return Exported(
        files=[] if output is None else _write(content, output),
        kernels=sorted({section.kernel for section in rendered.sections}),
        entries=sum(len(section.keys) for section in rendered.sections),
        covers=rendered.covers,
        text=content if output is None and isinstance(content, str) else "",
        notes=[*rendered.notes, *(loss.message for loss in lost)],
        lost=lost,
        origin=rendered.origin,
    )
