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
from tunefleet.workers import host_info
from tunefleet.workers import protocol as p
from tunefleet.workers.execution.runner import Refused
from tunefleet.workers.sources import Sources
from tunefleet.workers.supervision.host import CPU
from tunefleet.workers.tasks import measure
from tunefleet.workers.tasks.discover import describe
from tunefleet.workers.tasks.main import open_runner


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
    if trial.target.arch != "cpu" and not host_info.may_have_accelerator():
        raise Unavailable(f"trial {id} ran on {trial.target.device}, and this host has no accelerator")
    sources = Sources(paths=[path for path in options.get("paths", []) if os.path.isdir(path)])
    case = Case(add_workload(sources, workload or trial.workload), trial.case)
    faulthandler.enable(sys.__stderr__ or 2)
    runner = open_runner(
        p.Setup(sources, timer=options["timer"]), CPU if trial.target.arch == "cpu" else 0, lambda _: None
    )
    runner.on_error = traceback.print_exception
    note(f"{trial.kernel} {trial.key}\nconfig: {trial.config}")
    with contextlib.redirect_stdout(sys.stderr), runner.context.exclusive():
        described = describe(runner, p.Discover(case))
        kernel_key = p.KernelKey(trial.kernel, trial.key)
        info = next((info for info in described.kernels if info.kernel_key == kernel_key), None)
        if info is None:
            raise BadInput(f"{case} no longer calls {trial.kernel} with {trial.key}")
        if info.fingerprint != trial.fingerprint:
            note("The kernel has changed since this trial.")
        if runner.context.hello.target != trial.target:
            note(f"The trial ran on {trial.target.device} with {trial.target.toolchain}. This host differs.")
        pinned_case = p.PinnedCase(case, described.pinned_case.pins, info.scope)
        try:
            outcome = measure.trial(runner, pinned_case, kernel_key, trial.config, None)
        except Refused:
            raise BadInput(f"`where` now refuses {trial.config}") from None
    generated = {name: text for launch in runner.last_launches for name, text in launch.sources().items()}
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
