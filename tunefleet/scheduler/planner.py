"""Turns discovered cases, and what the store knows of them, into studies."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tunefleet.db import gates, trials, winners
from tunefleet.db.database import Database
from tunefleet.model import HELD, Case, Config, Search, Status, Target, TrialSummary, Winner
from tunefleet.scheduler import finished, history, live_cases, operation_history, reasons, start_plans
from tunefleet.scheduler.job_spec import JobKind, JobSpec, SearchSettings
from tunefleet.scheduler.live_cases import LiveCase
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.state.case_search import CaseSearch
from tunefleet.scheduler.state.earlier_cases import EarlierCases
from tunefleet.scheduler.state.regressions import History, ReferenceTime
from tunefleet.scheduler.state.study import Study
from tunefleet.scheduler.state.study_plan import StudyMode, StudyPlan, admits
from tunefleet.scheduler.state.trial_queue import module_of
from tunefleet.scheduler.store_view import StoreView
from tunefleet.scheduler.strategies import Strategies, known_times
from tunefleet.search_spaces.space import Listed, Space
from tunefleet.search_spaces.strategy import Strategy
from tunefleet.workers import protocol as p
from tunefleet.workers.sources import Sources

_FORMER_PASSES = 3  # how many are run on a case that all other configs fail, to see whether it is broken


@dataclass(frozen=True)
class KernelUse:
    """One case's use of a kernel at one key."""

    pinned_case: p.PinnedCase
    info: p.KernelInfo
    search: Search


@dataclass(frozen=True)
class Draft:
    """What the store alone says of a study, before any earlier case has been discovered."""

    plan: StudyPlan
    case_searches: list[CaseSearch]
    settings: SearchSettings
    live: list[LiveCase]  # the key's cases that are not this job's
    finished_winner: Winner | None  # the incumbent, if the search of this job's cases is finished
    stands: bool  # That winner has passed the other cases too, so there is nothing to do.
    has_retries: bool  # A trial that timed out under a shorter limit is to run again.


Answers = Mapping[Case, p.Discovered | p.WorkloadError]


