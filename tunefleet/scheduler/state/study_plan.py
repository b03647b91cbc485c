"""What is settled about a study before it starts."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tunefleet.model import Case, Config, Winner
from tunefleet.scheduler.state.regressions import History, ReferenceTime
from tunefleet.scheduler.state.starts import Start
from tunefleet.search_spaces.space import Listed, Space
from tunefleet.workers import protocol as p


class StudyMode(enum.Enum):
    SEARCH = enum.auto()  # A strategy proposes configs, and a final picks among the best.
    RECHECK = enum.auto()  # An earlier job finished the search, so at most its winner is checked and timed again.


def admits(space: Space, default: Config | None, config: Config) -> bool:
    """Whether a config competes. A listed space has the default unless ``where`` refuses it, but a grid may lack it."""
    return space.find(config) is not None or (not isinstance(space, Listed) and config == default)


@dataclass(frozen=True)
class StudyPlan:
    """Made by the planner from the job's options and the store."""

    kernel_key: p.KernelKey
    space: Space
    mode: StudyMode = StudyMode.SEARCH
    incumbent: Winner | None = None  # the stored winner for this very version of the kernel, and this target
    default: Config | None = None  # what the kernel uses when it is not tuned
    factory: str = ""  # as in `KernelInfo`
    # A winner is stored with one of these digests, by which a later job knows that it need not search again.
    search_signature: str = ""  # of this strategy, with these settings, run to its end
    space_signature: str = ""  # of the whole space having been tried, by any strategy
    margin: float = 0.01  # how much faster a config must be to replace the last winner
    weight: float = 1.0  # its claim on a budget, relative to other studies
    history: History | None = None  # what a sweep compares the result with
    # What a sweep compares each whole operation with. The studies of a target share it.
    operation_times: Mapping[Case, ReferenceTime] = field(default_factory=dict)
    is_banned: Callable[[Config], bool] = lambda config: False
    reused: int = 0  # how many stored trials it starts with
    # The incumbent has passed a live case that is not this job's, so a broken workload here must not unseat it.
    incumbent_serves_others: bool = False
    # Each config's slowdowns against the best on the key's earlier cases, as stored. They help to rank the finalists.
    elsewhere: Mapping[Config, tuple[float, ...]] = field(default_factory=dict)
    why_searched: str = ""  # what keeps an earlier winner from standing; only dry runs and gates work this out
    # Only in a gate, for a key that has changed: a digest of all that its verdict depends on.
    verdict_signature: str = ""
    starts: tuple[Start, ...] = ()  # from `--start-from`
    outside_space: tuple[Config, ...] = ()  # starting points that compete though the space lacks them, or once won so
    declared: Space | None = None  # as in `KernelInfo`, as is the next
    is_drawn: bool = False

    def admits(self, config: Config) -> bool:
        if self.is_drawn and self.declared is not None and self.declared.find(config) is not None:
            return True  # Its trial will ask `where`.
        return admits(self.space, self.default, config) or config in self.outside_space

    @property
    def start_configs(self) -> list[Config]:
        """Those that are to be tried first, and timed in the final."""
        return list(dict.fromkeys(start.config for start in self.starts if not start.why_skipped))

    @property
    def previous(self) -> Config | None:
        """The winner before this job. A sweep knows that of an earlier version too."""
        if self.incumbent is not None:
            return self.incumbent.config
        if self.history is not None:
            return self.history.config
        return None
