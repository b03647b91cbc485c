"""Finds the fastest correct config of Triton and TileLang kernels, on one device or a Ray fleet.

Importing this package loads the standard library only. The tuner behind ``tune`` and ``best`` loads on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tunefleet.backends.tilelang.carver import carver_space
from tunefleet.capture.environment import record_if_asked
from tunefleet.errors import BadInput, NoAnswer, TunefleetError, Unavailable
from tunefleet.model import VERSION as __version__
from tunefleet.production import stats, use, use_environment
from tunefleet.runtime.override import override
from tunefleet.runtime.tunable import tunable
from tunefleet.runtime.workload import workload
from tunefleet.search_spaces.ascend import ascend_space
from tunefleet.search_spaces.space import grid

if TYPE_CHECKING:
    from tunefleet.api.accepting import accept
    from tunefleet.api.checking import check
    from tunefleet.api.explaining import explain
    from tunefleet.api.exporting import export
    from tunefleet.api.fleet import devices
    from tunefleet.api.following import cancel
    from tunefleet.api.queries import best, jobs
    from tunefleet.api.recordings import show
    from tunefleet.api.reporting import report
    from tunefleet.api.retiring import retire
    from tunefleet.api.stores import prune
    from tunefleet.api.sweeping import sweep
    from tunefleet.api.tables import diff
    from tunefleet.api.trial_lists import trials
    from tunefleet.api.tuning import tune
    from tunefleet.api.verifying import verify
    from tunefleet.api.warming import warm
    from tunefleet.api.winners import ban, history, rollback

__all__ = [
    "BadInput",
    "NoAnswer",
    "TunefleetError",
    "Unavailable",
    "__version__",
    "accept",
    "ascend_space",
    "ban",
    "best",
    "cancel",
    "carver_space",
    "check",
    "devices",
    "diff",
    "explain",
    "export",
    "grid",
    "history",
    "jobs",
    "override",
    "prune",
    "report",
    "retire",
    "rollback",
    "show",
    "stats",
    "sweep",
    "trials",
    "tunable",
    "tune",
    "use",
    "verify",
    "warm",
    "workload",
]

# The module of tunefleet.api that holds each function.
_ON_FIRST_USE = {
    "accept": "accepting",
    "ban": "winners",
    "best": "queries",
    "cancel": "following",
    "check": "checking",
    "devices": "fleet",
    "diff": "tables",
    "explain": "explaining",
    "export": "exporting",
    "history": "winners",
    "jobs": "queries",
    "prune": "stores",
    "report": "reporting",
    "retire": "retiring",
    "rollback": "winners",
    "show": "recordings",
    "sweep": "sweeping",
    "trials": "trial_lists",
    "tune": "tuning",
    "verify": "verifying",
    "warm": "warming",
}

use_environment()
record_if_asked()


def __getattr__(name: str) -> Any:
    if name in _ON_FIRST_USE:
        return getattr(importlib.import_module(f"tunefleet.api.{_ON_FIRST_USE[name]}"), name)
    raise AttributeError(f"module 'tunefleet' has no attribute {name!r}")
