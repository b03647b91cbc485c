"""``tunefleet.report``."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from tunefleet.api.files import refuse_store, write_whole
from tunefleet.api.queries import Store
from tunefleet.db.database import Database
from tunefleet.errors import NoAnswer
from tunefleet.findings import Finding
from tunefleet.model import Record
from tunefleet.reports import overview, rendering


@dataclass(frozen=True)
class Reported(Record):
    files: list[str]
    winners: int
    attention: list[Finding]
    markdown: str


def report(
    output: str | os.PathLike[str] | None = None,
    *,
    markdown: str | os.PathLike[str] | None = None,
    arch: str | None = None,
    tag: str = "default",
    store: Store = None,
) -> Reported:
    """Writes the page to ``output`` and the summary to ``markdown``, where those are given.

    Raises:
        NoAnswer: no job has run under this tag.
    """
    if markdown is None and output is not None and Path(output).suffix.lower() == ".md":
        output, markdown = None, output
    with Database(store) as database:
        refuse_store(database, output, markdown)
        found = database.read(lambda connection: overview.gather(connection, tag, arch), None, snapshot=True)
        if found is None or not (found.winners or found.attention):
            raise NoAnswer(
                f"{database.address} has nothing to report under the tag {tag}" + f" for {arch}" * bool(arch)
            )
    summary = rendering.markdown(found)
    if output is not None:
        write_whole(Path(output), rendering.page(found))
    if markdown is not None:
        write_whole(Path(markdown), summary)
    return Reported([str(path) for path in (output, markdown) if path], len(found.winners), found.attention, summary)
