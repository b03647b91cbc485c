"""How long a target's trials and finals take, as far as this job has seen."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Sequence

from tunefleet.model import Outcome
from tunefleet.scheduler.state.study_plan import StudyMode
from tunefleet.workers import protocol as p

LEAST_FINAL_S = 0.15
_TRIALS_IN_A_FINAL = 12  # Until a final has been timed, one is taken to cost this many trials more than the least.
_RECHECKS_IN_A_FINAL = 2
_FINALS_SLACK = 1.2
_BATCH_SLACK_S = 0.3
_RECENT_TRIALS = 31
_FEWEST_TRIALS_FOR_A_MEDIAN = 3
_RECENT_FINALS = 200
_SET_UP_FINALS = 3  # Up to this many of the longest finals are taken to have paid for setting up a worker.


class Costs:
    """Running totals and recent samples, which the machine adds to as replies come in."""

    def __init__(self) -> None:
        self.trials = 0  # not counting revalidations
        self.trials_s = 0.0  # of devices' time, in all
        self._recent_trials_s: collections.deque[float] = collections.deque(maxlen=_RECENT_TRIALS)
        self._recent_finals_s: dict[StudyMode, collections.deque[float]] = {
            mode: collections.deque(maxlen=_RECENT_FINALS) for mode in StudyMode
        }

    @property
    def finals_timed(self) -> int:
        return sum(map(len, self._recent_finals_s.values()))

    def add_trial(self, mode: p.TrialMode, outcome: Outcome) -> None:
        if mode is p.TrialMode.FULL:
            self.trials += 1
        self.trials_s += outcome.device_s
        if outcome.timing is not None:
            self._recent_trials_s.append(outcome.device_s)

    def add_final(self, mode: StudyMode, took_s: float) -> None:
        self._recent_finals_s[mode].append(took_s)

    def finals_s(self, *, finals: int, rechecks: int, devices: int) -> float:
        """The wall time to allow for this many finals that follow a search, and this many that only recheck."""
        trial_s = 0.0
        if len(self._recent_trials_s) >= _FEWEST_TRIALS_FOR_A_MEDIAN:
            trial_s = statistics.median_low(self._recent_trials_s)
        recheck_s = _usual_s(self._recent_finals_s[StudyMode.RECHECK])
        guess_s = max(LEAST_FINAL_S + _TRIALS_IN_A_FINAL * trial_s, _RECHECKS_IN_A_FINAL * (recheck_s or 0))
        final_s = _usual_s(self._recent_finals_s[StudyMode.SEARCH]) or guess_s
        total_s = finals * final_s + rechecks * (recheck_s or final_s / _RECHECKS_IN_A_FINAL)
        # The last final can't be shared among devices, and is allowed twice its time. Before the first one, a device
        # has to finish its batch of trials.
        return _FINALS_SLACK * (total_s - final_s) / max(1, devices) + 2 * final_s + _BATCH_SLACK_S


def _usual_s(times_s: Sequence[float]) -> float | None:
    """The mean without the longest few."""
    left_out = min(len(times_s) // 2, _SET_UP_FINALS)
    kept = sorted(times_s)[: len(times_s) - left_out]
    return statistics.fmean(kept) if kept else None
