"""Imports a workload in the child, and builds its inputs."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import sys
import traceback
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunefleet.backends import interception
from tunefleet.errors import BadInput, TunefleetError, suggest
from tunefleet.runtime.fingerprint import is_installed
from tunefleet.runtime.workload import Workload
from tunefleet.workers import blame, host_info, script_guard
from tunefleet.workers.accuracy.arguments import Call
from tunefleet.workers.accuracy.poison import Poison
from tunefleet.workers.execution.context import Context
from tunefleet.workers.execution.settings import seed_everything
from tunefleet.workers.replay.shipping import split_address

if TYPE_CHECKING:
    from tunefleet.workers.replay.kernels import RecordedKernel

_OUR_FOLDER = str(Path(__file__).parents[2]) + os.sep
_FRAMES_SHOWN = 3
_HEADLINE_CHARACTERS = 2000


def users_traceback(error: BaseException) -> str:
    """The error, the last lines of the user's own that led to it, and the line that raised it."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_OUR_FOLDER, "<frozen")) and "/importlib/" not in frame.filename
    ]
    if isinstance(error, TunefleetError):
        return f"{error} ({frames[-1].filename}, line {frames[-1].lineno})" if frames else str(error)
    own = [frame for frame in frames if not is_installed(frame.filename)]
    shown = own[-_FRAMES_SHOWN:] or frames[-_FRAMES_SHOWN:]
    if frames and frames[-1] is not shown[-1]:
        shown.append(frames[-1])
    *detail, headline = traceback.format_exception_only(error)
    if headline.count("\n") > 1:  # It may be a compiler's output, with the cause far down.
        headline = blame.message_of(error).partition("\n")[0] + "\n"
    return (headline[:_HEADLINE_CHARACTERS] + "".join(traceback.format_list(shown) + detail)).rstrip()


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turns an error in the user's set-up code into ``BadInput``, with ``what`` in front. The worker's own pass."""
    try:
        yield
    except BaseException as error:  # such as pytest's skip, which is no `Exception`
        if not blame.is_set_ups_mistake(error, host_info.disks_are_sound):
            raise
        raise BadInput(f"{what}: {users_traceback(error)}") from None


@contextlib.contextmanager
def _importing(what: str) -> Iterator[None]:
    gc.disable()  # A library may load thousands of modules, which leave nothing to collect.
    try:
        with blaming(what), script_guard.importing():
            yield
    finally:
        gc.freeze()
        gc.enable()
        interception.set_server(None)  # The file may call tunefleet.use, but here the tuner chooses.


def import_module(name: str) -> Mapping[str, Any]:
    """The module's variables."""
    try:
        with _importing(f"importing {name} failed"):
            return vars(importlib.import_module(name))
    except script_guard.ReachedTune as stop:
        # Python drops a module whose import has raised, so it is rebuilt from its variables in the traceback.
        scopes = (frame.f_globals for frame, _ in traceback.walk_tb(stop.__traceback__))
        scope = next(scope for scope in scopes if scope.get("__name__") == name)
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(scope)
        return scope


@functools.cache
def load_recorded_kernel(context: Context, address: str) -> RecordedKernel:
    from tunefleet.workers.replay.kernels import RecordedKernel  # It loads NumPy, which a workload may do without.

    recording, kernel = split_address(address)
    folder = context.setup.sources.recordings.get(recording)
    if folder is None:
        raise BadInput(f"the recording {recording} is no longer where it was")
    with _importing("it can't be loaded"):
        return RecordedKernel(folder, kernel, context.device.torch_device)


@functools.cache
def load_workload(address: str) -> Workload:
    module, _, name = address.partition(":")
    scope = import_module(module)
    found = scope.get(name)
    if isinstance(found, Workload):
        return found
    workloads = [other for other, value in scope.items() if isinstance(value, Workload)]
    hint = suggest(name, workloads) if workloads else "Decorate an input builder with @tunefleet.workload(...)."
    if not name:
        raise BadInput(f"name a workload of {module} after a colon. {hint}")
    if found is None:
        raise BadInput(f"{module} has no workload named {name}. {hint}")
    raise BadInput(f"{address} is not a workload. {hint}")


def build_inputs(workload: Workload, params: Mapping[str, Any], *, seed: int, device: str) -> Call:
    """Runs the input builder with ``device`` as torch's default."""
    seed_everything(seed, device)
    on_device = sys.modules["torch"].device(device) if "torch" in sys.modules else contextlib.nullcontext()
    # An output parameter made with torch.empty is poisoned too. `Arguments` gives each its guard band, which would
    # miss a write past the end if the tensor's memory already ended in another.
    with blaming(f"the input builder {workload.name} failed"), on_device, Poison(guard_bands=False).active():
        built = workload.build(**params)
    if built is None:
        raise BadInput(f"{workload.name} returned None: return a tuple of arguments, or a dict of keyword arguments")
    if isinstance(built, dict):
        return (), built
    if isinstance(built, tuple):
        return built, {}
    return (built,), {}
