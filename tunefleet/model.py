"""The records that every part of tunefleet shares, and the canonical text that identifies their values.

The names and order of the records' fields are stored, hashed and printed as JSON, so they must not change.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from tunefleet.errors import BadInput

VERSION = "0.2.0"
MAX_CASES = 20_000  # the most cases that one job may have
MATCHES = ("exact", "nearest", "other-device", "default", "stale")  # the ways in which a served call is answered

_DTYPE_ALIASES = {
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "double": "float64",
    "fp8": "float8_e4m3fn",
    "fp8e4m3": "float8_e4m3fn",
    "fp8e5m2": "float8_e5m2",
}

# Lets a query about a device model that was never tuned use the winners of another model of its architecture.
# A model matches a name that has all of its words, which hyphens join here.
_MODELS_BY_ARCH = {
    "sm_70": "v100",
    "sm_75": "t4",
    "sm_80": "a100 a800 a30",
    "sm_86": "a10 a10g a40 3090",
    "sm_89": "l4 l20 l40 l40s 4090 6000-ada",
    "sm_90": "h100 h200 h800 h20 gh200",
    "sm_100": "b100 b200 gb200",
    "sm_103": "b300 gb300",
    "sm_120": "5070 5080 5090 pro-6000 pro6000 rtxpro6000",
    "sm_121": "gb10 dgx-spark",
    "gfx90a": "mi210 mi250 mi250x",
    "gfx942": "mi300a mi300x mi325x",
    "gfx950": "mi350 mi350x mi355 mi355x",
}

# The most shared memory that one block may use, by architecture.
_SHARED_KB = dict(sm_70=96, sm_75=64, sm_80=163, sm_86=99, sm_87=163, sm_89=99, sm_90=227)
_SHARED_KB |= dict(sm_100=227, sm_103=227, sm_110=227, sm_120=99, sm_121=99, gfx90a=64, gfx942=64, gfx950=160)

_MOST_DIGITS = 300  # of an integer that is typed. Any such number is within a float's range.

_CANONICAL_JSON = json.JSONEncoder(sort_keys=True, separators=(",", ":"))

# The standard error of a median is 1.253 sigma / sqrt(n), and sigma is 1.483 times half the interquartile range.
_MEDIAN_ERROR_PER_SPREAD = 1.86


def dtype_name(dtype: object) -> str:
    """``float16`` for ``torch.float16``, NumPy's ``float16``, ``fp16`` and their like."""
    name = str(dtype).lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


# Gives the suffix that `plain` adds to a function's name, so that a config which holds a function becomes another
# config when that function is edited. `runtime.tunable` replaces this with one that fingerprints the code.
code_mark: Callable[[Any], str] = lambda function: ""  # noqa: E731


def plain(value: Any) -> Any:
    """The strict JSON form of a value. Dtypes, enums and functions become their names."""
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) in (list, tuple):  # Planning a large job spends much of its time here, so these skip the slow tests.
        return list(map(plain, value))
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(plain(name)): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    kind = type(value)
    if "dtype" in kind.__name__.lower():
        return dtype_name(value)
    if isinstance(value, str):
        return str(value)
    if kind.__name__ == "constexpr":
        return plain(value.value)
    if kind.__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return plain(value.item())
    if isinstance(value, int):
        return int(value)
    if isinstance(value, type) and value.__module__ == "numpy":
        return value.__name__
    name = getattr(value, "__qualname__", None)
    if isinstance(name, str) and "<lambda>" not in name:
        return name + code_mark(value)
    text = repr(value)
    if " at 0x" in text or hasattr(value, "shape"):
        raise BadInput(
            f"a {kind.__name__} can't be stored in a config, key or case. "
            "Use numbers, strings, bools, None, dtypes, named functions, or tuples of these."
        )
    return text


def split_list(text: str) -> list[str]:
    """Splits at the commas that are outside brackets and quotes."""
    items = [""]
    depth = 0
    for piece in re.findall(r""""[^"]*"|'[^']*'|.""", text, re.DOTALL):
        if piece == "," and depth == 0:
            items.append("")
            continue
        items[-1] += piece
        if piece in ("(", "["):
            depth += 1
        elif piece in (")", "]"):
            depth = max(0, depth - 1)
    return items


def parse_value(text: str) -> Any:
    """A value as a person types it: a number, true, false, None, a bracketed list, or else text."""
    text = text.strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text in ("None", "null"):
        return None
    if re.fullmatch(r"[+-]?\d+(_\d+)*", text):
        if len(text) > _MOST_DIGITS:
            raise BadInput(f"{text[:20]}... has {len(text):,} digits, and a number may have {_MOST_DIGITS}")
        return int(text)
    if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", text, re.IGNORECASE):
        return float(text)
    if text[:1] + text[-1:] in ("()", "[]"):
        return [parse_value(item) for item in split_list(text[1:-1]) if item.strip()]
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if quoted else text


def canonical(value: Any) -> str:
    """One ASCII text for all equal values, whatever the order of their keys."""
    return _CANONICAL_JSON.encode(plain(value))


