"""How times, counts and keys read in messages and reports."""

import re

from tunefleet.model import Fields, Key, is_size

_USUAL_FIELDS = {"layout": "contiguous"}  # left out of a short key
_MAX_CAUSE_CHARS = 160


def micros(time_us: float | None) -> str:
    """A time to four significant digits, in µs, ms or s."""
    if time_us is None:
        return ""
    for limit, unit in ((1e6, "s"), (1e3, "ms")):
        if time_us >= limit:
            return f"{time_us / limit:.4g} {unit}"
    return f"{time_us:.4g} µs"


def duration(seconds: float) -> str:
    """Such as ``4.2s``, ``42s``, ``4m02s`` or ``4h02m``."""
    whole = round(seconds)
    if whole >= 3600:
        return f"{whole // 3600}h{whole % 3600 // 60:02}m"
    if whole >= 60:
        return f"{whole // 60}m{whole % 60:02}s"
    return f"{seconds:.1f}s" if seconds < 10 else f"{whole}s"


def count(number: int, noun: str) -> str:
    """Such as ``1 trial`` or ``1,200 trials``."""
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def short_key(key: Key) -> str:
    """A key as NAME=VALUE words: M, N and K, then its other sizes, then the rest. Usual values are left out."""

    def order(name: str) -> tuple[bool, int]:
        place = "MNK".index(name) if name in "MNK" else len("MNK")
        return not is_size(key[name]), place

    shown = (name for name in key if name not in _USUAL_FIELDS or key[name] != _USUAL_FIELDS[name])
    return " ".join(f"{name}={key[name]}" for name in sorted(shown, key=order))


def shown_name(address: str) -> str:
    """A workload's name: a built-in's short one, or else its address."""
    name = address.rpartition(":")[2]
    return name if address == f"tunefleet.kernels.{name}:{name}" else address


def toolchain_change(old: Fields, new: Fields) -> str:
    """Such as ``triton 3.5.1 to 3.6.0``. Empty if they are the same."""
    changed = (name for name in {**old, **new} if old.get(name) != new.get(name))
    return ", ".join(f"{name} {old.get(name, 'none')} to {new.get(name, 'none')}" for name in changed)


def cause_of(message: str) -> str:
    """A message's first line without the numbers that differ from one config to the next."""
    first = message.strip().partition("\n")[0].partition("; worst")[0]
    # The number in "output 2" stays, because it says which output is wrong.
    return re.sub(r"(?<!output )\b\d[\d.]*(e[+-]?\d+)?", "N", first)[:_MAX_CAUSE_CHARS]
