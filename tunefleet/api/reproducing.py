"""``tunefleet repro``: the one place where the user's code runs in the caller's own process."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tunefleet.api.workloads import add_workload
from tunefleet.db import trials
from tunefleet.db.database import Database
from tunefleet.errors import BadInput, Unavailable
from tunefleet.model import Case, Config, Record
from tunefleet.workers import identity, measure
from tunefleet.workers import protocol as p
from tunefleet.workers.child import open_studio
from tunefleet.workers.describe import describe
from tunefleet.workers.host import CPU
from tunefleet.workers.scenes import Refused
from tunefleet.workers.sources import Sources


@dataclass(frozen=True)
class Reproduced(Record):
    id: int
    kernel: str
    config: Config
    status: str
    stored_status: str
    message: str
    time_us: float | None
    sources: dict[str, str] = field(repr=False)


def device_sources(sources: dict[str, str]) -> dict[str, str]:
    return {
        name: text for name, text in sources.items() if name.endswith((".ptx", ".amdgcn", ".cu", ".cpp"))
    } or sources


def repro(
    id: int,
    workload: str | None = None,
    dump: Path | None = None,
    store: str | os.PathLike[str] | None = None,
    note: Callable[[str], None] = print,
) -> Reproduced:
    with Database(store) as database:
        found = database.read(lambda connection: trials.find_trials(connection, id=id), [])
        if not found:
            raise BadInput(f"{database.address} has no trial {id}: `tunefleet trials` lists them")
        (trial,) = found
        options = database.read(lambda connection: trials.job_options(connection, trial.job), {})
    if trial.target.arch != "cpu" and not identity.may_have_accelerator():
        raise Unavailable(f"trial {id} ran on {trial.target.device}, and this host has no accelerator")
    sources = Sources(paths=[path for path in options.get("paths", []) if os.path.isdir(path)])
    case = Case(add_workload(sources, workload or trial.workload), trial.case)
    faulthandler.enable(sys.__stderr__ or 2)
    studio = open_studio(
        p.Setup(sources, timer=options["timer"]), CPU if trial.target.arch == "cpu" else 0, lambda _: None
    )
    studio.on_error = traceback.print_exception
    note(f"{trial.kernel} {trial.key}\nconfig: {trial.config}")
    with contextlib.redirect_stdout(sys.stderr), studio.context.exclusive():
        described = describe(studio, p.Describe(case))
        site = p.Site(trial.kernel, trial.key)
        info = next((info for info in described.sites if info.site == site), None)
        if info is None:
            raise BadInput(f"{case} no longer calls {trial.kernel} with {trial.key}")
        if info.fingerprint != trial.fingerprint:
            note("The kernel has changed since this trial.")
        if studio.context.hello.target != trial.target:
            note(f"The trial ran on {trial.target.device} with {trial.target.toolchain}. This host differs.")
        scene = p.Scene(case, described.scene.pins, described.scene.direct, info.time_whole)
        try:
            outcome = measure.trial(studio, scene, site, trial.config, None)
        except Refused:
            raise BadInput(f"`where` now refuses {trial.config}") from None
    generated = {name: text for launch in studio.last_launches for name, text in launch.sources().items()}
    if dump is not None:
        _write(dump, generated)
    time_us = outcome.timing.time_us if outcome.timing else None
    return Reproduced(
        id, trial.kernel, trial.config, outcome.status.value, trial.status, outcome.message, time_us, generated
    )


def _write(folder: Path, sources: dict[str, str]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in sources.items():
            (folder / re.sub(r"[^\w.-]", "_", name)).write_text(text)
    except OSError as error:
        raise BadInput(f"can't write to {folder}: {error.strerror}") from None
