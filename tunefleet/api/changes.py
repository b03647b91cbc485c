"""A change of winner, as jobs, bans and rollbacks report it. The last two must not have to import the scheduler."""

from __future__ import annotations

from dataclasses import dataclass

from tunefleet.model import Config, Key, Record, Target


@dataclass(frozen=True)
class Change(Record):
    """A key's winner has been replaced."""

    kernel: str
    key: Key
    target: Target
    before: Config
    config: Config | None
    gain: float | None = None  # how much faster than the old one it was in the same round, as a fraction
