"""``best``, ``trials``, ``jobs`` and ``kernels``: queries of a store. They load no torch, Ray or user's code."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.api import following
from tunefleet.api.table_answers import TableSection, best_of_versions, table_layers
from tunefleet.api.tables import read_table
from tunefleet.db import cases, operations, prunes, winners
from tunefleet.db import jobs as job_rows
from tunefleet.db import sections as section_rows
from tunefleet.db import trials as trial_rows
from tunefleet.db.database import Database, shown_time
from tunefleet.db.sections import StoredSection
from tunefleet.errors import BadInput, NoAnswer, suggest
from tunefleet.model import Answer, Fields, Key, Record, Status, Target, arch_of, dtype_name, is_size, plain
from tunefleet.naming.kernels import plain_name
from tunefleet.naming.summaries import function_label, is_function
from tunefleet.operations import with_operations
from tunefleet.rows import Rows
from tunefleet.runtime.keys import has_fields
from tunefleet.runtime.lookup import Choice, family_name, lookup, was_checked

Store = str | os.PathLike[str] | None  # a path or a URL; None for the default store
_Section = StoredSection | TableSection


def resolve_kernel(database: Database, name: Any) -> str:
    """The stored name of a kernel, given the kernel itself, its full name, or a part of that which is unique.

    The module and the suffix may each be left out.
    """
    known = database.read(winners.kernel_names, empty=[])
    if not known:
        raise NoAnswer(f"nothing has been tuned in {database.address} yet: run `tunefleet tune`, or check --store")
    return kernel_among(known, name, holder=str(database.address))


def kernel_among(known: Sequence[str], name: Any, *, holder: str) -> str:
    """As ``resolve_kernel``, among the names that ``holder`` has."""
    is_kernel = hasattr(name, "name")
    name = getattr(name, "name", name)
    if name in known:
        return str(name)
    if is_kernel and plain_name(name) in known:
        return plain_name(name)
    endings = (f":{name}", f".{name}")
    found = [full for full in known if full.endswith(endings) or f":{plain_name(full)}".endswith(endings)]
    plain_names = {plain_name(full) for full in found}
    if len(found) == 2 and len(plain_names) == 1 and plain_names <= set(found):
        return plain_names.pop()  # It is one kernel, which release 0.1.0 stored without its suffix.
    if len(found) > 1:
        raise BadInput(f"{name} could be any of these, so give the full name: {', '.join(found)}")
    if not found:
        choices = known if ":" in str(name) else [full.rpartition(":")[2] for full in known]
        raise NoAnswer(f"{holder} has no kernel {name}. {suggest(str(name), choices)}")
    return str(found[0])


def normal_fields(fields: Mapping[str, Any] | None) -> Key:
    """Key fields that a user gave, spelt as the store spells them: ``dtype="fp16"`` becomes ``"float16"``."""
    if not isinstance(fields, Mapping | None):
        raise BadInput(f"key must be a dict such as dict(M=256), not {fields!r}")
    normal = {}
    for name, value in (fields or {}).items():
        is_dtype = name.lower().endswith("dtype") and value is not None
        is_unnamed = is_function(value) and "<lambda>" in getattr(value, "__qualname__", "<lambda>")
        if is_dtype:
            normal[name] = dtype_name(value)
        elif is_unnamed and "dtype" not in type(value).__name__.lower():
            normal[name] = function_label(value)
        else:
            normal[name] = plain(value)
    return Key(normal)


def check_fields(kernel: str, keys: Sequence[Key], wanted: Key, what: str = "key") -> None:
    """Raises ``BadInput`` for a wanted field that none of ``keys`` has, or that should be a number and is not."""
    for name, value in wanted.items():
        values = [key[name] for key in keys if name in key]
        if keys and not values:
            choices = {field for key in keys for field in key}
            raise BadInput(f"the {what} of {kernel} has no field {name}. {suggest(name, choices)}")
        if values and all(map(is_size, values)) and not is_size(value):
            raise BadInput(f"{name} must be a number, not {value!r}")


def _completions(keys: Sequence[Key], wanted: Key) -> list[Key]:
    """The full keys that a partial key stands for.

    These are the tuned keys that match it. If none does, they are the tuned keys that differ from it only in sizes,
    with the wanted sizes put in.
    """
    exact = [key for key in keys if has_fields(key, wanted)]
    if exact:
        return exact
    options = {name: value for name, value in wanted.items() if not is_size(value)}
    sizes = {name: value for name, value in wanted.items() if is_size(value)}
    related = (key for key in keys if has_fields(key, options) and all(is_size(key.get(name)) for name in sizes))
    # Keys that differ only in the wanted sizes would give the same result, so one of them is kept.
    distinct = {repr([(name, value) for name, value in key.items() if name not in sizes]): key for key in related}
    return [Key({**key, **sizes}) for key in distinct.values()]


def _in_order(keys: Sequence[Key]) -> list[Key]:
    """Sorts keys by family, and then by their sizes."""
    return sorted(keys, key=lambda key: (family_name(key), [key[name] for name in sorted(key) if is_size(key[name])]))


def _needs_checked_configs(sections: Sequence[_Section]) -> bool:
    """Whether the runtime leaves the kernel's untuned shapes to its library, rather than serve a neighbour's config."""
    return any(section.is_librarys and section.first_shape_failure for section in sections)


def _servable(own: Sequence[_Section], others: Sequence[_Section], key: Key) -> Iterator[Choice]:
    needs_check = _needs_checked_configs([*own, *others])
    return (choice for choice in lookup(own, others, key) if not needs_check or was_checked(choice, key))


def _answers_for(own: _Section | None, others: list[_Section], *, target: Target, wanted: Key) -> Iterator[Answer]:
    """The answers on one target, from its ``own`` section if it has one, and from ``others`` of its architecture."""
    own_sections = [own] if own else []
    if own and (tuned := own.keys_with(wanted)):
        yield from own.answers(_in_order(tuned)).values()
        return
    keys = _completions(list(own.keys), wanted) if own else []
    if not keys:
        keys = _completions(list(dict.fromkeys(key for other in others for key in other.keys)), wanted)
    keys = _in_order(keys)
    exact = {}
    if own:
        exact = own.answers([key for key in keys if key in own.keys])
    for key in keys:
        if key in exact:
            yield exact[key]
        elif choice := next(_servable(own_sections, others, key), None):
            yield Answer(
                kernel=choice.section.kernel,
                key=key,
                config=choice.config,
                match=choice.match,
                verified=False,
                time_us=None,
                target=choice.section.target,
                why=choice.why(),
            )
    source = own or next(iter(others), None)
    if not keys and source is not None:
        yield from _default_answer(source, target=target, wanted=wanted, why=_why_not(source, wanted))


def _default_answer(section: _Section, *, target: Target, wanted: Key, why: str) -> Iterator[Answer]:
    """The kernel's default config, unless it has none, or it is banned or known to fail on a key that matches."""
    default = section.default
    keys = [key for key in section.failures if has_fields(key, wanted)] or [wanted]
    if default is not None and not any(section.refuses_default(default, key) for key in keys):
        yield Answer(
            kernel=section.kernel,
            key=wanted,
            config=default,
            match="default",
            verified=False,
            time_us=None,
            target=target,
            why=why,
        )


