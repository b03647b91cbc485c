"""What is settled about a study before it starts."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tunefleet.model import Config, Winner
from tunefleet.scheduler.state.regressions import History
from tunefleet.search_spaces.space import Space
from tunefleet.workers import protocol as p


class StudyMode(enum.Enum):
    SEARCH = enum.auto()  # A strategy proposes configs, and a final picks among the best.
    RECHECK = enum.auto()  # An earlier job finished the search, so at most its winner is checked and timed again.


@dataclass(frozen=True)
class StudyPlan:
    """Made by the planner from the job's options and the store."""

    kernel_key: p.KernelKey
    space: Space
    mode: StudyMode = StudyMode.SEARCH
    incumbent: Winner | None = None  # the stored winner for this very version of the kernel, and this target
    default: Config | None = None  # what the kernel uses when it is not tuned
    # A winner is stored with one of these digests, by which a later job knows that it need not search again.
    search_signature: str = ""  # of this strategy, with these settings, run to its end
    space_signature: str = ""  # of the whole space having been tried, by any strategy
    margin: float = 0.01  # how much faster a config must be to replace the last winner
    weight: float = 1.0  # its claim on a budget, relative to other studies
    history: History | None = None  # what a sweep compares the result with
    is_banned: Callable[[Config], bool] = lambda config: False
    reused: int = 0  # how many stored trials it starts with
    # Each config's slowdowns against the best, on the cases of earlier jobs that have the same key.
    elsewhere: Mapping[Config, tuple[float, ...]] = field(default_factory=dict)

    @property
    def previous(self) -> Config | None:
        """The winner before this job. A sweep knows that of an earlier version too."""
        if self.incumbent is not None:
            return self.incumbent.config
        if self.history is not None:
            return self.history.config
        return None
