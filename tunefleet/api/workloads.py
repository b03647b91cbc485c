"""Turns what a user calls a workload into an address that workers can import, and gathers its source."""

from __future__ import annotations

import importlib.machinery
import os
import sys
from collections.abc import Mapping
from typing import Any

from tunefleet.errors import BadInput, suggest
from tunefleet.kernels import BUILT_INS
from tunefleet.model import Case, Fields
from tunefleet.naming import module_of_file
from tunefleet.runtime.fingerprint import is_installed
from tunefleet.runtime.workload import Workload
from tunefleet.workers.execution.parameters import case_value
from tunefleet.workers.sources import PRELOADABLE, Sources, project_roots

_FORMS = "A workload is FILE.py:NAME, package.module:NAME, or a built-in's name."


def add_workload(sources: Sources, workload: Any, folder: str = "") -> str:
    """Returns the workload's address, ``module:name``. A file's path is taken from ``folder``."""
    if isinstance(workload, Workload):
        return _add_object(sources, workload)
    if not isinstance(workload, str):
        raise BadInput(f"{workload!r} is not a workload: decorate its input builder with @tunefleet.workload(...)")
    place, _, name = workload.rpartition(":")  # The place is a file or a module.
    if workload in BUILT_INS:
        place = f"tunefleet.kernels.{workload}"
    if not place and workload.endswith(".py"):
        place, name = workload, ""  # The worker will refuse this, and list the file's workloads.
    if not place:
        raise BadInput(f"there is no built-in workload {workload}. {suggest(workload, BUILT_INS)} {_FORMS}")
    if place.endswith(".py") or os.sep in place:
        path = os.path.abspath(os.path.join(folder, os.path.expanduser(place)))
        if not os.path.isfile(path):
            raise BadInput(f"there is no file {path}")
        return f"{_add_file(sources, path)}:{name}"
    if not all(part.isidentifier() for part in place.split(".")):
        raise BadInput(f"{workload} can't be read as a workload. {_FORMS}")
    sources.add(place, [folder, *project_roots()] if folder else project_roots())
    return f"{place}:{name}"


def _add_file(sources: Sources, path: str) -> str:
    """Returns the name under which workers will import the file."""
    module, root = module_of_file(path)
    top = module.partition(".")[0]
    installed = importlib.machinery.PathFinder.find_spec(top, [p for p in sys.path if is_installed(p + os.sep)])
    needed_by_workers = top in sys.stdlib_module_names or top in PRELOADABLE
    if needed_by_workers and not (installed and is_installed(path)):
        raise BadInput(f"{path} would hide the module {top}, which workers need: rename it")
    if "." in os.path.splitext(os.path.basename(path))[0]:
        raise BadInput(f"{path} can't be imported, because its name has a dot in it: rename it")
    sources.add(module, [root, *project_roots()], path)
    return module


def _add_object(sources: Sources, workload: Workload) -> str:
    """For a workload that was passed as an object, finds the file and the name that it has there."""
    module = sys.modules.get(workload.build.__module__)
    path = getattr(module, "__file__", None)
    if module is None or path is None or not os.path.isfile(path):
        raise BadInput(
            f"workers import a workload from its file, and {workload.build.__name__} has none. In a notebook, write "
            'its cell to a file with "%%writefile work.py", then call tunefleet.tune("work.py:NAME", ...).'
        )
    name = next((name for name, value in vars(module).items() if value is workload), None)
    if name is None:
        raise BadInput(f"workers can't import {workload.name}: define it at the top level of {path}")
    if is_installed(path) or module.__name__.startswith("tunefleet."):
        return add_workload(sources, f"{module.__name__}:{name}")
    return f"{_add_file(sources, os.path.abspath(path))}:{name}"


def make_case(address: str, params: Any) -> Case:
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise BadInput(f"a case is a dict of the workload's parameters, such as dict(M=16), not {params!r}")
    workload = _if_imported(address)
    return Case(address, Fields({name: case_value(workload, name, value) for name, value in params.items()}))


def _if_imported(address: str) -> Workload | None:
    """The workload, if the user's program has imported it. The driver never does so itself."""
    module, _, name = address.partition(":")
    for candidate in (module, "__main__"):
        found = getattr(sys.modules.get(candidate), name, None)
        if isinstance(found, Workload):
            return found
    return None
