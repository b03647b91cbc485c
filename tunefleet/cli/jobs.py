"""The commands that list, follow and stop jobs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from tunefleet.cli import arguments as a
from tunefleet.cli import output
from tunefleet.errors import BadInput
from tunefleet.wording import count, duration

if TYPE_CHECKING:
    from tunefleet.db.jobs import Job


def jobs(
    store: a.Store = None,
    as_json: a.Json = False,
    job: Annotated[int | None, typer.Argument(metavar="[ID]", help="Show this job alone.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Follow the job's progress until it ends.")] = False,
) -> None:
    """List the store's jobs, or show how far one has come."""
    from tunefleet.api import following, queries

    if job is None:
        if watch:
            raise BadInput("--watch follows one job: give its id, as in `tunefleet jobs 12 --watch`")
        listed = queries.jobs(store=store)
        if as_json:
            output.show_json(listed)
        elif listed:
            _show_table(listed)
        else:
            output.say("No jobs yet.")
        return
    if watch:
        for each in following.watch(job, store=store):
            if each.status == "running":
                output.say(f"[{duration(each.duration_s)}] {each.message or 'starting'}")
    _show_one(following.job(job, store=store), as_json)


def cancel(
    job: Annotated[int, typer.Argument(metavar="ID", help="As `tunefleet jobs` lists it.")],
    store: a.Store = None,
    as_json: a.Json = False,
) -> None:
    """Stop a job, from any host that reaches its store. It keeps its results."""
    from tunefleet.api import following

    found = following.cancel(job, store=store)
    if as_json:
        output.show_json(found)
    elif found.status == "cancelled":
        output.say(f"Job {job} is cancelled. Its results are kept, and running it again resumes it.")
    elif found.status == "cancelling":
        output.say(f"Job {job} has been asked to stop, and has not done so yet. See `tunefleet jobs {job} --watch`.")
    else:
        output.say(f"Job {job} is not running: its status is {found.status}.")


def _show_one(job: Job, as_json: bool) -> None:
    if as_json:
        output.show_json(job)
        return
    _show_table([job])
    if job.message:
        output.show(job.message)


def _show_table(listed: Sequence[Job]) -> None:
    rows = [
        (
            job.id,
            job.started_at,
            f"{job.command} {job.subject}",
            job.tag,
            f"{job.status}, {count(job.regressions, 'regression')}" if job.regressions else job.status,
            job.measured,
            job.reused,
            duration(job.duration_s),
        )
        for job in listed
    ]
    headers = ("id", "started", "job", "tag", "status", "measured", "reused", "took")
    output.table(headers, rows, right=("id", "measured", "reused", "took"))
