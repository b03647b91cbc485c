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
from typing import Any

from tunefleet.api.workloads import add_workload
from tunefleet.db import prunes, trials
from tunefleet.db.database import Database
from tunefleet.errors import BadInput, Unavailable
from tunefleet.model import Case, Config, Outcome, Record
from tunefleet.recording import contents
from tunefleet.workers import host_info
from tunefleet.workers import protocol as p
from tunefleet.workers.execution.runner import Refused, Subject, TrialRunner
from tunefleet.workers.replay import shipping
from tunefleet.workers.sources import Sources
from tunefleet.workers.supervision.host import CPU
from tunefleet.workers.tasks import measure
from tunefleet.workers.tasks.discover import discover
from tunefleet.workers.tasks.main import open_runner


@dataclass(frozen=True)
class Reproduced(Record):
    """How a stored trial did when it was run again."""

    id: int
    kernel: str
    config: Config
    status: str
    stored_status: str
    message: str
    time_us: float | None
    sources: dict[str, str] = field(repr=False)  # the generated code, by file name


def device_sources(sources: dict[str, str]) -> dict[str, str]:
    """The last stage of the generated code, without the IR before it. All of it, if there is no such stage."""
    last_stage = {name: text for name, text in sources.items() if name.endswith((".ptx", ".amdgcn", ".cu", ".cpp"))}
    return last_stage or sources


def _stored_trial(id: int, store: str | os.PathLike[str] | None) -> tuple[trials.Trial, dict[str, Any]]:
    """The trial, and the options of its job."""
    with Database(store) as database:
        found = database.read(lambda connection: trials.find_trials(connection, id=id), [])
        if not found:
            pruned = ", which may have been pruned" if database.read(prunes.horizon, None) else ""
            raise BadInput(f"{database.address} has no trial {id}{pruned}: `tunefleet trials` lists them")
        (trial,) = found
        return trial, database.read(lambda connection: trials.job_options(connection, trial.job), {})


def _run_again(runner: TrialRunner, case: Case, trial: trials.Trial, *, note: Callable[[str], None]) -> Outcome:
    discovered = discover(runner, p.Discover(case))
    kernel_key = p.KernelKey(trial.kernel, trial.key)
    kernel = next((each for each in discovered.kernels if each.kernel_key == kernel_key), None)
    if kernel is None:
        raise BadInput(f"{case} no longer calls {trial.kernel} with {trial.key}")
    if kernel.fingerprint != trial.fingerprint:
        note("The kernel has changed since this trial.")
    if runner.context.hello.target != trial.target:
        note(f"The trial ran on {trial.target.device} with {trial.target.toolchain}. This host differs.")
    try:
        return measure.trial(runner, Subject(discovered.pinned_for(kernel), kernel_key), trial.config)
    except Refused:
        raise BadInput(f"`where` now refuses {trial.config}") from None


def repro(
    id: int,
    workload: str | None = None,
    dump: Path | None = None,
    store: str | os.PathLike[str] | None = None,
    note: Callable[[str], None] = print,
) -> Reproduced:
    """Runs a trial again. ``workload`` is where its workload or recording is now. ``dump`` gets the generated code."""
    trial, options = _stored_trial(id, store)
    on_cpu = trial.target.arch == "cpu"
    if not on_cpu and not host_info.may_have_accelerator():
        raise Unavailable(f"trial {id} ran on {trial.target.device}, and this host has no accelerator")
    sources = Sources(paths=[path for path in options.get("paths", []) if os.path.isdir(path)])
    if shipping.is_recorded(trial.workload):
        name, _ = shipping.split_address(trial.workload)
        folder = contents.open_folder(Path(workload or options.get("recordings", {}).get(name, name)).absolute())
        shipping.ship(sources, name, folder, to_other_hosts=False)
        case = Case(trial.workload, trial.case)
    else:
        case = Case(add_workload(sources, workload or trial.workload), trial.case)
    faulthandler.enable(sys.__stderr__ or 2)
    setup = p.Setup(sources, timer=options["timer"])
    runner = open_runner(setup, device=CPU if on_cpu else 0, send=lambda reply: None)
    runner.on_error = traceback.print_exception
    note(f"{trial.kernel} {trial.key}\nconfig: {trial.config}")
    with contextlib.redirect_stdout(sys.stderr), runner.context.exclusive():
        outcome = _run_again(runner, case, trial, note=note)
    generated = {name: text for launch in runner.last_launches for name, text in launch.sources().items()}
    if dump is not None:
        _write(dump, generated)
    return Reproduced(
        id=id,
        kernel=trial.kernel,
        config=trial.config,
        status=outcome.status.value,
        stored_status=trial.status,
        message=outcome.message,
        time_us=outcome.timing.time_us if outcome.timing else None,
        sources=generated,
    )


def _write(folder: Path, sources: dict[str, str]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in sources.items():
            (folder / re.sub(r"[^\w.-]", "_", name)).write_text(text)
    except OSError as error:
        raise BadInput(f"can't write to {folder}: {error.strerror}") from None