class Planner:
    """Plans each target of one job. It keeps what it has read of the store."""

    of_gate = False

    def __init__(
        self,
        database: Database,
        options: Options,
        spec: JobSpec,
        sources: Sources | None = None,
        find_starts: start_plans.FindStarts | None = None,
    ) -> None:
        """``sources`` is the job's own copy of the project."""
        self._find_starts = find_starts
        self._database = database
        self._options = options
        self._spec = spec
        self._sources = sources or Sources()
        self._store = StoreView(database, options.tag)
        self._strategies = Strategies(self._store, options.seed)
        self._operation_times: dict[Target, dict[Case, ReferenceTime]] = {}

    def earlier_cases(self, target: Target, discovered: Sequence[p.Discovered]) -> list[p.Discover]:
        """The tasks that discover the live cases which other jobs have brought to this job's keys."""
        wanted: dict[Case, LiveCase] = {}
        for uses in self._uses_by_key(target, discovered):
            searches = [use.search for use in uses]
            live = live_cases.other_live_cases(self._store, searches)
            if live and not self._draft(uses, self._search_ids(searches, dry_run=True)).stands:
                wanted.update({each.case: each for each in live})
        for own in discovered:
            wanted.pop(own.pinned_case.case, None)
        # None for a module that workers have from the job's own set-up.
        sources: dict[str, Sources | None] = dict.fromkeys(
            [*self._sources.files, *map(module_of, self._spec.workloads)]
        )
        for case, each in wanted.items():
            module = module_of(case.workload)
            if module not in sources:
                of_its_job = self._store.last_job_options(each.last_passed.id)
                on_cluster = self._options.ray is not None
                sources[module] = live_cases.sources_for(case, of_its_job, self._sources, to_other_hosts=on_cluster)
        return [p.Discover(case, sources=sources[module_of(case.workload)]) for case in wanted]

    def retired_cases(self, target: Target, discovered: Sequence[p.Discovered]) -> list[Case]:
        """Those of the job's own cases that have been retired, as the store spells them."""
        found = [each.pinned_case.case for each in discovered]
        for uses in self._uses_by_key(target, discovered):
            searches = [use.search for use in uses]
            found += [row.case for row in self._store.searches_at(searches[0]) if live_cases.is_own(row, searches)]
        return [case for case in dict.fromkeys(found) if self._store.is_retired(case)]

    def plan(
        self, target: Target, discovered: Sequence[p.Discovered], earlier: Answers, *, dry_run: bool = False
    ) -> list[Study]:
        """A study for each kernel and key. Unless this is a dry run, their searches are added to the store.

        ``earlier`` has the replies to the tasks from ``earlier_cases``.
        """
        uses_by_key = self._uses_by_key(target, discovered)
        ids = iter(self._search_ids([use.search for uses in uses_by_key for use in uses], dry_run))
        answers = {**earlier, **{each.pinned_case.case: each for each in discovered}}
        self._operation_times[target] = self._reference_times_of_operations(uses_by_key)
        return [self._study(uses, [next(ids) for _ in uses], answers, dry_run=dry_run) for uses in uses_by_key]

    def _uses_by_key(self, target: Target, discovered: Sequence[p.Discovered]) -> list[list[KernelUse]]:
        timer = "wall" if target.arch == "cpu" else self._options.timer
        uses_by_key = _uses_by_kernel_key(target, discovered, timer, self.of_gate)
        keys_by_kernel = defaultdict(list)
        for kernel_key in uses_by_key:
            keys_by_kernel[kernel_key.kernel].append(kernel_key.key)
        for kernel, keys in keys_by_kernel.items():
            self._store.read_keys(kernel, keys, with_finals=self._spec.kind is JobKind.SWEEP)
        return list(uses_by_key.values())

    def _search_ids(self, searches: list[Search], dry_run: bool) -> Sequence[int]:
        if not dry_run:
            return self._database.write(lambda connection: trials.add_searches(connection, searches))
        # No row has the id 0, so a search that the store lacks finds no trials.
        found = self._database.read(lambda connection: trials.find_searches(connection, searches), [0] * len(searches))
        return [search_id or 0 for search_id in found]

    def _adopt_gates_trials(self, uses: Sequence[KernelUse], plan: StudyPlan) -> None:
        """Takes over what gates have measured of this very code, but no config from outside today's space."""
        if self.of_gate:
            return
        for use in uses:
            if (twin := self._store.twin(use.search)) is None:
                continue
            if configs := list(filter(plan.admits, self._store.results(twin))):
                tag = self._options.tag
                self._database.write(functools.partial(gates.adopt, search=use.search, configs=configs, tag=tag))

    def _draft(self, uses: list[KernelUse], ids: Sequence[int]) -> Draft:
        store, seed = self._store, self._options.seed
        searches = [use.search for use in uses]
        search, info = uses[0].search, uses[0].info
        settings = self._settings(searches)
        is_banned = functools.partial(store.bans(search.kernel), search.target, search.key)
        incumbent = _incumbent(store.current_winners(search.kernel, search.key), search, is_banned)
        plan = StudyPlan(
            kernel_key=info.kernel_key,
            space=_common_space(uses),
            incumbent=None if incumbent is None else incumbent.winner,
            default=info.default,
            factory=info.factory,
            margin=self._options.margin,
            weight=settings.weight,
            is_banned=is_banned,
            declared=info.declared,
            is_drawn=info.is_drawn,
        )
        paths = list(dict.fromkeys([*self._options.start_from, *settings.start_from]))
        starts = self._find_starts(info, search.target, plan.space, paths) if self._find_starts and paths else []
        plan = start_plans.with_starts(plan, starts, store, search.target)
        case_searches, has_retries = self._case_searches(uses, ids, plan)
        for each in case_searches:
            if each.pinned_case.replay is not None:
                each.calls = self._spec.recorded_calls.get(each.case, 1)
        live = live_cases.other_live_cases(store, searches)
        incumbent_passed = []  # for each of those cases
        if incumbent is not None:
            incumbent_passed = [live_cases.has_passed(store, incumbent.winner.config, each, search) for each in live]
        search_signature, space_signature = finished.signatures(plan, searches, settings, seed=seed)
        plan = dataclasses.replace(
            plan,
            search_signature=search_signature,
            space_signature=space_signature,
            reused=sum(len(each.results) for each in case_searches),
            incumbent_serves_others=any(incumbent_passed),
        )
        winner = None
        if incumbent is not None and (incumbent.winner.signature == HELD or not has_retries):
            winner = finished.finished_winner(
                store, plan, case_searches, incumbent=incumbent, settings=settings, seed=seed
            )
        if winner is not None and winner.signature == HELD:
            plan = start_plans.held_back(plan)
        stands = winner is not None and all(incumbent_passed) and not self._always_has_final(plan)
        return Draft(
            plan, case_searches, settings, live=live, finished_winner=winner, stands=stands, has_retries=has_retries
        )

    def _always_has_final(self, plan: StudyPlan) -> bool:
        """Even if its search is finished. Only a final can give the gain over a starting point."""
        return self._spec.kind is JobKind.SWEEP or bool(plan.start_configs)

    def _study(self, uses: list[KernelUse], ids: list[int], answers: Answers, *, dry_run: bool) -> Study:
        draft = self._draft(uses, ids)
        if not dry_run:
            self._adopt_gates_trials(uses, draft.plan)
        case_searches, winner = draft.case_searches, draft.finished_winner
        plan = dataclasses.replace(draft.plan, operation_times=self._operation_times[uses[0].search.target])
        if winner is not None:
            plan = dataclasses.replace(plan, mode=StudyMode.RECHECK, incumbent=winner)
            if draft.stands:
                return Study.already_finished(plan, case_searches, winner)
        earlier = self._earlier(draft, answers, dry_run)
        if winner is not None and not self._always_has_final(plan) and earlier.is_passed_by(winner.config):
            return Study.already_finished(plan, case_searches, winner)

        searches = [use.search for use in uses]
        configs = {config for each in earlier.searches for config in each.results}
        elsewhere = {config: earlier.slowdowns(config) for config in configs}
        plan = dataclasses.replace(plan, history=self._history(searches, plan), elsewhere=elsewhere)
        strategy = None
        if plan.mode is StudyMode.SEARCH:
            if len(case_searches) > 1:  # A key's only case is never set aside as broken.
                for each in case_searches:
                    passes = filter(plan.admits, live_cases.former_passes(self._store, each.search))
                    each.former_passes = list(itertools.islice(passes, _FORMER_PASSES))
            if dry_run or self.of_gate:
                why = reasons.why_searched(self._store, plan, searches, retries_timeouts=draft.has_retries)
                plan = dataclasses.replace(plan, why_searched=why)
            hints = self._hints(uses[0], draft.live)
            strategy = self._strategies.for_search(case_searches, plan.space, draft.settings, hints=hints)
        elif any(config not in each.results for config in plan.start_configs for each in case_searches):
            # The search is finished but for these, which a study tries whatever its strategy's limit.
            plan = dataclasses.replace(plan, mode=StudyMode.SEARCH)
            strategy = Strategy(plan.space, known_times(case_searches, plan.space), limit=0)
        study = Study(plan, case_searches, strategy, earlier)
        # Only a worker can tell whether `where` still accepts a config that is outside the space.
        if self._spec.kind is JobKind.SWEEP or plan.outside_space:
            study.plan_revalidations()
        return study

    def _earlier(self, draft: Draft, answers: Answers, dry_run: bool) -> EarlierCases:
        """The key's other live cases, as their present code makes them. Those that have left the key are left out."""
        search, kernel_key = draft.case_searches[0].search, draft.plan.kernel_key
        seen = {trials.search_digest(each.search) for each in draft.case_searches}
        runnable: list[tuple[KernelUse, LiveCase]] = []
        unrunnable = []
        for live in draft.live:
            answer = answers.get(live.case) or p.WorkloadError(live.case, "another job has only just run it")
            if isinstance(answer, p.WorkloadError):
                unrunnable.append(live_cases.unrunnable(self._store, live, search, answer.message))
                continue
            reason = answer.skipped.get(kernel_key)
            for use in _uses_by_kernel_key(search.target, [answer], search.timer, self.of_gate).get(kernel_key, ()):
                if use.search.fingerprint != search.fingerprint:
                    reason = "it calls another version of the kernel"
                elif trials.search_digest(use.search) not in seen:
                    seen.add(trials.search_digest(use.search))
                    runnable.append((use, live))
            if reason is not None:
                unrunnable.append(live_cases.unrunnable(self._store, live, search, reason))

        uses = [use for use, _ in runnable]
        ids = self._search_ids([use.search for use in uses], dry_run) if uses else []
        if not dry_run:
            self._adopt_gates_trials(uses, draft.plan)
        case_searches, _ = self._case_searches(uses, ids, draft.plan)
        with_history = [
            self._as_earlier(each, *pair, draft.plan) for each, pair in zip(case_searches, runnable, strict=True)
        ]
        return EarlierCases(with_history, unrunnable)

    def _as_earlier(self, case_search: CaseSearch, use: KernelUse, live: LiveCase, plan: StudyPlan) -> CaseSearch:
        space = use.info.space
        if isinstance(space, Listed) and plan.outside_space:
            space = Listed([*space, *plan.outside_space])
        passes = (
            config for config in self._store.passes(live.last_passed.id) if admits(space, use.info.default, config)
        )
        former_passes = list(itertools.islice(passes, _FORMER_PASSES))
        return dataclasses.replace(
            case_search,
            known_good=[],
            former_passes=former_passes,
            # If none of them can be run, nothing can show that the case has broken since.
            passed_before=case_search.passed_before or not former_passes,
            listed=space if isinstance(space, Listed) and not use.info.is_drawn else None,
        )

    def _hints(self, use: KernelUse, live: Sequence[LiveCase]) -> list[Config]:
        """What to try after the last winner and the default: other versions' and cases' best, then the kernel's own."""
        stored = self._store.current_winners(use.search.kernel, use.search.key)
        hints = [each.winner.config for each in reversed(stored)]
        if live:
            hints += self._store.passes(live[0].last_passed.id)[:1]
        return [*hints, *use.info.hints]

    def _settings(self, searches: Sequence[Search]) -> SearchSettings:
        """Those of the key's first case, with the weight and the starting points of all its cases."""
        of_job = SearchSettings(self._options.strategy, self._options.trials)
        of_cases = [self._spec.settings(search.target, search.case) or of_job for search in searches]
        start_from = tuple(path for settings in of_cases for path in settings.start_from)
        weight = sum(settings.weight for settings in of_cases)
        return dataclasses.replace(of_cases[0], weight=weight, start_from=start_from)

    def _case_searches(
        self, uses: list[KernelUse], ids: Sequence[int], plan: StudyPlan
    ) -> tuple[list[CaseSearch], bool]:
        """Each case's search with its stored trials, and whether any trial was left out so that it runs again."""
        case_searches = []
        has_retries = False
        for search_id, use in zip(ids, uses, strict=True):
            stored = self._stored_results(search_id, use.search, plan)
            results = {}
            for config, result in stored.items():
                if not plan.admits(config) or plan.is_banned(config):
                    continue
                if self._deserves_more_time(result):
                    has_retries = True
                else:
                    results[config] = result
            passed_before = any(result.status is Status.OK for result in stored.values())
            case_searches.append(
                CaseSearch(
                    search_id,
                    use.search,
                    use.pinned_case,
                    results=results,
                    passed_before=passed_before,
                    calls_in_a_run=use.info.calls,
                    first_failure=self._first_failure(search_id, use.search) if results and not passed_before else "",
                )
            )
        return case_searches, has_retries

    def _stored_results(self, search_id: int, search: Search, plan: StudyPlan) -> dict[Config, TrialSummary]:
        """A search's own trials, with those that a gate may reuse of other jobs', or that a dry run would adopt."""
        twin = self._store.twin(search)
        if twin is None:
            return self._store.results(search_id) if self._store.may_have_trials(search) else {}
        # Trials move from the gates' search to the other, so that is read second.
        if self.of_gate:
            own, theirs = self._store.results(search_id), self._store.results(twin)
        else:
            theirs, own = self._store.results(twin), self._store.results(search_id)
        return {config: result for config, result in theirs.items() if plan.admits(config)} | own

    def _first_failure(self, search_id: int, search: Search) -> str:
        return self._store.first_failure(search_id) or self._store.first_failure(self._store.twin(search) or 0)

    def _deserves_more_time(self, result: TrialSummary) -> bool:
        return result.status is Status.TIMEOUT and (result.timeout_s or 0) < self._options.timeout

    def _history(self, searches: Sequence[Search], plan: StudyPlan) -> History | None:
        if self._spec.kind is not JobKind.SWEEP:
            return None
        search = searches[0]
        finals = history.last_finals(self._store.recent_finals(search), search)
        if not finals:
            return None
        last_winner = finals[-1].winner.config
        if self._store.bans(search.kernel)(search.target, search.key, last_winner):
            return None
        return history.history_of(
            finals,
            searches,
            rows={row.id: row for row in self._store.searches_at(search)},
            last_winner_in_space=plan.admits(last_winner),
            threshold=self._spec.threshold,
        )

    def _reference_times_of_operations(self, uses_by_key: list[list[KernelUse]]) -> dict[Case, ReferenceTime]:
        if self._spec.kind is not JobKind.SWEEP:
            return {}
        uses = itertools.chain.from_iterable(uses_by_key)
        searches = [use.search for use in uses if not use.pinned_case.is_one_call]
        return operation_history.reference_times(self._store, searches, self._spec.threshold)


