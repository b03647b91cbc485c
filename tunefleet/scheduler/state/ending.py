"""Decides when a job is over: its work is done, or its devices are gone or never came."""

from __future__ import annotations

from collections.abc import Collection

from tunefleet.model import Target
from tunefleet.scheduler.job_spec import JobKind
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.state import events as e
from tunefleet.scheduler.state.target import TargetState


class Ending:
    """How long each target has been without a device, and which were given up. The machine calls it after every step.

    The pool's status is asked for only when the job may be about to end, or to give a target up.
    """

    def __init__(self, kind: JobKind, options: Options, *, elastic: bool, dry_run: bool) -> None:
        self._wanted_archs = options.arch
        self._elastic = elastic
        # Only a pool that can grow is worth waiting for.
        self._wait_s = min(options.wait, options.budget or options.wait) if elastic else 0.0
        self._deadline_s = options.budget if kind is JobKind.SWEEP and not dry_run else None
        self._no_device_since_s: dict[Target, float] = {}
        self._given_up: dict[Target, str] = {}  # each with the message that says so
        self._told_of_waiting = False
        self._ended = False

    def decide(self, states: Collection[TargetState], now_s: float, pool: e.PoolStatus | None) -> list[e.Instruction]:
        """``pool`` is given only in the step in which it arrives, so it is never out of date."""
        if self._ended:
            return []
        for state in states:
            if state.devices:
                self._no_device_since_s.pop(state.target, None)
        unfinished = [state for state in states if not state.finished and state.target not in self._given_up]
        to_give_up = [state.target for state in unfinished if self._has_waited_in_vain(state, now_s)]
        if unfinished and not to_give_up:
            return []
        if pool is None:
            return [e.AskPool()]

        for target in to_give_up:
            self._given_up[target] = f"no {target.device} is left to finish the job{_reasons(pool)}"
        if len(unfinished) > len(to_give_up):
            return []
        past_deadline = self._deadline_s is not None and now_s > self._deadline_s
        if not pool.settled and not past_deadline:
            return []  # A device that has yet to answer may bring another target.
        return self._end_or_wait([state.target for state in states], now_s, pool)

    def _has_waited_in_vain(self, state: TargetState, now_s: float) -> bool:
        if state.devices:
            return False
        since_s = self._no_device_since_s.setdefault(state.target, now_s)
        return now_s - since_s >= self._wait_s

    def _end_or_wait(self, targets: list[Target], now_s: float, pool: e.PoolStatus) -> list[e.Instruction]:
        """No target has work left, but a device that the user asked for may never have joined."""
        unavailable = list(self._given_up.values())
        missing = ", ".join(arch for arch in self._wanted_archs if not any(target.matches(arch) for target in targets))
        if missing or not targets:
            if now_s < self._wait_s:
                return self._tell_of_waiting(missing or "a device")
            unavailable.append(self._no_device_message(missing, pool))
        self._ended = True
        return [e.EndJob(tuple(unavailable))]

    def _tell_of_waiting(self, wanted: str) -> list[e.Instruction]:
        if self._told_of_waiting:
            return []
        self._told_of_waiting = True
        return [e.Tell(f"waiting up to {self._wait_s:g} s for {wanted} (see --wait)")]

    def _no_device_message(self, missing: str, pool: e.PoolStatus) -> str:
        place = "the cluster" if self._elastic else "this host"
        lack = f"no device that matches {missing}" if missing else "no usable device"
        found = sorted({f"{target.device} ({target.arch})" for target in pool.found})
        instead = f"; it has {', '.join(found)}" if found else ""
        return f"{place} has {lack}{instead}{_reasons(pool)}"


def _reasons(pool: e.PoolStatus) -> str:
    return "".join(f"\n  {worker}: {reason}" for worker, reason in pool.unusable.items())
