"""Adds one process's calls to a recording. No failure here ever reaches the program."""

from __future__ import annotations

import contextlib
import json
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tunefleet.backends.base import Launch
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.capture.log import CannotWrite, ProcessLog
from tunefleet.capture.samples import LaunchArguments, PendingSample, SampleWriter
from tunefleet.capture.shapes import Sampling, ShapeName
from tunefleet.capture.spool import Spool
from tunefleet.capture.tensors import NotReplayable
from tunefleet.model import Config, Key, digest
from tunefleet.recording import folder
from tunefleet.recording.launches import launch_file
from tunefleet.runtime.fingerprint import fingerprint
from tunefleet.runtime.hardware import installed_version, is_capturing_graph

_MAX_SHAPES = 200_000  # for one process
_MAX_REASON_CHARACTERS = 300
_CALLS_TO_NEXT_LOOK = 8  # times the calls so far. Each look waits for the device.
_IN_GRAPH = "it was called only while a graph was being captured, when its inputs can't be read: call it once before"


class Kernel:
    """Holds one version of a kernel, and which of its shapes have samples."""

    def __init__(self, name: str, fingerprint: str) -> None:
        self.name = name
        self.fingerprint = fingerprint
        self.sampling = Sampling()
        self.is_defined = False  # An attempt has been made to write its definition.
        self.can_be_replayed = True


class Entry:
    """Holds one shape's counter, and the count at which to look again whether it needs a sample."""

    __slots__ = ("counter", "is_excused", "kernel", "look_at", "name")

    def __init__(self, kernel: Kernel, name: ShapeName, counter: Any) -> None:
        self.kernel = kernel
        self.name = name
        self.counter = counter
        self.look_at = 1
        self.is_excused = False  # The log says why it has no sample.

    def count(self) -> bool:
        """Counts a call. Returns whether to make it within ``Writer.sampling``."""
        self.counter[0] += 1
        self.kernel.sampling.calls += 1
        return self.counter[0] >= self.look_at

    def is_due(self) -> bool:
        """Whether the next call is to be made within ``Writer.sampling``."""
        return self.counter[0] + 1 >= self.look_at

    @property
    def uniform_inputs(self) -> Sequence[int]:
        return self.kernel.sampling.uniform_inputs.get(self.name.id, ())

    def is_wanted(self) -> bool:
        return self.kernel.can_be_replayed and self.kernel.sampling.wants(self.name, self.counter[0])


def _reason(error: Exception) -> str:
    if isinstance(error, NotReplayable):
        return str(error)
    return f"it could not be recorded: {type(error).__name__}: {error}"[:_MAX_REASON_CHARACTERS]