def _why_not(section: _Section, wanted: Key) -> str:
    """Says why a section has no tuned config for a key."""
    if not section.keys:
        return f"the current version has no winner on {section.target.device}; those of earlier versions don't count"
    if section.is_librarys and _completions(list(section.keys), wanted) and section.first_shape_failure:
        config, key = section.first_shape_failure
        return (
            f"{Fields.parse(config)} passed on one shape and failed on {key}, so a shape that was not tuned is left to "
            "the library's own tuner"
        )
    tuned = "; ".join(sorted({family_name(key) for key in section.keys}))
    return f"no tuned key differs from {wanted} in sizes alone. {section.target.device} has: {tuned}"


def _same_arch(sections: Sequence[_Section], target: Target) -> list[_Section]:
    return [section for section in sections if section.target.arch.lower() == target.arch.lower()]


def _best(sections: Sequence[_Section], wanted: Key, arch: str | None) -> list[Answer]:
    """The answers from one kernel's sections, of which there is one for each device model."""
    kernel = sections[0].kernel
    if not any(section.keys_with(wanted) for section in sections):
        check_fields(kernel, [key for section in sections for key in section.keys], wanted)
    chosen = [section for section in sections if arch is None or section.target.matches(arch)]
    answers: list[Answer] = []
    if chosen:
        for own in chosen:
            others = [
                other
                for other in _same_arch(sections, own.target)
                if other is not own and other.fingerprint == own.fingerprint
            ]
            answers += _answers_for(own, others, target=own.target, wanted=wanted)
        # If some device model has an answer of its own, those that were taken from another model would only repeat it.
        answers = [answer for answer in answers if answer.match in ("exact", "nearest")] or answers
        why = "" if answers else _why_not(chosen[0], wanted)
    else:
        assert arch is not None
        target = Target(arch, arch_of(arch) or arch, Fields())
        tuned_on = ", ".join(f"{section.target.device} ({section.target.arch})" for section in sections)
        why = f"it was not tuned on {arch}, only on {tuned_on}"
        # The runtime serves one version. Where device models differ in it, the one tuned last is the likeliest.
        others = sorted(_same_arch(sections, target), key=lambda section: section.recency, reverse=True)
        latest = [other for other in others if other.fingerprint == others[0].fingerprint]
        answers += _answers_for(None, latest, target=target, wanted=wanted)
        if len(latest) < len(others) and all(answer.match == "default" for answer in answers):
            answers = list(_answers_for(None, others, target=target, wanted=wanted))
        if not answers and arch_of(arch) is not None:
            newest = max(sections, key=lambda section: section.recency)
            answers += _default_answer(newest, target=target, wanted=wanted, why=why)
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
    table: str | os.PathLike[str] | None = None,
) -> Rows[Answer]:
    """The best config of a kernel, for each target and key that matches. Key fields left out match anything.

    With ``table``, the answers come from that export and no store is opened.

    Raises:
        NoAnswer: nothing matches. The message says why.
    """
    if table is not None:
        if store is not None or tag != "default":
            raise BadInput("--table takes the place of a store, so it does not go with --store or --tag")
        return Rows(_best_in_table(table, kernel, normal_fields(key), arch))
    with Database(store) as database:
        return Rows(best_in(database, kernel, key, arch=arch, tag=tag))


