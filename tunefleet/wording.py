"""How times, counts and keys read in messages and reports."""

import re

from tunefleet.model import Key, is_size


def micros(time_us: float | None) -> str:
    if time_us is None:
        return ""
    for limit, unit in ((1e6, "s"), (1e3, "ms")):
        if time_us >= limit:
            return f"{time_us / limit:.4g} {unit}"
    return f"{time_us:.4g} µs"


def duration(seconds: float) -> str:
    whole = round(seconds)
    if whole >= 3600:
        return f"{whole // 3600}h{whole % 3600 // 60:02}m"
    return f"{whole // 60}m{whole % 60:02}s" if whole >= 60 else f"{seconds:.1f}s" if seconds < 10 else f"{whole}s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def short_key(key: Key) -> str:
    usual = {"layout": "contiguous"}
    fields = sorted(key.items(), key=lambda item: (not is_size(item[1]), "MNK".find(item[0]) % 4))
    return " ".join(f"{name}={value}" for name, value in fields if usual.get(name, ...) != value)


def cause_of(message: str) -> str:
    """A message's first line without the numbers that differ from one config to the next."""
    first = message.strip().partition("\n")[0].partition("; worst")[0]
    return re.sub(r"(?<!output )\b\d[\d.]*(e[+-]?\d+)?", "N", first)[:160]
