"""Says why a key that has had a winner is searched again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tunefleet.db.trials import SearchRow
from tunefleet.db.winners import StoredWinner
from tunefleet.model import Search
from tunefleet.naming.kernels import plain_name
from tunefleet.scheduler import history
from tunefleet.scheduler.state.study_plan import StudyPlan
from tunefleet.scheduler.store_view import StoreView
from tunefleet.wording import toolchain_change

_PARTS_OF_BASIS = {
    "inputs": "the workload's inputs changed",
    "function": "the code around the kernel changed",
    "reference": "the reference changed",
    "tolerance": "the tolerance changed",
}


def why_searched(store: StoreView, plan: StudyPlan, searches: Sequence[Search], *, retries_timeouts: bool) -> str:
    """Every cause that the store shows. Empty for a key that has had no winner on this device model."""
    search = searches[0]
    finals = history.last_finals(store.recent_finals(search), search)
    if not finals:
        return ""
    if search.of_gate:
        finals = [each for each in finals if each.command != "tune"] or finals
    same_version = [each for each in finals if (each.fingerprint, each.target) == (search.fingerprint, search.target)]
    last = finals[-1] if search.of_gate else (same_version or finals)[-1]
    timed = {time.search for time in last.winner.times}
    rows = [row for row in store.searches_at(search) if row.id in timed]
    causes = [*_changes_of_code(last, rows, searches), *_faults_of_winner(store, plan, last, search)]
    if retries_timeouts:
        causes.append("a config timed out under a shorter limit")
    if not causes and store.has_retirement_since(search, last.created_at):
        causes.append("one of its cases was retired or revived")
    if not causes and last.winner.signature is None:
        causes.append("its last search was not finished")
    return "; ".join(dict.fromkeys(causes)) or "its space, default, strategy, trials or seed changed"


def _changes_of_code(last: StoredWinner, rows: Sequence[SearchRow], searches: Sequence[Search]) -> Iterator[str]:
    parts = dict(_PARTS_OF_BASIS)
    if last.fingerprint != searches[0].fingerprint:
        yield "the kernel changed"
        del parts["function"]  # An operation's fingerprint covers its kernels, so it has changed with them.
    if tools := toolchain_change(last.target.toolchain, searches[0].target.toolchain):
        yield f"the toolchain changed ({tools})"
    before = {(row.case.workload, row.basis.params): row for row in rows}
    now = {(search.case.workload, search.basis.params): search for search in searches}
    if before.keys() != now.keys():
        yield "its cases changed"
    for case, search in now.items():
        if row := before.get(case):
            for part, cause in parts.items():
                if getattr(row.basis, part) != getattr(search.basis, part):
                    yield cause
            if row.timer != search.timer:
                yield f"the timer changed ({row.timer} to {search.timer})"


def _faults_of_winner(store: StoreView, plan: StudyPlan, last: StoredWinner, search: Search) -> Iterator[str]:
    config = last.winner.config
    if store.was_pruned(last):
        yield "its results were pruned"
        return
    if last.reason == "ban" or plan.is_banned(config):
        yield "its winner was banned"
    elif not plan.admits(config):
        yield f"its winner {config} has left the space"
    elif not last.current:
        yield f"its winner {config} has failed"
    if last.winner.signature is not None:
        return
    for each in store.ban_log():
        covers = each.ban.kernel in (search.kernel, plain_name(search.kernel)) and each.ban.holds_on(search.target)
        was_lifted_since = each.lifted_at is not None and each.lifted_at > last.created_at
        if was_lifted_since and covers and each.ban.forbids(search.key, each.ban.config):
            yield f"the ban on {each.ban.config} was lifted"