class Writer:
    """Holds the process's log and its entries. Any thread may use it. After a failure to write, it writes no more."""

    def __init__(self, recording: Path, *, with_values: bool, spool: Spool | None) -> None:
        self._recording = recording
        self._spool = spool
        self._log = ProcessLog(recording)
        self._samples = SampleWriter(recording, with_values=with_values)
        self._lock = threading.RLock()
        self._thread = threading.local()
        self._kernels: dict[tuple[str, str], Kernel] = {}  # by name and fingerprint
        self._entries: dict[tuple[Kernel, str, str | None], Entry] = {}  # by kernel, shape and match
        self._stopped = False

    def _stop(self, why: str) -> None:
        if not self._stopped:
            self._stopped = True
            with contextlib.suppress(OSError, ValueError):
                print(
                    f"tunefleet: no new shapes are recorded from now on: {why}. The program goes on.", file=sys.stderr
                )

    @contextlib.contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except CannotWrite as error:
            self._stop(f"can't write to {self._recording}: {error}")

    # Counting

    def entry(self, kernel: Kernel, name: ShapeName, *, match: str | None) -> Entry:
        """``match`` is how a table has answered for the shape."""
        with self._lock:
            if (kernel, name.id, match) in self._entries:
                return self._entries[kernel, name.id, match]
            if len(self._entries) >= _MAX_SHAPES:
                self._stop(f"this process has called {_MAX_SHAPES:,}, which is the limit")
            entry = Entry(kernel, name, counter=[0])
            if not self._stopped:
                with self._stopping_on_failure():
                    line = dict(kernel=kernel.name, key=json.loads(name.key.text), shape=name.id, sizes=name.sizes)
                    entry.counter = self._log.add_shape({**line, "match": match})
                    self._entries[kernel, name.id, match] = entry
                    kernel.sampling.shapes += 1
            return entry

    def count_keyless(self, call: KernelCall, error: Exception) -> None:
        """For a call of which no key can be made."""
        with contextlib.suppress(Exception):
            entry = self.entry(self.kernel_of(call), ShapeName.of(Key(), {}), match=None)
            entry.count()
            self.excuse(entry, _reason(error))

    def excuse(self, entry: Entry, reason: str) -> None:
        """Says why a shape has no sample."""
        if not self._stopped and not entry.is_excused:
            entry.is_excused = True
            with self._lock, self._stopping_on_failure():
                self._log.add_line(dict(kernel=entry.kernel.name, shape=entry.name.id, reason=reason))

    def kernel_of(self, call: KernelCall) -> Kernel:
        """To be called before the call's owner first runs, as running may change what its fingerprint covers."""
        version = ""
        with contextlib.suppress(Exception):  # Its definition then fails in the same way, and says how.
            version = fingerprint(*call.code)
        with self._lock:
            if (call.kernel, version) not in self._kernels:
                kernel = self._kernels[call.kernel, version] = Kernel(call.kernel, version)
                with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
                    for sample in self._samples.existing_samples(kernel.name, version):
                        kernel.sampling.add(
                            sample["shape"], Key(sample["key"]), sample["sizes"], sample["uniform_inputs"]
                        )
                self._define(kernel, call)
            return self._kernels[call.kernel, version]

    def _define(self, kernel: Kernel, call: KernelCall) -> None:
        """Writes the kernel's definition. That may read tensors, so within a graph it is left for a later call."""
        if self._stopped:
            return
        with self._stopping_on_failure(), self._reading_tensors():
            kernel.is_defined = not is_capturing_graph()
            definition = self._definition(call) if kernel.is_defined else {"reason": _IN_GRAPH}
            if "reason" in definition:
                earlier = self._samples.existing_definition(kernel.name)
                if earlier.get("fingerprint") == kernel.fingerprint and "reason" not in earlier:
                    return  # Another process has done better.
                kernel.can_be_replayed = not kernel.is_defined
            about = {"kernel": kernel.name, "fingerprint": kernel.fingerprint}
            self._samples.write_json(folder.kernel_file(kernel.name), about | definition)
            if self._spool is not None and "reason" not in definition:
                self._spool.announce(kernel.name, definition["libraries"])

    def _definition(self, call: KernelCall) -> dict[str, Any]:
        try:
            return self._samples.definition(call)
        except CannotWrite:
            raise
        except Exception as error:
            return {"reason": _reason(error)}

    # Launches

    def add_launch(
        self, binary: str, describe: Callable[[], Launch], entry: Entry | None, config: Config | None
    ) -> None:
        """``entry`` and ``config`` are those of the call that has launched the binary, if that call has a config."""
        if self._stopped:
            return
        kernel, shape = (None, None) if entry is None else (entry.kernel.name, entry.name.id)
        name = digest(binary, kernel)
        with self._lock, self._stopping_on_failure():
            if not self._samples.has_launch(name):
                self._samples.write_json(launch_file(name), self._launch_json(describe, title=kernel or binary))
            values = None if config is None else json.loads(config.text)
            self._log.add_line(dict(launch=name, kernel=kernel, shape=shape, config=values), suffix="launches")

    def _launch_json(self, describe: Callable[[], Launch], title: str) -> dict[str, Any]:
        try:
            launch = describe()
            blobs = dict(code=self._samples.keep(launch.code), arguments=self._samples.keep(launch.arguments))
        except CannotWrite:
            raise
        except Exception as error:
            return dict(title=title, reason=_reason(error))
        described = {**vars(launch), **blobs, "version": installed_version(launch.backend)}
        with contextlib.suppress(Exception), self._reading_tensors():  # A launch compiles without its source files.
            described["files"] = self._samples.code_files.describe(described.pop("made_from"))
        return described

    # Samples

    def is_sampling(self) -> bool:
        """Whether this thread is reading tensors for the recording."""
        return getattr(self._thread, "is_sampling", False)

    @contextlib.contextmanager
    def _reading_tensors(self) -> Iterator[None]:
        self._thread.is_sampling = True
        try:
            yield
        finally:
            self._thread.is_sampling = False

    @contextlib.contextmanager
    def sampling(self, entry: Entry, call: KernelCall, launch: LaunchArguments | None = None) -> Iterator[None]:
        """Takes a sample of the call that the block makes, if its shape needs one and the call succeeds."""
        pending = None
        if self._may_read_tensors(entry, call):
            with self._excusing(entry):
                if entry.is_wanted() or self._samples.has_varied(call, launch, entry.uniform_inputs):
                    pending = self._samples.begin_sample(call, launch)
        yield
        if pending is not None:
            with self._excusing(entry):
                self._write_sample(entry, pending)

    def _may_read_tensors(self, entry: Entry, call: KernelCall) -> bool:
        """Whether the shape needs a sample, or a better one, and this is a moment to take it."""
        if self.is_sampling():
            return False
        if self._stopped or not (entry.is_wanted() or entry.uniform_inputs):
            entry.look_at = 2 * entry.counter[0]
            return False
        if is_capturing_graph():
            self.excuse(entry, _IN_GRAPH)
            return False
        entry.look_at = 2 if entry.counter[0] == 1 else _CALLS_TO_NEXT_LOOK * entry.counter[0]
        if not entry.kernel.is_defined:
            self._define(entry.kernel, call)
        return entry.kernel.can_be_replayed

    @contextlib.contextmanager
    def _excusing(self, entry: Entry) -> Iterator[None]:
        """A shape for which the block fails is not tried again."""
        try:
            with self._stopping_on_failure(), self._reading_tensors():
                yield
        except Exception as error:
            entry.kernel.sampling.add(entry.name.id, entry.name.key, entry.name.sizes)
            entry.is_excused = False
            self.excuse(entry, _reason(error))

    def _write_sample(self, entry: Entry, pending: PendingSample) -> None:
        name, kernel = entry.name, entry.kernel
        sample: dict[str, Any] = dict(shape=name.id, key=json.loads(name.key.text), sizes=name.sizes, label=name.label)
        sample.update(pending.finish(), fingerprint=kernel.fingerprint)
        if not entry.uniform_inputs or len(sample["uniform_inputs"]) < len(entry.uniform_inputs):
            self._samples.write_json(folder.sample_file(kernel.name, name.id), sample)
            kernel.sampling.add(name.id, name.key, name.sizes, sample["uniform_inputs"])