def _best_in_table(path: str | os.PathLike[str], kernel: Any, wanted: Key, arch: str | None) -> list[Answer]:
    table = read_table(path)
    name = kernel_among(sorted({section.kernel for section in table.sections}), kernel, holder=str(path))
    answers = []
    refusals = []
    for sections in table_layers(table, name):
        try:
            answers.append(_best(sections, wanted, arch))
        except (NoAnswer, BadInput) as error:
            refusals.append(error)
    if not answers:
        raise refusals[0]
    found = best_of_versions(answers)
    places = {key: place for place, key in enumerate(_in_order([answer.key for answer in found]))}
    return sorted(found, key=lambda answer: (answer.target.device, places[answer.key]))


def best_in(database: Database, kernel: Any, key: Mapping[str, Any] | None, arch: str | None, tag: str) -> list[Answer]:
    """``best``, for a store that is already open."""
    name = resolve_kernel(database, kernel)

    def ask(connection: Any) -> list[Answer]:
        sections = section_rows.sections(connection, tag, name)
        if not sections:
            raise NoAnswer(f"no job has finished tuning {name} under the tag {tag}")
        answers: list[Answer] = []
        refusal = None
        for each in _with_other_name(connection, sections, tag):
            try:
                answers += _best(each, normal_fields(key), arch)
            except (NoAnswer, BadInput) as error:
                refusal = refusal or error
        if not answers:
            raise refusal or NoAnswer(f"no config is known for {name}")
        return _with_current_operations(connection, _best_of_both_names(answers), tag)

    return database.read(ask, empty=[])


def _with_current_operations(connection: Any, answers: list[Answer], tag: str) -> list[Answer]:
    exact = [answer for answer in answers if answer.match == "exact"]
    keys = {answer.key for answer in exact}
    kernels = dict.fromkeys(answer.kernel for answer in exact)
    times = [each.time for kernel in kernels for each in operations.current_with(connection, tag, kernel, keys)]
    retired = cases.retired(connection) if times else set()
    return with_operations(answers, (time for time in times if time.case not in retired))


