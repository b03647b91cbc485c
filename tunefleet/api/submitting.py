"""``tunefleet submit``: runs a tunefleet command as a job on a Ray cluster."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from tunefleet.api import commits
from tunefleet.db.address import VARIABLE, Address
from tunefleet.errors import BadInput
from tunefleet.scheduler.pools import ray_jobs

_LOCAL_DASHBOARD = "http://127.0.0.1:8265"


def _without_store(arguments: Sequence[str]) -> tuple[list[str], str | None]:
    """Splits off a command's ``--store``, which may hold a password and so must not be on the job's command line."""
    kept = []
    store = None
    words = iter(arguments)
    for word in words:
        if word == "--store":
            store = next(words, None)
        elif word.startswith("--store="):
            store = word.partition("=")[2]
        else:
            kept.append(word)
    return kept, store


def submit(
    arguments: Sequence[str], address: str | None, folder: Path, store: str | None, log: Callable[[str], None]
) -> int:
    """Runs the command in a copy of ``folder`` on the cluster. Passes its output to ``log``, and returns its code."""
    if arguments[:1] == ["tunefleet"]:
        arguments = arguments[1:]
    arguments, inner_store = _without_store(arguments)
    if not arguments:
        raise BadInput("say what to run, as in: tunefleet submit -- tune work.py:gemm M=256")
    if not folder.is_dir():
        raise BadInput(f"the working folder {folder} does not exist")
    given = inner_store or store or os.environ.get(VARIABLE)
    parsed = Address.parse(given) if given else None
    if given and parsed and parsed.path and not os.path.isabs(given.removeprefix("sqlite:///")):
        raise BadInput(
            f"the store {given} would be made in Ray's temporary copy of the working folder, and never come back. "
            f"Give an absolute path on the head node, or a PostgreSQL URL in {VARIABLE}."
        )
    address = address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
    # The cluster gets a copy of the folder, which is no repository.
    named = (os.path.join(folder, word.partition(":")[0]) for word in arguments)
    variables = {commits.VARIABLE: commits.describe(list(filter(os.path.isfile, named)), folder)}
    return ray_jobs.submit(address or _LOCAL_DASHBOARD, arguments, folder.absolute(), parsed, log, variables=variables)
