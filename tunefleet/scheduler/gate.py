"""Plans a gate: a sweep that judges today's code against a tag's winners, and changes none of them."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tunefleet.db import findings, gates, trials, winners
from tunefleet.db.database import Database
from tunefleet.db.winners import StoredWinner
from tunefleet.findings import Finding
from tunefleet.model import HELD, Case, Key, Search, Target, Winner, digest
from tunefleet.scheduler import finished, history, live_cases
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.planner import Answers, Draft, KernelUse, Planner
from tunefleet.scheduler.reasons import why_searched
from tunefleet.scheduler.state.case_search import valid_configs
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.scheduler.state.study_plan import StudyPlan
from tunefleet.wording import shown_name
from tunefleet.workers import protocol as p


class GatePlanner(Planner):
    """Reads the tag that it is given to judge against. The job's own tag is where the gates keep their verdicts.

    A key is left alone if nothing of it has changed, and also if a gate has judged the same change before.
    """

    of_gate = True

    def __init__(
        self, database: Database, options: Options, *others: Any, against: str, remeasure: bool, **more: Any
    ) -> None:
        super().__init__(database, dataclasses.replace(options, tag=against), *others, **more)
        self._remeasure = remeasure
        self._devices = {head.target.device for head in database.read(lambda c: winners.heads(c, against), [])}
        self._verdicts = functools.cache(
            lambda version: database.read(lambda connection: gates.verdicts(connection, options.tag, version), {})
        )
        self._findings = functools.cache(self._read_findings)
        self._calling_edited_kernel: set[tuple[Target, Case]] = set()

    def retired_cases(self, target: Target, discovered: Sequence[p.Discovered]) -> list[Case]:
        """A gate revives none."""
        return []

    def _uses_by_key(self, target: Target, discovered: Sequence[p.Discovered]) -> list[list[KernelUse]]:
        """A device model on which the tag has no winner has nothing to be judged against."""
        uses_by_key = super()._uses_by_key(target, discovered) if target.device in self._devices else []
        for uses in uses_by_key:
            searches = [use.search for use in uses]
            base = self._base(searches)
            if base is not None and base.fingerprint != searches[0].fingerprint:
                self._calling_edited_kernel.update((target, search.case) for search in searches)
        return uses_by_key

    def _draft(self, uses: list[KernelUse], ids: Sequence[int]) -> Draft:
        draft = super()._draft(uses, ids)
        searches = [use.search for use in uses]
        base = self._base(searches)
        if base is not None and self._is_unchanged(draft, searches, base):
            return _left_alone(draft, draft.plan, base.winner)

        options = self._options
        # It names the winner and not its last final, so that a verdict outlasts the nights that keep that winner.
        against = base and (base.fingerprint, base.target.to_json(), base.winner.config)
        rules = (self._spec.threshold, options.margin, options.budget, options.timeout)
        plan = dataclasses.replace(draft.plan, verdict_signature=digest(draft.plan.search_signature, against, rules))
        draft = dataclasses.replace(draft, plan=plan, finished_winner=None)
        verdict = self._stored_verdict(draft)
        if verdict is None:
            return draft
        why = why_searched(self._store, plan, searches, retries_timeouts=False)
        plan = dataclasses.replace(plan, history=self._history(searches, plan), why_searched=why)
        return _left_alone(draft, plan, verdict.winner)

    def _base(self, searches: Sequence[Search]) -> StoredWinner | None:
        """The tag's last final on any of these cases. One that was held by hand counts only if no sweep held any."""
        search = searches[0]
        own = {row.id for row in self._store.searches_at(search) if live_cases.is_own(row, searches)}
        finals = self._store.recent_finals(search)
        finals = [final for final in finals if any(time.search in own for time in final.winner.times)]
        finals = history.last_finals(finals, search)
        if any(final.command == "sweep" for final in finals):
            finals = [final for final in finals if final.command != "tune"]
        return finals[-1] if finals else None

    def _is_unchanged(self, draft: Draft, searches: Sequence[Search], base: StoredWinner) -> bool:
        """Whether the tag's winner was chosen for this very code, on these cases and from this space."""
        plan, winner = draft.plan, base.winner
        if plan.incumbent is None or not plan.admits(winner.config):
            return False
        searches = [self._without_others_edits(search, base) for search in searches]
        like_a_nights = [dataclasses.replace(search, of_gate=False) for search in searches]
        sign = functools.partial(finished.accepted_signatures, plan, settings=draft.settings, seed=self._options.seed)
        if winner.signature is not None and winner.signature in sign(like_a_nights):
            return True
        # It may have had more cases than these, or a search that left no signature.
        if not {self._store.twin(search) for search in searches} <= {time.search for time in winner.times}:
            return False
        if winner.signature is None or winner.signature == HELD:
            return True
        return winner.signature in sign(finished.searches_of(self._store, base, like_a_nights[0]))

    def _without_others_edits(self, search: Search, base: StoredWinner) -> Search:
        """The search as it would be if the operation's other kernels had not been edited.

        An operation's fingerprint covers all its kernels, so one edit seems to change every kernel's search. Only the
        edited kernel needs one, and the whole operation is checked and timed after it.
        """
        if (search.target, search.case) not in self._calling_edited_kernel:
            return search
        for then in finished.searches_of(self._store, base, like=search):
            if then.basis == dataclasses.replace(search.basis, function=then.basis.function):
                return dataclasses.replace(search, basis=then.basis)
        return search

    def _stored_verdict(self, draft: Draft) -> StoredWinner | None:
        if self._remeasure:
            return None
        of_version = self._verdicts(trials.version_of(draft.case_searches[0].search))
        verdict = of_version.get(draft.plan.verdict_signature)
        if verdict is None or verdict.winner.config not in valid_configs(draft.case_searches):
            return None  # Its config may have failed or been banned since.
        found = self._findings_on([each.search for each in draft.case_searches], verdict.job)
        return None if any(finding.kind == "slow_device" for finding in found) else verdict

    def _study(self, uses: list[KernelUse], ids: list[int], answers: Answers, *, dry_run: bool) -> Study:
        study = super()._study(uses, ids, answers, dry_run=dry_run)
        signature = study.plan.verdict_signature
        if signature and study.phase is Phase.CLOSED:
            verdict = self._verdicts(trials.version_of(uses[0].search))[signature]
            study.findings = self._findings_on([use.search for use in uses], verdict.job)
        return study

    def _findings_on(self, searches: Sequence[Search], job: int) -> list[Finding]:
        """What an earlier gate found on a key, and on the times of the whole operations that call it."""
        of_job, device = self._findings(job), searches[0].target.device
        on_key = of_job.get((searches[0].kernel, searches[0].key, device), [])
        on_cases = (of_job.get((shown_name(each.case.workload), each.case.params, device), []) for each in searches)
        alarms = [finding for found in on_cases for finding in found if finding.kind in ("regression", "slow_device")]
        return [*on_key, *alarms]

    def _read_findings(self, job: int) -> dict[tuple[str, Key, str], list[Finding]]:
        """By kernel, key and device model."""
        found = defaultdict(list)
        for finding in self._database.read(lambda connection: findings.of_jobs(connection, [job]), []):
            found[finding.kernel, finding.key, finding.device].append(finding)
        return found


def _left_alone(draft: Draft, plan: StudyPlan, winner: Winner) -> Draft:
    """Nothing is measured for it, not even a starting point."""
    return dataclasses.replace(draft, plan=dataclasses.replace(plan, starts=()), finished_winner=winner, stands=True)
