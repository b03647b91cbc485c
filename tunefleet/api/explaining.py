"""``tunefleet explain``: why a key's winner won, and what is left to gain."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefleet import peaks
from tunefleet.api.queries import Store, best_in
from tunefleet.db import details, trials, winners
from tunefleet.db.database import Database
from tunefleet.db.trials import Trial
from tunefleet.db.winners import StoredWinner
from tunefleet.model import TIMED_AS_WHOLE, Answer, Config, Key, Record, Target, Timing, geomean
from tunefleet.reports.parameters import Parameter, parameters_of
from tunefleet.rows import Rows
from tunefleet.wording import short_config

_LARGEST_TIE = 0.05  # A final takes a lead of up to this for a tie, if the samples are noisy enough.
_BY_HAND = {
    "rollback": "A rollback put it back.",
    "ban": "The winner was banned, and this was the fastest other config in the trials. The next job holds a final.",
}
_NO_RIVAL = (
    "No other config has a time from its final. A final takes only the configs that came near the fastest in their "
    "trials, and stores of release 0.1.0 keep only the winner's time."
)


@dataclass(frozen=True)
class Finalist(Record):
    """A config that was timed in the final. Its times are of the key's first case."""

    config: Config
    time_us: float
    spread_us: float | None
    slowdown: float  # over the winner, as the geometric mean of all the final's cases
    winner: bool
    default: bool
    trial_us: float | None  # its time in its trial, which takes fewer samples
    registers: int | None
    spills: int | None
    shared_bytes: int | None


@dataclass(frozen=True)
class Explanation(Record):
    """One answer of ``best``, with its reasons. Only a key that was tuned has more than ``why``."""

    kernel: str
    key: Key
    target: Target
    config: Config
    match: str
    why: str
    time_us: float | None = None
    timer: str | None = None
    verified: bool = False
    flags: tuple[str, ...] = ()
    finalists: list[Finalist] = field(default_factory=Rows)  # the winner first, and then the fastest
    parameters: list[Parameter] = field(default_factory=Rows)  # the most important first
    trials: int = 0  # on the key's first case
    failed: int = 0
    registers: int | None = None
    spills: int | None = None
    shared_bytes: int | None = None
    tflops: float | None = None
    gbps: float | None = None
    share_of_peak_flops: float | None = None
    share_of_peak_bandwidth: float | None = None


def _finalists(
    final: StoredWinner,
    rivals: Mapping[Config, Sequence[Timing]],
    default: Config | None,
    tried: Mapping[Config, Trial],
) -> Rows[Finalist]:
    winner, cases = final.winner.config, final.winner.times

    def finalist(config: Config, times_us: Sequence[float], spread_us: float | None) -> Finalist:
        trial = tried.get(config)
        return Finalist(
            config=config,
            time_us=times_us[0],
            spread_us=spread_us,
            slowdown=geomean(time_us / case.timing.time_us for time_us, case in zip(times_us, cases, strict=False)),
            winner=config == winner,
            default=config == default,
            trial_us=trial.time_us if trial else None,
            registers=trial.registers if trial else None,
            spills=trial.spills if trial else None,
            shared_bytes=trial.shared_bytes if trial else None,
        )

    timed = {winner: [case.timing for case in cases], **rivals}
    found = [finalist(config, [each.time_us for each in times], times[0].spread_us) for config, times in timed.items()]
    defaults_us = [case.default_us for case in cases if case.default_us]
    if default is not None and default not in timed and len(defaults_us) == len(cases):
        found.append(finalist(default, defaults_us, None))
    return Rows(sorted(found, key=lambda each: (not each.winner, each.slowdown)))


def _why(current: StoredWinner, final: StoredWinner, finalists: Sequence[Finalist]) -> str:
    if current.reason in _BY_HAND:
        return _BY_HAND[current.reason]
    if len(finalists) == 1:
        return _NO_RIVAL
    rival = finalists[1]
    lead = 1 / rival.slowdown - 1
    if lead <= 0:
        return (
            f"It was the fastest in the final of job {final.job}. The next config took {rival.slowdown - 1:.1%} longer."
        )
    faster = f"In the final of job {final.job}, {short_config(rival.config)} was {lead:.1%} faster"
    if notes := [flag for flag in final.winner.flags if flag != TIMED_AS_WHOLE]:
        return f"{faster}, but did not win. The winner's notes may say why: {'; '.join(notes)}."
    if final.reason == "kept":
        return f"{faster}. That is too little to replace a winner: it must beat the margin and the noise."
    if lead <= _LARGEST_TIE:
        return f"{faster}, which counts as a tie. Ties go to the config whose text sorts first, so that jobs agree."
    return f"{faster} on that job's cases. This one did better over all the key's cases, or by their numbers of calls."


def _share(rate: float | None, peak: float | None) -> float | None:
    return rate / peak if rate and peak else None


def _explain(connection: Any, answer: Answer, tag: str) -> Explanation:
    about = dict(kernel=answer.kernel, key=answer.key, target=answer.target, config=answer.config, match=answer.match)
    if answer.match != "exact":
        return Explanation(**about, why=f"This key was not tuned: {answer.why}.")  # type: ignore[arg-type]
    (head,) = (head for head in winners.heads(connection, tag, answer.kernel) if head.target == answer.target)
    (current,) = winners.find_winners(connection, tag, version=head.version, keys=[answer.key])
    contest = details.last_contests(connection, [current]).get(current.id, details.Contest(current, {}))
    tried = {each.config: each for each in trials.find_trials(connection, searches=[current.winner.times[0].search])}
    comparable = {config: each.time_us for config, each in tried.items() if each.timer in (answer.timer, None)}
    finalists = _finalists(contest.final, contest.runners_up, head.default, tried)
    own = finalists[0]
    return Explanation(
        **about,  # type: ignore[arg-type]
        why=_why(current, contest.final, finalists),
        time_us=answer.time_us,
        timer=answer.timer,
        verified=answer.verified,
        flags=answer.flags,
        finalists=finalists,
        parameters=Rows(parameters_of(answer.config, comparable, current.winner.edges)),
        trials=len(tried),
        failed=sum(each.status != "ok" for each in tried.values()),
        registers=own.registers,
        spills=own.spills,
        shared_bytes=own.shared_bytes,
        tflops=answer.tflops,
        gbps=answer.gbps,
        share_of_peak_flops=_share(answer.tflops, peaks.peak_tflops(answer.target, str(answer.key.get("dtype")))),
        share_of_peak_bandwidth=_share(answer.gbps, peaks.peak_gbps(answer.target)),
    )


def explain(
    kernel: Any,
    key: Mapping[str, Any] | None = None,
    *,
    arch: str | None = None,
    tag: str = "default",
    store: Store = None,
) -> Rows[Explanation]:
    """For each answer that ``best`` gives: its final, the parameters that matter, and its use of the device.

    Raises:
        NoAnswer: nothing matches. The message says why.
    """
    with Database(store) as database:
        answers = best_in(database, kernel, key, arch=arch, tag=tag)
        return Rows(database.read(lambda c: [_explain(c, answer, tag) for answer in answers], [], snapshot=True))