def digest(*parts: Any) -> str:
    """A hash of the values' canonical text, in 32 hexadecimal digits."""
    import hashlib  # Imported late to keep `import tunefleet` fast: serving needs it only once a table is loaded.

    return hashlib.sha256(canonical(parts).encode()).hexdigest()[:32]


class Fields(dict[str, Any]):
    """An immutable dict, equal to another when their canonical texts are. Configs, keys and parameters are these."""

    __slots__ = ("_text",)
    _text: str

    @property
    def text(self) -> str:
        """The canonical JSON, computed on first use."""
        try:
            return self._text
        except AttributeError:
            self._text = canonical(self)
            return self._text

    @staticmethod
    @functools.lru_cache(maxsize=65536)
    def parse(text: str) -> Fields:
        """The inverse of ``text``. Equal texts share one object, which keeps large histories small."""
        fields = Fields(json.loads(text))
        fields._text = text
        return fields

    @staticmethod
    def parse_all(texts: Collection[str]) -> list[Fields]:
        """As ``parse``, but in one step, which is several times as fast for texts that are new."""
        all_fields = list(map(Fields, json.loads(f"[{','.join(texts)}]")))
        for fields, text in zip(all_fields, texts, strict=True):
            fields._text = text
        return all_fields

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return self.text == other.text if isinstance(other, Fields) else dict.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return Fields.parse, (self.text,)

    def __copy__(self) -> Fields:
        return self

    def __deepcopy__(self, memo: object) -> Fields:
        return self

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in plain(self).items())

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a config is immutable: make a copy with dict(config)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


Config = Fields
Key = Fields


def is_size(value: object) -> bool:
    """Whether a key field is a number, so that a key with a nearby value may be used in its place."""
    return type(value) in (int, float)


def key_family(key: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    """A key without the values of its sizes. What is known of one key applies only to others of the same family."""
    return tuple((name, "" if is_size(key[name]) else repr(key[name])) for name in sorted(key))


def key_position(key: Mapping[str, Any]) -> tuple[float, ...]:
    """A key's sizes on a log scale, in the order of their names."""
    return tuple(log_scale(key[name]) for name in sorted(key) if is_size(key[name]))


def log_scale(size: float) -> float:
    return math.log2(1 + abs(size)) * (-1 if size < 0 else 1)


class Status(enum.StrEnum):
    """How a trial ended."""

    OK = "ok"
    WRONG = "wrong"
    COMPILE_ERROR = "compile_error"
    OUT_OF_RESOURCES = "out_of_resources"
    ERROR = "error"
    CRASHED = "crashed"
    TIMEOUT = "timeout"


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())


def arch_of(wanted: str) -> str | None:
    """The architecture that an ``--arch`` value names or implies, if that can be told from the value alone."""
    text = wanted.strip().lower()
    if nvidia := re.fullmatch(r"sm_?(\d+)[af]?", text):
        return f"sm_{nvidia[1]}"
    if re.fullmatch(r"cpu|gfx[0-9a-f]+|ascend\d\S*", text):
        return text
    words = set(_words(text))
    for arch, models in _MODELS_BY_ARCH.items():
        if any(words.issuperset(model.split("-")) for model in models.split()):
            return arch
    return None


class Record:
    """The base of the dataclasses that users see.

    Fields can be read as attributes or as items. They make up the commands' JSON, except those with ``repr=False``.
    """

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self, name)
        except AttributeError:
            raise KeyError(name) from None

    def to_json(self) -> dict[str, Any]:
        shown = (field.name for field in dataclasses.fields(self) if field.repr)  # type: ignore[arg-type]
        return {name: jsonable(getattr(self, name)) for name in shown}


def jsonable(value: Any) -> Any:
    """Like ``plain``, but also takes records and lists of them."""
    if isinstance(value, Record):
        return value.to_json()
    return [jsonable(item) for item in value] if isinstance(value, list | tuple) else plain(value)


@dataclass(frozen=True)
class Target(Record):
    """A device model and the toolchain that builds for it."""

    device: str
    arch: str
    toolchain: Fields  # the versions of the compilers and libraries, by name

    @property
    def shared_bytes(self) -> int | None:
        """The most shared memory that one block may use, if that is known of the architecture."""
        return _SHARED_KB[self.arch] * 1024 if self.arch in _SHARED_KB else None

    def matches(self, wanted: str) -> bool:
        """Whether an ``--arch`` value names this architecture or this device model."""
        words = _words(wanted)
        spelt_as_arch = re.fullmatch(r"sm_?\d+[af]?", wanted.strip().lower())
        if spelt_as_arch:
            return arch_of(wanted) == self.arch
        return words == _words(self.arch) or (bool(words) and set(words) <= set(_words(self.device)))


@dataclass(frozen=True)
class Case:
    """A workload with the parameters that the user gave."""

    workload: str
    params: Fields

    def __str__(self) -> str:
        return f"{self.workload} {self.params}".strip()


