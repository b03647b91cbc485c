"""Works out what ``warm`` has to compile: each recorded launch, with the config that serving will give it.

The tables are read by the runtime's own catalog and choice. Only their last step needs the user's code: a space, a
pruner or a ``where`` may refuse a config. Where the recording does not settle that, a child is asked.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunefleet.findings import Finding
from tunefleet.model import Config, Key, Target, key_family, key_position
from tunefleet.recording import contents, serving_facts
from tunefleet.recording.code_files import CodeFiles
from tunefleet.recording.contents import Kernel, Shape
from tunefleet.recording.folder import Folder, damaged, kernel_file
from tunefleet.recording.launches import Use
from tunefleet.runtime import hardware, table
from tunefleet.runtime.catalog import Catalog
from tunefleet.runtime.choosing import Chosen, offers
from tunefleet.runtime.lookup import Choice, Section
from tunefleet.wording import count
from tunefleet.workers import protocol as p
from tunefleet.workers.replay import shipping
from tunefleet.workers.sources import Sources

_MOST_GUESSES = 4  # configs to compile for a key whose config can't be known
_RECORD_WITH_TABLE = "A recording that is made with `record --table` on these versions needs no replay."
_KEYS = "{keys}"  # in a message, where the count of its keys goes


@dataclass
class _KeyOnDevice:
    """One recorded key of a kernel, on one device model. The plan fills in what the tables offer it."""

    kernel: Kernel
    key: Key
    shapes: list[Shape]
    target: Target
    edited: list[str]  # the kernel's files that have changed
    offered: Sequence[Choice] = ()  # the best few
    why_none: str = ""


@dataclass
class Step:
    """One task for a compile worker. The plan notes its outcome here."""

    task: p.Warm
    title: str  # to report it by
    is_needed: bool = False  # If not, it is a guess, which may be a config that the kernel would have refused.
    asks_about: _KeyOnDevice | None = None  # None for a compile
    error: str | None = None


class Plan:
    """Holds the steps, and the findings so far. Hearing an answer may add to both."""

    def __init__(
        self,
        folder: Folder,
        described: Mapping[str, Mapping[str, Any]],
        *,
        targets: Sequence[Target],
        sections: Sequence[Section] | None,
        exact_only: bool,
        scratch: Path,
    ) -> None:
        """``described`` has the launches by id. ``sections`` is None if no table was given."""
        self.waiting: collections.deque[Step] = collections.deque()
        self.sources = Sources()
        self._folder = folder
        self._described = described
        self._targets = targets
        self._all_sections = sections
        self._sections = [each for each in sections or () if each.target.arch == targets[0].arch]
        self._catalog = Catalog(lambda: self._sections, allow_stale=False, device=None)
        self._exact_only = exact_only
        self._scratch = scratch
        self._files = CodeFiles(folder.path)
        self._edits = {launch: self._edited(each) for launch, each in described.items()}
        self._kernels = contents.read(folder)
        self._facts = {kernel.name: self._read_facts(kernel) for kernel in self._kernels}
        self._uses: dict[tuple[str | None, str | None], list[Use]] = {}  # by kernel and shape
        self._samples: dict[tuple[str, Hashable], list[Shape]] = {}  # the shapes that have one, by kernel and family
        self._steps: dict[Hashable, Step] = {}
        self._skipped: dict[tuple[str, str], set[Key]] = {}  # by kernel and message
        self._tables_are_unrelated = False
        shipping.ship(self.sources, "", folder, to_other_hosts=False)
        for each in described.values():
            self.sources.note_installed(str(each.get("backend")))

    def _read_facts(self, kernel: Kernel) -> serving_facts.ServingFacts:
        try:
            return serving_facts.read(kernel.name, kernel.definition)
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(self._folder.path, kernel_file(kernel.name), f"it can't be read ({error!r})") from None

    # What comes of it

    @property
    def compiled(self) -> int:
        return sum(step.asks_about is None and step.error is None for step in self._steps.values())

    def findings(self) -> list[Finding]:
        skipped = [
            Finding("skipped", kernel, Key(), device="", message=message.replace(_KEYS, count(len(keys), "key")))
            for (kernel, message), keys in self._skipped.items()
        ]
        return skipped + [_failure(step) for step in self._steps.values() if step.is_needed and step.error is not None]

    def _skip(self, kernel: str, message: str, key: Key | None = None) -> None:
        self._skipped.setdefault((kernel, message), set()).add(key or Key())

    # From the recording to its keys

    def add(self, uses: Sequence[Use]) -> None:
        if not uses:
            self._skip("", "the recording has no launch of a Triton or TileLang kernel")
        self._review_tables()
        for use in self._without_superseded(uses):
            self._uses.setdefault((use.kernel, use.shape), []).append(use)
        for use in self._uses.get((None, None), ()):
            self._add_launch(use, None, is_needed=True)
        compiling = {kernel for kernel, _ in self._uses}
        for kernel in self._kernels:
            if kernel.name in compiling:
                self._add_kernel(kernel)

    def _review_tables(self) -> None:
        if self._all_sections is None:
            return
        if any(self._catalog.sections_by_name(facts.identity) for facts in self._facts.values()):
            return
        self._tables_are_unrelated = True
        arch = self._targets[0].arch
        others = ", ".join(sorted({section.target.arch for section in self._all_sections}))
        if self._sections:
            cause = f"no table has any of the recording's kernels for {arch}"
        else:
            cause = f"no table has anything for {arch}" + (f", only for {others}" if others else "")
        self._skip("", f"{cause}, so the program will run untuned")

    def _edited(self, described: Mapping[str, Any]) -> list[str]:
        """Of a launch or a kernel's definition."""
        try:
            return self._files.edited(described.get("files", ()))
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(self._folder.path, "its list of source files", f"it can't be read ({error!r})") from None

    def _without_superseded(self, uses: Sequence[Use]) -> list[Use]:
        """A recording that was added to after an edit has the launches of the old code too."""

        def place(use: Use) -> Hashable:
            return use.kernel, use.shape, self._described[use.launch].get("title")

        recorded_again = {place(use) for use in uses if not self._edits[use.launch]}
        return [use for use in uses if not self._edits[use.launch] or place(use) not in recorded_again]

    def _uses_of(self, kernel: Kernel, shapes: Sequence[Shape]) -> list[Use]:
        return [use for shape in shapes for use in self._uses.get((kernel.name, shape.id), ())]

    def _add_kernel(self, kernel: Kernel) -> None:
        for shape in kernel.shapes.values():
            if shape.sample:
                self._samples.setdefault((kernel.name, key_family(shape.key)), []).append(shape)
        own_edits = self._edited(kernel.definition)
        for key, shapes in kernel.by_key().items():
            edited = set(own_edits).union(*(self._edits[use.launch] for use in self._uses_of(kernel, shapes)))
            for target in self._targets:
                self._add_key(_KeyOnDevice(kernel, key, shapes, target, sorted(edited)))

    # From a key to its config

    def _add_key(self, subject: _KeyOnDevice) -> None:
        self._look_up(subject)
        kernel = subject.kernel
        sample = next((shape for shape in subject.shapes if shape.sample), None)
        # A script's kernel is kept by value, so a child would not see its edits.
        must_ask = kernel.definition.get("imported") if subject.edited else not self._is_settled(subject)
        if must_ask and sample is not None:
            question = p.ReplayedCall(kernel.name, sample.id, self.sources, self._tables, only_asks=True)
            step = self._add_step((subject.key, subject.target), kernel.name, subject.target, question, None)
            step.asks_about = subject
        else:
            self._go_by_recording(subject, "the recording has no sample of them to ask it with")

    def _look_up(self, subject: _KeyOnDevice) -> None:
        facts = self._facts[subject.kernel.name]
        found = self._catalog.usables(facts.identity, subject.target)
        stale = [cause for usable in found for _, cause in usable.stale]
        subject.why_none = f"its entries are stale, as {stale[0]}" if stale else Chosen(None, None).why_none
        usables = [usable for usable in found if usable.sections]
        if not usables:
            return
        key = subject.key
        related = self._samples.get((subject.kernel.name, key_family(key)))
        older_key = serving_facts.older_key(key, related[0].sample if related else None)
        offered: dict[Config, Choice] = {}
        for offer in offers(facts.traits, usables, key=key, older_key=older_key, exact_only=self._exact_only):
            if offer.choice is None:
                subject.why_none = offer.why_none
            else:
                offered.setdefault(offer.choice.config, offer.choice)
            if len(offered) == _MOST_GUESSES or (offered and self._is_known_to_pass(subject, next(iter(offered)))):
                break
        subject.offered = list(offered.values())

    def _is_known_to_pass(self, subject: _KeyOnDevice, config: Config) -> bool:
        """Whether the program has run the config on this key, or the kernel lists it and prunes nothing."""
        return any(
            config == use.config or config.text in (self._described[use.launch].get("fixed_configs") or ())
            for use in self._uses_of(subject.kernel, subject.shapes)
        )

    def _is_settled(self, subject: _KeyOnDevice) -> bool:
        """Whether the best offer, if there is one, will be served."""
        if not subject.offered or self._is_known_to_pass(subject, subject.offered[0].config):
            return True
        # A pruner passed the key's winner when that was tuned, and to ask it again would mean importing its library.
        launches = (self._described[use.launch] for use in self._uses_of(subject.kernel, subject.shapes))
        is_pruned = any(each.get("takes_config") and each.get("fixed_configs") is None for each in launches)
        return is_pruned and subject.offered[0].match == "exact"

    def hear(self, step: Step, reply: p.Answered | p.Warmed | p.WorkerError) -> None:
        subject = step.asks_about
        if subject is None:
            step.error = getattr(reply, "message", "") or None
        elif not isinstance(reply, p.Answered):
            self._go_by_recording(subject, f"asking it failed with {reply.message.splitlines()[0]}")
        elif reply.config is not None:
            self._compile(subject, reply.config, as_edited=bool(subject.edited))
        else:
            self._add_unanswered(subject, reply.why_none or subject.why_none, as_edited=bool(subject.edited))

    def _go_by_recording(self, subject: _KeyOnDevice, why_not_asked: str) -> None:
        name = subject.kernel.name
        if subject.edited:
            self._skip(name, _changed(subject.edited))
        if not subject.offered:
            self._add_unanswered(subject, subject.why_none, as_edited=False)
        elif self._is_settled(subject) or subject.offered[0].match == "exact":
            self._compile(subject, subject.offered[0].config)
        else:
            doubt = f"on {_KEYS} with no winner it may refuse the nearest configs, and {why_not_asked}"
            self._skip(name, f"{doubt}. Up to {_MOST_GUESSES} of the likeliest were compiled.", subject.key)
            for choice in subject.offered:
                self._compile(subject, choice.config, is_needed=False)

    def _add_unanswered(self, subject: _KeyOnDevice, why: str, *, as_edited: bool) -> None:
        name, facts = subject.kernel.name, self._facts[subject.kernel.name]
        outcome = "will tune itself" if facts.has_own_tuner else "runs untuned"
        if self._all_sections is None and facts.has_own_tuner:
            self._skip(name, f"it {outcome} on {_KEYS}, since no table was given", subject.key)
        elif self._all_sections is not None and not self._tables_are_unrelated:
            self._skip(name, f"no table answers for {_KEYS}, so it {outcome} there: {why}", subject.key)
        self._compile(subject, None if as_edited else facts.default, as_edited=as_edited)

    # From a config to its compiles

    def _compile(
        self, subject: _KeyOnDevice, config: Config | None, *, as_edited: bool = False, is_needed: bool = True
    ) -> None:
        """A config of None stands for whichever the kernel runs first. ``as_edited`` compiles today's code."""
        kernel = subject.kernel
        has_run = config is None or any(config == use.config for use in self._uses_of(kernel, subject.shapes))
        for shape in subject.shapes:
            uses = self._uses_of(kernel, [shape])
            fitting = [
                use for use in uses if config in (None, use.config) or self._described[use.launch].get("takes_config")
            ]
            # A shape with no launch of its own has used a kernel that was built for another.
            if not as_edited and (fitting or (has_run and not uses)):
                for use in fitting:
                    self._add_launch(use, None if config == use.config else config, is_needed=is_needed)
                continue
            sample = _nearest_sample(self._samples.get((kernel.name, key_family(shape.key)), ()), shape)
            if sample is not None:
                call = p.ReplayedCall(kernel.name, sample.id, self.sources, self._tables)
                step = self._add_step((sample.id, subject.target), kernel.name, subject.target, call, config)
                step.is_needed |= is_needed
            if sample is None or sample.key != shape.key:
                self._skip(kernel.name, f"{_KEYS} can't be replayed. {_RECORD_WITH_TABLE}", shape.key)

    def _add_launch(self, use: Use, config: Config | None, *, is_needed: bool) -> None:
        described = self._described[use.launch]
        title, backend, then = (str(described.get(name)) for name in ("title", "backend", "version"))
        if described.get("reason"):
            self._skip(title, str(described["reason"]))
        elif self._targets[0].arch == "cpu" and described.get("arch") != "cpu":
            self._skip(title, f"it was recorded on {described.get('arch')}, and can't be compiled for a CPU")
        elif then != (now := hardware.installed_version(backend)):
            self._skip(title, f"it was recorded with {backend} {then}, and this is {now}: record again")
        else:
            if use.kernel is None and self._edits[use.launch]:
                self._skip(title, _changed(self._edits[use.launch]))
            launch = p.RecordedLaunch(use.launch, use.config)
            self._add_step(use.launch, title, self._targets[0], launch, config).is_needed |= is_needed

    def _add_step(
        self,
        subject: Hashable,
        title: str,
        target: Target,
        what: p.RecordedLaunch | p.ReplayedCall,
        config: Config | None,
    ) -> Step:
        """Returns the step that there already is for the same subject, title and config, or else a new one."""
        identity = (subject, title, config)
        if identity not in self._steps:
            self._steps[identity] = Step(p.Warm(Folder(self._folder.path), target, what, config), title)
            self.waiting.append(self._steps[identity])
        return self._steps[identity]

    @functools.cached_property
    def _tables(self) -> p.Tables:
        """The tables for children. They get a copy, since a source may be a store or a pipe."""
        path = self._scratch / "table.json"
        path.write_text(table.dumps(self._sections))
        identities = {
            kernel.name: self._facts[kernel.name].identity
            for kernel in self._kernels
            if not (kernel.definition.get("imported") and self._edited(kernel.definition))
        }
        return p.Tables(str(path), self._exact_only, identities)


def _changed(files: Sequence[str]) -> str:
    return f"{', '.join(files)} changed since it was recorded, and the recorded code was compiled: record again"


def _nearest_sample(samples: Sequence[Shape], shape: Shape) -> Shape | None:
    """The sample to replay for a shape. A near one often compiles the same binaries as the shape itself would."""
    if shape.sample:
        return shape
    place = (*key_position(shape.key), *shape.sizes)

    def distance(sample: Shape) -> tuple[bool, float]:
        return sample.key != shape.key, math.dist(place, (*key_position(sample.key), *sample.sizes))

    return min(samples, key=distance, default=None)


def _failure(step: Step) -> Finding:
    task = step.task
    message = f"{task.config}: {step.error}" if task.config else str(step.error)
    if isinstance(task.what, p.ReplayedCall):
        message += f"\n{_RECORD_WITH_TABLE}"
    return Finding("failed", step.title, Key(), device=task.target.device, message=message)
