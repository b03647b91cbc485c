"""Compares a key's new winner with its earlier ones, and says what changed."""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunefleet.db.trials import SearchRow
from tunefleet.db.winners import StoredWinner
from tunefleet.findings import Finding
from tunefleet.model import CaseTime, Config, Search, Status, Target
from tunefleet.wording import micros
from tunefleet.workers import protocol as p

HISTORY = 30  # finals of a key that are read
_NIGHTS = 7  # The time to beat is their median, so one lucky night raises no alarm and a slow drift does.
_SIGMAS = 3.0
_SCATTERS = 4.5  # times the nights' median deviation, which is about three sigmas
_RULINGS = ("ban", "rollback")
_TRIAL_SLACK = 1.15  # A ruling's time is a trial's, which can read this much faster than a final's.


@dataclass(frozen=True)
class Par:
    """What a case's winner used to take."""

    time: CaseTime
    card: str
    allowed: float  # times its time
    changed: Mapping[str, str]  # what differs now, and how


@dataclass(frozen=True)
class Past:
    config: Config  # the last winner, on any version
    changed: Mapping[str, str]
    pars: Mapping[int, Par]  # by the position of the case in its study
    threshold: float

    def alarm_us(self, position: int) -> float:
        par = self.pars.get(position)
        return math.inf if par is None else par.time.timing.time_us * par.allowed


def _changes(then: SearchRow, now: Search) -> dict[str, str]:
    changed = {}
    if then.fingerprint != now.fingerprint:
        changed["kernel"] = "the kernel changed"
    old, new = then.target.toolchain, now.target.toolchain
    if tools := [
        f"{n} {old.get(n, 'none')} to {new.get(n, 'none')}" for n in {**old, **new} if old.get(n) != new.get(n)
    ]:
        changed["toolchain"] = f"the toolchain changed ({', '.join(tools)})"
    if dataclasses.replace(then.basis, params=now.basis.params) != now.basis:
        changed["workload"] = "the workload's code, inputs or check changed"
    return changed


def _comparable(then: SearchRow, now: Search) -> bool:
    """Other inputs or another timer give another time, and that is no regression."""
    same = (then.basis.params, then.basis.inputs, then.timer) == (now.basis.params, now.basis.inputs, now.timer)
    return same and then.case.workload == now.case.workload


def lineage(finals: Sequence[StoredWinner], target: Target) -> list[StoredWinner]:
    """Those of a key's finals that a target follows on from: its device model's, or only its own if they are as recent.

    So an upgrade is compared with what it replaced once, and two toolchains side by side each with itself.
    """
    alike = [final for final in finals if final.target.device == target.device]
    own = [final for final in alike if final.target == target]
    return own if own and own[-1].job == alike[-1].job else alike


def _nights(history: Sequence[StoredWinner]) -> list[StoredWinner]:
    """The finals that set the time to beat, the newest first."""
    rows = list(itertools.takewhile(lambda row: row.command not in _RULINGS, reversed(history))) or [history[-1]]
    # Only sweeps report regressions, so a job by hand in between must not hide one.
    rows = [row for row in rows if row.command == "sweep"] or rows
    rows = [row for row in rows if row.winner.alarm != "slow_device"] or rows
    alike = []
    for row in rows[:_NIGHTS]:
        if (row.version, row.winner.config) != (rows[0].version, rows[0].winner.config):
            break
        alike.append(row)
        if row.winner.alarm == "regression":  # It has been reported, and is how things stand now.
            break
    return alike


def past_of(
    history: Sequence[StoredWinner],
    stored: Mapping[int, SearchRow],
    searches: Sequence[Search],
    in_space: bool,
    threshold: float,
) -> Past:
    """``history`` is the key's on this device model, oldest first. ``in_space``: its last winner is still on offer."""
    space = {} if in_space else {"space": "the last winner has left the space"}
    nights, pars = _nights(history), {}
    for position, search in enumerate(searches):
        times = [(t, row) for row in nights for t in row.winner.times if _comparable(stored[t.search], search)]
        if times:
            middle_us = statistics.median_high(time.timing.time_us for time, _ in times)
            time, row = next(pair for pair in times if pair[0].timing.time_us == middle_us)
            scatter = statistics.median_low(abs(other.timing.time_us / middle_us - 1) for other, _ in times)
            allowed = (1 + max(threshold, _SCATTERS * scatter)) * (_TRIAL_SLACK if row.command in _RULINGS else 1)
            pars[position] = Par(time, row.winner.card, allowed, {**_changes(stored[time.search], search), **space})
    last = history[-1].winner
    rows = [stored[time.search] for time in last.times]
    then = next((row for row in rows if row.case.workload == searches[0].case.workload), rows[0])
    return Past(last.config, {**_changes(then, searches[0]), **space}, pars, threshold)


def _finding(kind: str, search: Search, what: str, changed: Mapping[str, str]) -> Finding:
    why = "; ".join(changed.values()) or "the kernel, the toolchain and the device are as they were"
    return Finding(kind, search.kernel, search.key, search.target.device, f"{what}; {why}", tuple(changed))


def broken(past: Past, search: Search, status: Status, message: str = "") -> Finding:
    """The last winner has failed."""
    verdict = "is now wrong" if status is Status.WRONG else f"now fails ({status})"
    detail = f" ({message.splitlines()[0]})" if message else ""
    return _finding("regression", search, f"the winner {past.config} {verdict}{detail}", past.changed)


def slower(past: Past, position: int, search: Search, winner: Config, round_: p.Round, card: str) -> Finding | None:
    par, now = past.pars.get(position), round_.timings[winner]
    if par is None or now.time_us <= past.alarm_us(position):
        return None
    then = par.time.timing
    if now.time_us - then.time_us < _SIGMAS * math.hypot(now.noise_us, then.noise_us):
        return None
    controls = list(zip(round_.controls_us, par.time.controls_us, strict=False))
    # With no change to the code or the compilers, the baseline is a control too, and one of the kernel's own shape.
    if not par.changed and round_.baseline and par.time.baseline_us:
        controls.append((round_.baseline.time_us, par.time.baseline_us))
    drift = max([1.0, *(now_us / then_us for now_us, then_us in controls)])
    ratio = now.time_us / then.time_us
    what = f"{ratio - 1:.0%} slower ({micros(then.time_us)} to {micros(now.time_us)})"
    what += f", and now needs the {now.timer} timer" * (now.timer != then.timer)
    changed = {
        **par.changed,
        **({"device": f"the device changed ({par.card} to {card})"} if par.card not in (card, "") else {}),
    }
    # A slow device does not slow all work alike, so it takes the whole blame unless something else has changed.
    if round_.disturbances or ratio <= drift * par.allowed or (drift > 1 + past.threshold and not par.changed):
        state = ", ".join(round_.disturbances) or f"a control ran {drift - 1:.0%} slower too"
        return _finding("slow_device", search, what, {**changed, "device": f"the device is slow ({card}: {state})"})
    return _finding("regression", search, f"{what}, with the control at {drift - 1:+.0%}", changed)