def _with_other_name(connection: Any, sections: list[StoredSection], tag: str) -> list[list[StoredSection]]:
    """Release 0.1.0 stored every kernel without its suffix. The same code under both names is one kernel.

    The sections with the suffix, which are the newer, come first.
    """
    name = sections[0].kernel
    plain = plain_name(name)
    names = (
        [plain] if name != plain else [each for each in winners.kernel_names(connection) if plain_name(each) == name]
    )
    others = [each for each in names if each != name]
    if len(others) != 1:
        return [sections]
    fingerprints = {section.fingerprint for section in sections}
    same = [each for each in section_rows.sections(connection, tag, others[0]) if each.fingerprint in fingerprints]
    if not same:
        return [sections]
    return [same, sections] if name == plain else [sections, same]


def _best_of_both_names(answers: list[Answer]) -> list[Answer]:
    """For each key and device model, an exact answer if there is one, and else the first."""
    if len({answer.kernel for answer in answers}) == 1:
        return answers
    best: dict[tuple[str, Key], Answer] = {}
    for answer in [answer for answer in answers if answer.match == "exact"] or answers:
        best.setdefault((answer.target.device, answer.key), answer)
    return list(best.values())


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

        def searches_with(connection: Any, fields: Key) -> list[tuple[Key, list[int]]]:
            found = trial_rows.searches_with_trials(connection, name, fields, job=job, status=status)
            # A query may name a case's parameters as well as a key's fields.
            return [(Key({**normal_fields(case), **key}), ids) for (key, case), ids in found.items()]

        def ask(connection: Any) -> list[trial_rows.Trial]:
            if not wanted:
                return trial_rows.find_trials(connection, name, job=job, status=status)
            searches = [
                id for fields, ids in searches_with(connection, wanted) if has_fields(fields, wanted) for id in ids
            ]
            if not searches:
                check_fields(name or "any kernel", [fields for fields, _ in searches_with(connection, Key())], wanted)
            found = trial_rows.find_trials(connection, status=status, searches=searches)
            return [trial for trial in found if job in (None, trial.job)]

        return [trial for trial in database.read(ask, empty=[]) if arch is None or trial.target.matches(arch)]


def trials_of_searches(searches: Sequence[int], store: Store, failed: bool = False) -> list[trial_rows.Trial]:
    with Database(store) as database:
        return database.read(lambda c: trial_rows.find_trials(c, searches=searches, failed=failed), empty=[])


def note_on_pruning(store: Store) -> str:
    """What to tell whoever lists a store's past. Empty if it was never pruned."""
    with Database(store) as database:
        horizon = database.read(prunes.horizon, None)
    return f"The store was pruned: only some rows from before {shown_time(horizon)} remain." if horizon else ""


def jobs(job: int | None = None, *, store: Store = None) -> Rows[job_rows.Job]:
    """Every job, oldest first, or the one with this id."""
    if job is not None:
        return Rows([following.job(job, store=store)])
    with Database(store) as database:
        return Rows(database.read(job_rows.list_jobs, empty=[]))


@dataclass(frozen=True)
class KernelSummary(Record):
    """One kernel, as ``tunefleet kernels`` lists it. Its targets and winners are those of one tag."""

    kernel: str
    targets: list[Target]
    winners: int
    versions: int
    trials: int


def kernels(*, tag: str = "default", store: Store = None) -> list[KernelSummary]:
    """Every kernel in the store, by name."""

    def ask(connection: Any) -> list[KernelSummary]:
        sections = section_rows.sections(connection, tag)
        return [
            KernelSummary(
                kernel=kernel,
                targets=[section.target for section in sections if section.kernel == kernel],
                winners=sum(len(section.keys) for section in sections if section.kernel == kernel),
                versions=version_count,
                trials=trial_count,
            )
            for kernel, (version_count, trial_count) in sorted(winners.kernel_totals(connection).items())
        ]

    with Database(store) as database:
        return database.read(ask, empty=[])
