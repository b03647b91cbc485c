"""A recording as the subject of a job, and ``tunefleet.show``."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.findings import Finding
from tunefleet.kernels import BUILT_INS
from tunefleet.model import MAX_CASES, Case, Fields, Key, Record
from tunefleet.recording import contents, covering, launches
from tunefleet.rows import Rows
from tunefleet.wording import count
from tunefleet.workers.replay import shipping
from tunefleet.workers.sources import Sources

_NOTHING_RECORDED = (
    "it holds no call of an autotuned, overridden or tunable kernel. Either the disk was full, or there was no such "
    "call, or Python was started with -I, -E or -S, or with PYTHONPATH replaced."
)


@dataclass(frozen=True)
class RecordedKey(Record):
    """One kernel at one key, as a recording has it. The counts are summed over processes."""

    kernel: str
    key: Key
    calls: int
    tunable: bool
    reason: str | None  # why it is not
    shapes: int  # how many different sets of sizes had this key
    samples: int  # how many of those can be replayed. A key with none is served from the nearest that has some.
    hits: int  # calls for which `record --table` had this very key
    misses: int  # calls for which it had not


def show(recording: str | os.PathLike[str]) -> Rows[RecordedKey]:
    """Lists a recording's kernels and keys, the most called first. It needs no device, and runs none of its code."""
    rows = []
    for kernel in contents.read(contents.open_folder(_absolute(recording))):
        reasons = kernel.reasons()
        for key, shapes in kernel.by_key().items():
            rows.append(
                RecordedKey(
                    kernel=kernel.name,
                    key=key,
                    calls=sum(shape.calls for shape in shapes),
                    tunable=key not in reasons,
                    reason=reasons.get(key),
                    shapes=sum(shape.calls > 0 for shape in shapes),
                    samples=sum(shape.sample is not None for shape in shapes),
                    hits=sum(shape.hits for shape in shapes),
                    misses=sum(shape.misses for shape in shapes),
                )
            )
    return Rows(sorted(rows, key=lambda row: -row.calls))


def why_nothing_to_tune(recording: str | os.PathLike[str]) -> str:
    """For a recording that lists no key. It is worded to follow the recording's name."""
    plain = {use.launch for use in launches.read_uses(contents.open_folder(_absolute(recording)))}
    if not plain:
        return f"is empty: {_NOTHING_RECORDED}"
    return (
        f"has nothing to tune, only {count(len(plain), 'compiled kernel')} with no autotuner, override or tunable. "
        "`tunefleet warm` can compile those ahead of time."
    )


def _absolute(path: str | os.PathLike[str], folder: str = "") -> Path:
    return Path(os.path.abspath(os.path.join(folder, os.path.expanduser(path))))


def is_recording(subject: Any, folder: str = "") -> bool:
    """Whether what a user gave in place of a workload is meant as a recording."""
    if not isinstance(subject, str | os.PathLike) or subject in BUILT_INS:
        return False
    return _absolute(subject, folder).is_dir() or os.fspath(subject).endswith((".rec", "/"))


@dataclass
class RecordedCases:
    """The cases that a job takes from its recordings. Only ``add`` changes it."""

    calls: dict[Case, float] = field(default_factory=dict)  # how many each stands for, in the order to discover them
    skipped: list[Finding] = field(default_factory=list)  # what is not tuned, and why
    untunable: list[Finding] = field(default_factory=list)  # those of `skipped` whose calls can't be replayed
    _keys: dict[Case, Key] = field(default_factory=dict)

    def add(
        self, sources: Sources, recording: str | os.PathLike[str], folder: str = "", *, most: int | None, ray: bool
    ) -> dict[Case, float]:
        """Adds the recording to the sources, and returns its cases. ``most`` limits each kernel's."""
        path = _absolute(recording, folder)
        files = contents.open_folder(path)
        kernels = contents.read(files)
        if not kernels:
            raise BadInput(f"the recording {path} {why_nothing_to_tune(path)}")
        name = shipping.name_for(sources, str(path))
        for note in shipping.ship(sources, name, files, to_other_hosts=ray):
            self.skipped.append(Finding("caveat", name, Key(), device="", message=note))
        added = {}
        for kernel in kernels:
            added.update(self._cases_of(kernel, shipping.address_of(name, kernel.name), most or covering.MAX_SHAPES))
        self.calls.update(added)
        if len(self.calls) > MAX_CASES:
            raise BadInput(f"{path} gives {len(self.calls):,} cases, and the limit is {MAX_CASES:,}: lower max_shapes")
        return added

    def _cases_of(self, kernel: contents.Kernel, address: str, most: int) -> dict[Case, float]:
        reasons = kernel.reasons()
        self._skip_keys(kernel.name, reasons)
        shapes = [shape for shape in kernel.shapes.values() if shape.key not in reasons and shape.calls]
        chosen = covering.cover(shapes, most)
        if len(chosen) < len(shapes):
            self.skipped.append(_coverage(kernel.name, shapes, [shape for shape, _ in chosen]))
        cases = {}
        for shape, calls in chosen:
            assert shape.sample is not None
            case = Case(address, Fields(call=shape.id, shape=str(shape.sample.get("label"))))
            cases[case] = calls
            self._keys[case] = shape.key
        return cases

    def _skip_keys(self, kernel: str, reasons: Mapping[Key, str]) -> None:
        """One finding for each reason, however many keys have it."""
        by_reason: dict[str, list[Key]] = {}
        for key, reason in reasons.items():
            by_reason.setdefault(reason, []).append(key)
        for reason, (first, *others) in by_reason.items():
            also = f" So it is with {count(len(others), 'other key')}." if others else ""
            message = f"{reason.rstrip('.')}. It is left to the library.{also}"
            finding = Finding("skipped", kernel, first, device="", message=message)
            self.skipped.append(finding)
            self.untunable.append(finding)

    def by_time_at_stake(self) -> list[Case]:
        """No time is known before a trial, so a call counts by the size of its largest tensor."""

        def work(case: Case) -> float:
            elements = 1.0
            for size in filter(str.isdigit, case.params["shape"].split("x")):
                elements *= int(size)
            return self.calls[case] * elements

        return sorted(self.calls, key=work, reverse=True)

    def relabelled(self, findings: Iterable[Finding]) -> list[Finding]:
        """A finding about a recorded case names its kernel and key, and not the case's address and id."""
        relabelled = []
        for finding in findings:
            if shipping.is_recorded(finding.kernel):
                _, kernel = shipping.split_address(finding.kernel)
                key = self._keys.get(Case(finding.kernel, finding.key), Key())
                finding = dataclasses.replace(finding, kernel=kernel, key=key)
            relabelled.append(finding)
        return relabelled


def _coverage(kernel: str, shapes: Sequence[contents.Shape], chosen: Sequence[contents.Shape]) -> Finding:
    keys = {shape.key for shape in chosen}
    share = sum(shape.calls for shape in shapes if shape.key in keys) / sum(shape.calls for shape in shapes)
    message = (
        f"{len(chosen):,} of its {len(shapes):,} shapes are tuned, and their keys have {share:.0%} of its calls. "
        "Any other key is served from the nearest with the same dtypes and options (see --max-shapes)"
    )
    return Finding("skipped", kernel, Key(), device="", message=message)
