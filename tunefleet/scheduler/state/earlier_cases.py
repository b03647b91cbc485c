"""The live cases that other jobs have brought to a study's key. A key has one winner, so it must pass these too.

They are not searched. Only the configs that would go to the final are run on them, and such a trial is a *vetting*.
"""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.model import Case, Config, Fields, Status, parse_value
from tunefleet.scheduler.state.case_search import CaseSearch

_CONFIGS_NAMED = 3


@dataclass(frozen=True)
class UnrunnableCase:
    """A live case that this job can't run, so that only its stored results speak for a config."""

    case: Case
    params: Fields  # with the workload's defaults filled in
    reason: str
    passed: Mapping[Config, bool]  # for each config that has run on it
    outdated: bool = False  # Those results are of another version of the kernel.

    @classmethod
    def of(cls, case_search: CaseSearch, reason: str) -> UnrunnableCase:
        passed = {config: result.status is Status.OK for config, result in case_search.results.items()}
        return cls(case_search.case, case_search.search.basis.params, reason, passed)


class EarlierCases:
    """One study's earlier cases, sorted by whether they can be run. The planner makes it, and its study changes it."""

    def __init__(self, searches: Iterable[CaseSearch] = (), unrunnable: Iterable[UnrunnableCase] = ()) -> None:
        self.searches = list(searches)
        self._unrunnable = list(unrunnable)
        self._broken: list[CaseSearch] = []  # Nothing passes their present code, so they have no say.
        self._lapsed: list[UnrunnableCase] = []  # No config of today's kernel can have passed them.

    def __bool__(self) -> bool:
        return bool(self.searches or self._unrunnable)

    def objection(self, config: Config) -> str | None:
        """Why a config may not win, as far as is known without another trial."""
        for lost in self._unrunnable:
            if not lost.passed.get(config):
                return f"{config} has not passed {lost.case} ({_how_to_retire(lost.case, lost.params)})"
        for each in self.searches:
            result = each.results.get(config)
            if each.refuses(config):
                verdict = "is not in the space of"
            elif result is not None and result.status is not Status.OK:
                verdict = f"fails ({result.status}) on"
            else:
                continue
            retire = _how_to_retire(each.case, each.search.basis.params)
            return f"{config} {verdict} the earlier case {each.case} ({retire})"
        return None

    def rules_out(self, config: Config) -> bool:
        """Whether there is an ``objection``. This is quicker."""
        return self._has_failed(config) or not all(lost.passed.get(config) for lost in self._unrunnable)

    def _has_failed(self, config: Config) -> bool:
        return any(each.has_failed(config) or each.refuses(config) for each in self.searches)

    def is_passed_by(self, config: Config) -> bool:
        return not self.rules_out(config) and all(config in each.results for each in self.searches)

    def slowdowns(self, config: Config) -> tuple[float, ...]:
        """The config's time over the best one's, on each case that it has passed."""
        timed = ((each.results[config].time_us, each.best_us) for each in self.searches if config in each.results)
        return tuple(time_us / best_us for time_us, best_us in timed if time_us and best_us)

    def to_vet(self, finalists: Callable[[], Sequence[Config]]) -> list[tuple[CaseSearch, Config]]:
        """The trials that must come before a final. ``finalists`` gives the best configs that are not ruled out."""
        while True:
            # Each has failed all that was tried on it. Until something passes, it may be a broken workload.
            suspects = [each for each in self.searches if each.seems_broken]
            if configs := finalists():
                return _untried(suspects, configs) or _untried(self.searches, configs)
            if not suspects:
                return []
            if second_chances := [pair for each in suspects for pair in _untried([each], each.former_passes)]:
                return second_chances
            worst = max(suspects, key=lambda each: len(each.results))
            self.searches.remove(worst)
            self._broken.append(worst)

    def give_up(self, case_search: CaseSearch, reason: str) -> None:
        """A case has stopped running in the middle of the job."""
        if case_search in self.searches:
            self.searches.remove(case_search)
            lost = UnrunnableCase.of(case_search, reason)
            if case_search.is_live:
                self._unrunnable.append(lost)
            else:
                passed = {**dict.fromkeys(case_search.former_passes, True), **lost.passed}
                self._unrunnable.append(UnrunnableCase(lost.case, lost.params, reason, passed, outdated=True))
        elif case_search.is_live:  # It is one of the job's own.
            self._unrunnable.append(UnrunnableCase.of(case_search, reason))

    def lapse_outdated(self, valid: Collection[Config]) -> None:
        """A case that went with an old version of the kernel has no say if it would leave the new one no config."""
        for lost in list(self._unrunnable):
            if valid and lost.outdated and not any(lost.passed.get(config) for config in valid):
                self._unrunnable.remove(lost)
                self._lapsed.append(lost)

    def held_back(self, best_without: Callable[[Callable[[Config], bool]], Sequence[Config]]) -> list[Config]:
        """The configs that would be finalists, but for having never run on a case that now can't be run.

        ``best_without`` gives the best configs among those that a test does not rule out.
        """
        if not self._unrunnable:
            return []

        def has_failed(config: Config) -> bool:
            return self._has_failed(config) or any(lost.passed.get(config) is False for lost in self._unrunnable)

        return [config for config in best_without(has_failed) if self.rules_out(config)]

    def notes(self, held_back: Sequence[Config]) -> list[str]:
        """What the user is to hear of the cases that were not run in full."""
        notes = [
            f"{each.describe_failure()}, so this earlier case has no say "
            f"({_how_to_retire(each.case, each.search.basis.params)})"
            for each in self._broken
        ]
        for lost in (*self._unrunnable, *self._lapsed):
            untried = [str(config) or "{}" for config in held_back if config not in lost.passed]
            if lost in self._lapsed:
                effect = "no valid config of this version of the kernel has passed it, so it has no say"
            elif untried:
                effect = f"{' and '.join(untried[:_CONFIGS_NAMED])} can't win without having passed it"
            elif lost.outdated:
                effect = "its results from before the code changed were used instead"
            else:
                continue
            retire = _how_to_retire(lost.case, lost.params)
            notes.append(f"the case {lost.case} can't be run, and {effect} ({retire}). The cause: {lost.reason}")
        return notes

    def forget_results(self) -> None:
        """Frees their memory, once the study has closed."""
        self.searches = []
        self._unrunnable = []
        self._broken = []
        self._lapsed = []


def _untried(searches: Iterable[CaseSearch], configs: Sequence[Config]) -> list[tuple[CaseSearch, Config]]:
    return [
        (each, config)
        for each in searches
        for config in configs
        if config not in each.results and not each.refuses(config)
    ]


def _how_to_retire(case: Case, params: Fields) -> str:
    # A command line has no way to spell a dict. Without it, the line may cover more cases than this one.
    words = [f"{name}={_as_typed(value)}" for name, value in params.items() if "{" not in json.dumps(value)]
    return f"to drop that case, run `{shlex.join(['tunefleet', 'retire', case.workload, *words])}`"


def _as_typed(value: Any) -> str:
    """The text that the command line reads as this value."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_as_typed, value))}]"
    if isinstance(value, str) and (not value or "," in value or parse_value(value) != value):
        return f'"{value}"'
    return str(value)
