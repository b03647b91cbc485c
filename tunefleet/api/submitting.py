"""``tunefleet submit``: runs a tunefleet command as a job on a Ray cluster."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from tunefleet.api import commits
from tunefleet.db.address import VARIABLE, Address
from tunefleet.errors import BadInput
from tunefleet.scheduler.options import path_list
from tunefleet.scheduler.pools import ray_jobs
from tunefleet.starting_points import sources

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


def _with_shipped_starts(
    arguments: Sequence[str], folder: Path, *, package: Path, log: Callable[[str], None]
) -> list[str]:
    """Copies each ``--start-from`` that this host has into a package, and makes the command name the copy.

    The working folder would not do: caches lie outside it, and Ray leaves out what git ignores.
    """
    words = []
    for word in arguments:
        words += word.split("=", 1) if word.startswith("--start-from=") else [word]
    for place in [place + 1 for place, word in enumerate(words[:-1]) if word == "--start-from"]:
        (given,) = path_list(words[place])
        path = folder / os.path.expanduser(given)
        if not os.path.exists(path):
            continue  # The head may have it.
        path = Path(os.path.abspath(path))
        source = sources.read(str(path))
        # The names of the two folders above a file may tell its device.
        copy = Path(str(place), *path.parts[1:][-3:])
        for file in map(Path, source.choices):
            destination = package / copy / file.relative_to(path)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, destination)
        for name, reason in source.unreadable.items():
            log(f"not used: {name}: {reason}\n")
        words[place] = f"{package.name}/{copy}"
    return words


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
    with tempfile.TemporaryDirectory() as staging:
        package = Path(staging, sources.SHIPPED_PACKAGE)
        arguments = _with_shipped_starts(arguments, folder, package=package, log=log)
        packages = [package] if package.exists() else []
        return ray_jobs.submit(
            address or _LOCAL_DASHBOARD,
            arguments,
            folder.absolute(),
            parsed,
            log,
            variables=variables,
            packages=packages,
        )