@dataclass(frozen=True)
class Basis:
    """All that a trial's result depends on, beside the kernel, the config and the target.

    Stored trials are reused only while this stays the same.
    """

    params: Fields  # the case's parameters, with the workload's defaults filled in
    inputs: str  # fingerprint of the input builder
    function: str  # fingerprint of the workload's function and of whatever runs beside the kernel
    reference: str | None  # fingerprint of the reference; None if the workload has none
    tolerance: Fields  # the settings of the comparison with the reference

    @property
    def verified(self) -> bool:
        """Whether results are checked against a reference, and not only against another config's."""
        return self.reference is not None


@dataclass(frozen=True, slots=True)
class Timing:
    """The statistics of one measurement."""

    time_us: float  # the median
    spread_us: float  # half the interquartile range
    samples: int
    timer: str  # the timing method; times that were taken by different methods are never compared

    @property
    def noise_us(self) -> float:
        """The standard error of the median, assuming that the samples are normally distributed."""
        return _MEDIAN_ERROR_PER_SPREAD * self.spread_us / math.sqrt(self.samples)


@dataclass(frozen=True, slots=True)
class Resources:
    """What a config's compiled kernel uses. If it launches several kernels, each figure is the largest among them."""

    registers: int | None = None
    spills: int | None = None  # 32-bit words of local memory for each thread
    shared_bytes: int | None = None
    compile_s: float | None = None  # summed over the kernels


@dataclass(frozen=True, slots=True)
class Outcome:
    """The result of one config on one case."""

    status: Status
    message: str = ""
    timing: Timing | None = None
    resources: Resources = Resources()
    device_s: float = 0.0  # how long the trial occupied the device


def geomean(values: Iterable[float]) -> float:
    logs = [math.log(max(value, 1e-12)) for value in values]
    return math.exp(sum(logs) / len(logs))


@dataclass(frozen=True)
class Search:
    """One kernel at one key on one target, as one case exercises it. Trials are kept, and reused, within a search."""

    kernel: str
    fingerprint: str  # of the kernel's code
    key: Key
    target: Target
    case: Case
    basis: Basis
    timer: str
    flops: float | None = None  # the work of one call, if the workload declares it
    bytes: float | None = None  # the memory traffic of one call, if the workload declares it
    of_gate: bool = False  # It is stored apart from other jobs' searches: see `db.gates`.


@dataclass(frozen=True, slots=True)
class TrialSummary:
    """What the scheduler keeps of a trial."""

    status: Status
    time_us: float | None = None
    timer: str | None = None
    timeout_s: float | None = None  # the limit that it ran under
    stored: bool = False  # It was read from the store, and not run by this job.


@dataclass(frozen=True)
class CaseTime:
    """A winner's time on one case, and the other times that were taken in the same final."""

    search: int  # the id of the case's search in the store
    timing: Timing
    baseline_us: float | None = None  # the time of the workload's baseline
    default_us: float | None = None  # the time of the kernel's default config
    previous_us: float | None = None  # the time of the winner that it replaced
    controls_us: tuple[float, ...] = ()  # the times of fixed work, which show how fast the device was running
    # The final's other configs, unless the default was the only one. They are stored, but not read back into this.
    runners_up: tuple[tuple[Config, Timing], ...] = dataclasses.field(default=(), compare=False)


HELD = "held"  # the `Winner.signature` of a winner that a rollback has restored, which later jobs keep
# The flag of a winner that came from `--start-from` and is not in its kernel's space. It is stored, and searched for.
OUTSIDE_SPACE = "a starting point outside the space"  # a winner's flag, and the message of a trial that passed
TIMED_AS_WHOLE = "timed as the whole operation, with its other kernels untuned"  # a winner's flag


@dataclass(frozen=True)
class Winner:
    """The best config of one kernel at one key, with the measurements that chose it."""

    config: Config
    times: tuple[CaseTime, ...]  # one for each case of the key
    verified: bool  # It was checked against a reference.
    flags: tuple[str, ...] = ()  # warnings to show beside it
    # A digest of the space and settings of the search that chose it, by which a later job knows not to search again.
    # None if that search was cut short, or must be repeated.
    signature: str | None = None
    edges: tuple[str, ...] = ()  # the parameters whose value is at one end of their range
    card: str = ""  # identifies the physical device that ran its final
    device_s: float = 0.0  # how long its final occupied the device
    alarm: str = ""  # "regression" or "slow_device", if a sweep found it slower than before


@dataclass(frozen=True)
class Operation(Record):
    """A workload that launches kernels of its own, timed as a whole with all their winners."""

    workload: str
    case: Fields
    target: Target
    time_us: float
    timer: str
    default_us: float | None  # with the library's own choices, where those are known
    baseline_us: float | None


@dataclass(frozen=True)
class Answer(Record):
    """The config to use for one kernel, key and target."""

    kernel: str
    key: Key
    config: Config
    match: str  # exact, nearest, other-device or default
    verified: bool
    time_us: float | None
    target: Target
    spread_us: float | None = None
    timer: str | None = None
    baseline_us: float | None = None
    default_us: float | None = None
    tflops: float | None = None
    gbps: float | None = None
    flags: tuple[str, ...] = ()
    why: str = ""  # how the config was chosen, as `best --explain` prints it
    operations: tuple[Operation, ...] = ()  # the whole operations that were timed with this winner in them