def _uses_by_kernel_key(
    target: Target, discovered: Sequence[p.Discovered], timer: str, of_gate: bool
) -> dict[p.KernelKey, list[KernelUse]]:
    uses: dict[p.KernelKey, dict[str, KernelUse]] = defaultdict(dict)
    for case in discovered:
        # A workload's counts of flops and bytes are a kernel's only if its function is that one kernel.
        direct = case.pinned_case.direct
        for info in case.kernels:
            search = Search(
                kernel=info.kernel_key.kernel,
                fingerprint=info.fingerprint,
                key=info.kernel_key.key,
                target=target,
                case=case.pinned_case.case,
                basis=case.basis,
                timer=timer,
                flops=case.flops if direct else None,
                bytes=case.bytes if direct else None,
                of_gate=of_gate,
            )
            # A case that was given twice, perhaps once with its defaults spelt out, is one search.
            use = KernelUse(case.pinned_for(info), info, search)
            uses[info.kernel_key].setdefault(trials.search_digest(search), use)
    return {kernel_key: list(by_digest.values()) for kernel_key, by_digest in uses.items()}


def _common_space(uses: list[KernelUse]) -> Space:
    """The configs that every case of the key allows."""
    first, *others = (use.info.space for use in uses)
    others = [space for space in others if space is not first and space.digest != first.digest]
    if not isinstance(first, Listed) or not others:
        return first
    return Listed(config for config in first if all(space.find(config) is not None for space in others))


def _incumbent(
    earlier: Sequence[winners.StoredWinner], search: Search, is_banned: Callable[[Config], bool]
) -> winners.StoredWinner | None:
    for stored in earlier:
        same = stored.fingerprint == search.fingerprint and stored.target == search.target
        if same and not is_banned(stored.winner.config):
            return stored
    return None
