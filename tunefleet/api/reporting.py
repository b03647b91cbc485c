"""``tunefleet report``: an HTML page and a Markdown summary of a store's state."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from tunefleet.api.files import refuse_store, write_whole
from tunefleet.api.queries import Store
from tunefleet.db.database import Database
from tunefleet.db.regressions import Regression
from tunefleet.errors import NoAnswer
from tunefleet.findings import Finding
from tunefleet.model import Record
from tunefleet.reports import overview, rendering
from tunefleet.reports.events import Event
from tunefleet.reports.shares import Share
from tunefleet.rows import Rows


@dataclass(frozen=True)
class Reported(Record):
    """What ``report`` wrote, and what it found."""

    files: list[str]
    winners: int
    attention: list[Finding]
    markdown: str
    regressions: list[Regression] = field(default_factory=list)  # those that are open, which `attention` has too
    events: list[Event] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)  # each kernel's, of the time of a recording or an operation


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
        found = database.read(lambda connection: overview.gather(connection, tag, arch), empty=None, snapshot=True)
        if found is None or not (found.winners or found.attention or found.events):
            for_arch = f" for {arch}" if arch else ""
            raise NoAnswer(f"{database.address} has nothing to report under the tag {tag}{for_arch}")
    summary = rendering.markdown(found)
    if output is not None:
        write_whole(Path(output), rendering.page(found))
    if markdown is not None:
        write_whole(Path(markdown), summary)
    files = [str(path) for path in (output, markdown) if path]
    return Reported(
        files=files,
        winners=len(found.winners),
        attention=found.attention,
        markdown=summary,
        regressions=found.regressions,
        events=found.events,
        shares=Rows(found.shares),
    )
