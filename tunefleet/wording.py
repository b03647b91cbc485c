"""How times, counts and keys read in messages and reports."""

import re
from typing import Any

from tunefleet.model import Config, Fields, Key, is_size

# tunefleet adds these fields to keys. Their values may have a word for each tensor, between commas.
PER_TENSOR_FIELDS = ("dtypes", "layout", "layouts")
_TENSORS_LISTED = 3
_USUAL_VALUES = {"layout": "contiguous", "num_ctas": 1}
_MAX_CAUSE_CHARS = 160
_MAX_LINE_CHARS = 300
_FOLDERS = re.compile(r"(?<![\w./])/(?:[\w.@+-]+/)+(?=[\w.-]+[(:]\d)")  # before a file's name and a line's number
_FRAME = re.compile(r'^ *File "(?:[^"\n]*/)?(?P<file>[^"/\n]+)", line (?P<line>\d+)', re.MULTILINE)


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


def compared(time_us: float | None, other_us: float | None) -> str:
    """How many times faster or slower a time is than another, in words. Empty if either is unknown."""
    if not time_us or not other_us:
        return ""
    return f"{other_us / time_us:.2f}× faster" if time_us <= other_us else f"{time_us / other_us:.2f}× slower"


def _short_value(name: str, value: Any) -> Any:
    """A long list with a word for each tensor becomes its distinct words, as ``bfloat16/float32``."""
    words = value.split(",") if name in PER_TENSOR_FIELDS and isinstance(value, str) else []
    return "/".join(dict.fromkeys(words)) if len(words) > _TENSORS_LISTED else value


def _is_worth_showing(name: str, value: Any) -> bool:
    return value is not None and value != _USUAL_VALUES.get(name)


def short_key(key: Key) -> str:
    """A key as NAME=VALUE words: M, N and K, then its other sizes, then the rest, less None and usual values."""

    def order(name: str) -> tuple[bool, int]:
        place = "MNK".index(name) if name in "MNK" else len("MNK")
        return not is_size(key[name]), place

    shown = (name for name in key if _is_worth_showing(name, key[name]))
    return " ".join(f"{name}={_short_value(name, key[name])}" for name in sorted(shown, key=order))


def short_config(config: Config) -> str:
    """Without None and usual values, unless it has no others."""
    return str(Config({name: value for name, value in config.items() if _is_worth_showing(name, value)}) or config)


def shown_name(address: str) -> str:
    """A workload's name: a built-in's short one, or else its address."""
    name = address.rpartition(":")[2]
    return name if address == f"tunefleet.kernels.{name}:{name}" else address


def toolchain_change(old: Fields, new: Fields) -> str:
    """Such as ``triton 3.5.1 to 3.6.0``. Empty if they are the same."""
    changed = (name for name in {**old, **new} if old.get(name) != new.get(name))
    return ", ".join(f"{name} {old.get(name, 'none')} to {new.get(name, 'none')}" for name in changed)


def one_line(message: str) -> str:
    """An error's first line, without the folders of the files that it names, and with the place in the user's code."""
    first = _FOLDERS.sub("", message.strip().partition("\n")[0])[:_MAX_LINE_CHARS]
    place = _FRAME.search(message)
    return f"{first} ({place['file']}:{place['line']})" if place else first


def cause_of(message: str) -> str:
    """A message's first line without the numbers that differ from one config to the next."""
    first = _FOLDERS.sub("", message.strip().partition("\n")[0]).partition("; worst")[0]
    # The number in "output 2" stays, because it says which output is wrong.
    return re.sub(r"(?<!output )\b\d[\d.]*(e[+-]?\d+)?", "N", first)[:_MAX_CAUSE_CHARS]
