"""Compares a key's new winner with its history, and says what has changed. Only sweeps do this."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunefleet.findings import Finding
from tunefleet.model import Case, CaseTime, Config, Search, Status, Timing
from tunefleet.wording import micros
from tunefleet.workers import protocol as p

_SIGMAS = 3.0  # A slowdown of fewer standard errors than this is noise.
_MOST_SENSITIVITY = 3.0  # A slow CPU may add up to this many times as much to a kernel as to the control, in percent.


@dataclass(frozen=True)
class ReferenceTime:
    """What a case's winner took in earlier jobs."""

    time: CaseTime
    card: str  # the physical device that it ran on
    allowed_ratio: float  # A new time up to this many times as long raises no alarm.
    changed: Mapping[str, str]  # a sentence for each thing that differs since: kernel, toolchain, workload or space

    @property
    def alarm_us(self) -> float:
        return self.time.timing.time_us * self.allowed_ratio

    def retime_us(self, threshold: float) -> float:
        """A time beyond this is taken again. Were that left until the alarm, noisy nights would raise later limits."""
        return self.time.timing.time_us * (1 + threshold)


@dataclass(frozen=True)
class Slowdown:
    """The verdict on a time that is too long."""

    kind: str  # of its finding: regression or slow_device
    what: str
    changed: Mapping[str, str]  # as in `ReferenceTime`, and perhaps the device

    @property
    def message(self) -> str:
        return _message(self.what, self.changed)


@dataclass(frozen=True)
class History:
    """What a sweep knows of a key's earlier winners."""

    config: Config  # the last winner, on any version
    time_us: float  # on the first of the cases that it won on
    changed: Mapping[str, str]  # what differs since it won, as in `ReferenceTime`
    reference_times: Mapping[Case, ReferenceTime]
    threshold: float  # the least slowdown that is a regression, as a fraction

    def alarm_us(self, case: Case) -> float:
        """The time on one case beyond which a winner has slowed down."""
        reference = self.reference_times.get(case)
        return math.inf if reference is None else reference.alarm_us

    def retime_us(self, case: Case) -> float:
        reference = self.reference_times.get(case)
        return math.inf if reference is None else reference.retime_us(self.threshold)


def broken_winner(history: History, search: Search, status: Status, message: str) -> Finding:
    """The finding that the last winner has failed."""
    verdict = "is now wrong" if status is Status.WRONG else f"now fails ({status})"
    detail = f" ({message.splitlines()[0]})" if message else ""
    return _finding("regression", search, f"the winner {history.config} {verdict}{detail}", history.changed)


def worst_slowdown(history: History, searches: Sequence[Search], decided: p.Decided) -> Finding | None:
    """The first case on which the winner has regressed, or else the first on which the device was slow."""
    found = [_slowdown(history, position, search, decided) for position, search in enumerate(searches)]
    slowdowns = [finding for finding in found if finding is not None]
    return min(slowdowns, key=lambda finding: finding.kind != "regression", default=None)


def _slowdown(history: History, position: int, search: Search, decided: p.Decided) -> Finding | None:
    assert decided.winner is not None
    round_ = decided.rounds[position]
    reference = history.reference_times.get(search.case)
    if reference is None:
        return None
    now = round_.timings[decided.winner]
    found = slowdown_of(now, reference, round_, card=decided.card, threshold=history.threshold)
    return None if found is None else _finding(found.kind, search, found.what, found.changed)


def slowdown_of(
    now: Timing, reference: ReferenceTime, round_: p.Round, *, card: str, threshold: float
) -> Slowdown | None:
    """Judges the time of a winner, or of a whole operation. ``round_`` has the controls that were timed beside it."""
    if now.time_us <= reference.alarm_us:
        return None
    then = reference.time.timing
    ratio = now.time_us / then.time_us
    what = f"{ratio - 1:.0%} slower ({micros(then.time_us)} to {micros(now.time_us)})"
    if now.timer != then.timer:
        what += f", and now needs the {now.timer} timer"
    changed = dict(reference.changed)
    if reference.card not in (card, ""):
        changed["device"] = f"the device changed ({reference.card} to {card})"

    drift = _device_drift(reference, round_)
    if round_.disturbances or _drift_is_to_blame(now, reference, drift=drift, threshold=threshold):
        evidence = ", ".join(round_.disturbances) or f"a control ran {drift - 1:.0%} slower too"
        changed["device"] = f"the device is slow ({card}: {evidence})"
        return Slowdown("slow_device", what, changed)
    if now.time_us - then.time_us < _SIGMAS * math.hypot(now.noise_us, then.noise_us):
        changed["device"] = f"the device is unsteady ({card}: the samples vary too much to judge by)"
        return Slowdown("slow_device", what, changed)
    return Slowdown("regression", f"{what}, with the control at {drift - 1:+.0%}", changed)


def _drift_is_to_blame(now: Timing, reference: ReferenceTime, *, drift: float, threshold: float) -> bool:
    ratio = now.time_us / reference.time.timing.time_us
    # A slow device does not slow all work alike, so it may take more than its share unless something else has changed.
    is_only_suspect = drift > 1 + threshold and not reference.changed
    if now.timer != "wall":
        return is_only_suspect or ratio <= drift * reference.allowed_ratio
    # A CPU's control is a little slow on many nights, and its allowed ratio has made room for that already.
    return ratio <= drift * (1 + threshold) or (is_only_suspect and ratio - 1 <= _MOST_SENSITIVITY * (drift - 1))


def _device_drift(reference: ReferenceTime, round_: p.Round) -> float:
    """How many times longer the controls, which are fixed work, took than before. At least 1."""
    controls = list(zip(round_.controls_us, reference.time.controls_us, strict=False))
    # With no change to the code or the compilers, the baseline is a control too, and one of the kernel's own shape.
    if not reference.changed and round_.baseline and reference.time.baseline_us:
        controls.append((round_.baseline.time_us, reference.time.baseline_us))
    return max([1.0, *(now_us / then_us for now_us, then_us in controls)])


def _message(what: str, changed: Mapping[str, str]) -> str:
    why = "; ".join(changed.values()) or "the kernel, the toolchain and the device are as they were"
    return f"{what}; {why}"


def _finding(kind: str, search: Search, what: str, changed: Mapping[str, str]) -> Finding:
    return Finding(
        kind=kind,
        kernel=search.kernel,
        key=search.key,
        device=search.target.device,
        message=_message(what, changed),
        changed=tuple(changed),
    )
