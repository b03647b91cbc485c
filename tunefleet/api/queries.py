"""Questions to a store. Nothing here loads torch, Ray or the user's code."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.db import jobs as job_rows
from tunefleet.db import sections as section_rows
from tunefleet.db import trials as trial_rows
from tunefleet.db import winners
from tunefleet.db.database import Database
from tunefleet.db.sections import StoredSection
from tunefleet.errors import BadInput, NoAnswer, suggest
from tunefleet.model import Answer, Fields, Key, Record, Status, Target, arch_of, dtype_name, is_size, plain
from tunefleet.runtime.keys import has_fields
from tunefleet.runtime.lookup import family_name, lookup

Store = str | os.PathLike[str] | None


def resolve_kernel(database: Database, name: Any) -> str:
    """The full name for a kernel, or for a short name that is unique."""
    name = getattr(name, "name", name)
    names = database.read(winners.kernel_names, [])
    found = [name] if name in names else [n for n in names if n.endswith((f":{name}", f".{name}"))]
    if len(found) > 1:
        raise BadInput(f"{name} could be any of these, so give the full name: {', '.join(found)}")
    if not found and not names:
        raise NoAnswer(f"nothing has been tuned in {database.address} yet: run `tunefleet tune`, or check --store")
    if not found:
        hint = suggest(str(name), [n if ":" in str(name) else n.rpartition(":")[2] for n in names])
        raise NoAnswer(f"{database.address} has no kernel {name}. {hint}")
    return str(found[0])


def normal_fields(fields: Mapping[str, Any] | None) -> Key:
    if not isinstance(fields, Mapping | None):
        raise BadInput(f"key must be a dict such as dict(M=256), not {fields!r}")
    return Key(
        {
            n: dtype_name(v) if n.lower().endswith("dtype") and v is not None else plain(v)
            for n, v in (fields or {}).items()
        }
    )


def check_fields(kernel: str, keys: Sequence[Key], wanted: Key, what: str = "key") -> None:
    for name, value in wanted.items():
        values = [key[name] for key in keys if name in key]
        if keys and not values:
            raise BadInput(
                f"the {what} of {kernel} has no field {name}. {suggest(name, {n for key in keys for n in key})}"
            )
        if values and all(map(is_size, values)) and not is_size(value):
            raise BadInput(f"{name} must be a number, not {value!r}")


def _completions(keys: Sequence[Key], wanted: Key) -> list[Key]:
    """The keys that a partial one stands for: the tuned ones that match, or else it with each tuned remainder."""
    exact = [key for key in keys if has_fields(key, wanted)]
    if exact:
        return exact
    options = {name: value for name, value in wanted.items() if not is_size(value)}
    sizes = {name: value for name, value in wanted.items() if is_size(value)}
    related = (key for key in keys if has_fields(key, options) and all(is_size(key.get(name)) for name in sizes))
    remainders = {repr([item for item in key.items() if item[0] not in sizes]): key for key in related}
    return [Key({**key, **sizes}) for key in remainders.values()]


def _in_order(keys: Sequence[Key]) -> list[Key]:
    return sorted(keys, key=lambda key: (family_name(key), [key[name] for name in sorted(key) if is_size(key[name])]))


def _answers_for(
    own: StoredSection | None, others: list[StoredSection], target: Target, wanted: Key
) -> Iterator[Answer]:
    keys = _completions(list(own.keys), wanted) if own else []
    keys = _in_order(keys or _completions(list({key: None for other in others for key in other.keys}), wanted))
    exact = {stored.key: stored for stored in own.stored([key for key in keys if key in own.keys])} if own else {}
    for key in keys:
        if key in exact:
            yield exact[key].answer()
            continue
        if choice := next(lookup([own] if own else [], others, key), None):
            section = choice.section
            yield Answer(
                section.kernel, key, choice.config, choice.match, False, None, section.target, why=choice.why()
            )
    source = own or next(iter(others), None)
    if not keys and source is not None:
        yield from _default_answer(source, target, wanted, _why_not(source, wanted))


def _default_answer(section: StoredSection, target: Target, wanted: Key, why: str) -> Iterator[Answer]:
    default = section.default
    keys = [key for key in section.failures if has_fields(key, wanted)] or [wanted]
    if default is not None and not any(section.refuses_default(default, k) for k in keys):
        yield Answer(section.kernel, wanted, default, "default", False, None, target, why=why)


def _why_not(section: StoredSection, wanted: Key) -> str:
    if not section.keys:
        return f"the current version has no winner on {section.target.device}; those of earlier versions don't count"
    tuned = "; ".join(sorted({family_name(key) for key in section.keys}))
    return f"no tuned key differs from {wanted} in sizes alone. {section.target.device} has: {tuned}"


def _best(sections: list[StoredSection], wanted: Key, arch: str | None) -> list[Answer]:
    kernel = sections[0].kernel
    check_fields(kernel, [key for section in sections for key in section.keys], wanted)

    def kin(target: Target, like: StoredSection | None) -> list[StoredSection]:
        same = [s for s in sections if s is not like and s.target.arch.lower() == target.arch.lower()]
        return [s for s in same if like is None or s.fingerprint == like.fingerprint]

    chosen = [section for section in sections if arch is None or section.target.matches(arch)]
    if chosen:
        answers = [a for s in chosen for a in _answers_for(s, kin(s.target, s), s.target, wanted)]
        # Asked of a whole architecture, a model that must borrow would only repeat another's answer.
        answers = [answer for answer in answers if answer.match in ("exact", "nearest")] or answers
        why = _why_not(chosen[0], wanted)
    else:
        assert arch is not None
        target = Target(arch, arch_of(arch) or arch, Fields())
        tuned_on = ", ".join(f"{section.target.device} ({section.target.arch})" for section in sections)
        why = f"it was not tuned on {arch}, only on {tuned_on}"
        answers = list(_answers_for(None, kin(target, None), target, wanted))
        if not answers and arch_of(arch) is not None:
            answers = list(_default_answer(max(sections, key=lambda s: s.head.updated_at), target, wanted, why))
    if not answers:
        raise NoAnswer(f"no config is known for {kernel}: {why}")
    return answers


def best(
    kernel: Any,
    key: Mapping[str, Any] | None = None,
    *,
    arch: str | None = None,
    tag: str = "default",
    store: Store = None,
) -> list[Answer]:
    """The best config of a kernel, for each target and key that matches. Key fields left out match anything.

    Raises:
        NoAnswer: nothing matches. The message says why.
    """
    with Database(store) as database:
        return best_in(database, kernel, key, arch, tag)


def best_in(database: Database, kernel: Any, key: Mapping[str, Any] | None, arch: str | None, tag: str) -> list[Answer]:
    name = resolve_kernel(database, kernel)

    def ask(connection: Any) -> list[Answer]:
        sections = section_rows.sections(connection, tag, name)
        if not sections:
            raise NoAnswer(f"no job has finished tuning {name} under the tag {tag}")
        return _best(sections, normal_fields(key), arch)

    return database.read(ask, [])


def trials(
    kernel: Any = None,
    key: Mapping[str, Any] | None = None,
    *,
    arch: str | None = None,
    status: str | None = None,
    job: int | None = None,
    store: Store = None,
) -> list[trial_rows.Trial]:
    """Every trial of a kernel, of all its versions, oldest first."""
    if status is not None and status not in list(Status):
        raise BadInput(f"there is no status {status}. {suggest(status, list(Status))}")
    wanted = normal_fields(key)
    with Database(store) as database:
        name = None if kernel is None else resolve_kernel(database, kernel)
        found = database.read(lambda connection: trial_rows.find_trials(connection, name, job, status), [])
    described = {(trial.key, trial.case): Key({**normal_fields(trial.case), **trial.key}) for trial in found}
    check_fields(name or "any kernel", list(described.values()), wanted)
    fits = {pair for pair, fields in described.items() if has_fields(fields, wanted)}
    return [t for t in found if (t.key, t.case) in fits and (arch is None or t.target.matches(arch))]


def trials_of_searches(searches: Sequence[int], store: Store, failed: bool = False) -> list[trial_rows.Trial]:
    def ask(connection: Any) -> list[trial_rows.Trial]:
        chunks = (searches[start : start + 500] for start in range(0, len(searches), 500))
        return [trial for ids in chunks for trial in trial_rows.find_trials(connection, searches=ids, failed=failed)]

    with Database(store) as database:
        return database.read(ask, [])


def jobs(*, store: Store = None) -> list[job_rows.Job]:
    with Database(store) as database:
        return database.read(job_rows.list_jobs, [])


@dataclass(frozen=True)
class KernelSummary(Record):
    kernel: str
    targets: list[Target]
    winners: int
    versions: int
    trials: int


def kernels(*, tag: str = "default", store: Store = None) -> list[KernelSummary]:
    def ask(connection: Any) -> list[KernelSummary]:
        sections = section_rows.sections(connection, tag)
        return [
            KernelSummary(
                kernel,
                [section.target for section in sections if section.kernel == kernel],
                sum(len(section.keys) for section in sections if section.kernel == kernel),
                *totals,
            )
            for kernel, totals in sorted(winners.kernel_totals(connection).items())
        ]

    with Database(store) as database:
        return database.read(ask, [])
