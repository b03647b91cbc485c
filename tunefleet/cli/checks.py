"""The command ``check``."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunefleet.cli import arguments as a
from tunefleet.cli import output
from tunefleet.labels import Labels, key_labels
from tunefleet.wording import count, one_line, short_config

if TYPE_CHECKING:
    from tunefleet.api.check_results import ConfigCheck, KernelCheck, SpaceCheck

_ROWS_SHOWN = 40
_STATUS_WORDS = {"ok": "right", "compiled": "compiled but not run", "not_run": "not checked"}


def check(
    workload: a.Workload,
    case: a.CaseWords = None,
    all_configs: Annotated[bool, typer.Option("--all-configs", help="Check every config, and not the first.")] = False,
    arch: Annotated[str | None, typer.Option(metavar="NAME", help="Compile for this GPU, such as sm_90.")] = None,
    timeout: a.Timeout = None,
    compile_workers: Annotated[int | None, typer.Option(metavar="N", help="Default: all cores.")] = None,
    store: Annotated[str | None, typer.Option(hidden=True)] = None,
    verbose: a.Verbose = False,
    as_json: a.Json = False,
) -> None:
    """Find the configs that don't compile, don't fit, spill or are wrong. Needs no GPU, and stores nothing."""
    from tunefleet.api import checking
    from tunefleet.api.check_results import NO_FAULT
    from tunefleet.cli import progress

    options: dict[str, Any] = dict(note=output.say, progress=progress.occasional_lines(), verbose=verbose)
    options |= dict(timeout=timeout, compile_workers=compile_workers)
    if all_configs:
        whole = checking.check(workload, a.cases(case), arch, all_configs=True, **options)
        if as_json:
            output.show_json(whole)
        else:
            _show_spaces(whole)
        for error in whole.errors:
            output.say(f"error: {error}")
        raise typer.Exit(whole.exit_code)
    found = checking.check(workload, a.cases(case), arch, **options)
    if as_json:
        output.show_json(found)
    _show_first_configs(found, with_table=not as_json)
    raise typer.Exit(0 if all(checked.status in NO_FAULT for checked in found) else 1)


def _show_first_configs(found: Sequence[KernelCheck], *, with_table: bool) -> None:
    labels = Labels(found)
    if with_table:
        output.heading(labels.shared)
        tried = {(each.kernel, each.key) for each in found if each.status != "not_run"}
        rows = [
            (
                labels.kernel(each),
                labels.key(each),
                f"{each.configs:,}",
                short_config(each.config),
                each.ran_on,
                each.status,
                each.registers,
                each.spills,
                each.shared_bytes,
            )
            for each in found
            if each.status != "not_run" or (each.kernel, each.key) not in tried
        ]
        numbers = ("registers", "spills", "shared")
        output.table(
            ("kernel", "key", "configs", "checked with", "on", "status", *numbers), rows, ("configs", *numbers)
        )
    kernels = collections.defaultdict(dict)  # type: ignore[var-annotated]
    for each in found:
        if each.message:
            kernels[each.ran_on, each.message][labels.kernel(each)] = None
    for (place, message), (name, *others) in kernels.items():
        output.say(f"{count(1 + len(others), 'kernel') if others else name} on {place}: {message}")


def _show_spaces(whole: SpaceCheck) -> None:
    """A line for each kernel, then the configs that have a fault or spill, and then why any were not run."""
    from tunefleet.api.check_results import NO_FAULT

    labels, cases = Labels(whole.configs), _case_labels(whole.configs)
    groups = collections.defaultdict(list)
    for each in whole.configs:
        groups[labels.kernel(each), labels.key(each) or cases[each.case]].append(each)
    places = dict.fromkeys(each.ran_on for each in whole.configs if each.ran_on)
    was_compiled = any(each.registers is not None for each in whole.configs)
    output.heading(
        labels.shared, f"compiled for {whole.arch}" if was_compiled else "", *(f"run on {x}" for x in places)
    )
    rows = [(*where, f"{len(group):,}", _counts(group)) for where, group in groups.items()]
    output.table(("kernel", "key", "configs", "result"), rows, right=("configs",))
    for where, group in groups.items():
        faults = [each for each in group if each.status not in NO_FAULT]
        spilling = sorted(
            (each for each in group if each.spills and each not in faults), key=lambda x: -(x.spills or 0)
        )
        if faults or spilling:
            output.show(f"\n{' '.join(where).strip()}:")
            _show_configs([*faults, *spilling])
    for first, *others in output.by_cause(each for each in whole.configs if each.status in NO_FAULT[1:]):
        output.show(f"\n{count(1 + len(others), 'config')} not run: {one_line(first.message)}")
    for first, *others in output.by_cause(each for each in whole.configs if each.status == "ok" and each.message):
        output.show(f"\n{count(1 + len(others), 'config')} right, but {one_line(first.message)}")
    if any(each.status == "ok" and not each.verified for each in whole.configs):
        output.show("\nThere is no reference, so configs were compared only with each other.")


def _case_labels(configs: Sequence[ConfigCheck]) -> dict[Any, str]:
    """A recording's cases are named by ids, which say nothing."""
    cases = [each.case for each in configs if "call" not in each.case]
    return collections.defaultdict(str, key_labels(cases) if cases else {})


def _counts(group: Sequence[ConfigCheck]) -> str:
    counts = collections.Counter(_STATUS_WORDS.get(each.status, each.status) for each in group)
    spilling = sum(bool(each.spills) for each in group)
    return ", ".join(f"{number:,} {words}" for words, number in counts.items()) + (
        f"; {spilling:,} with spills" if spilling else ""
    )


def _show_configs(configs: Sequence[ConfigCheck]) -> None:
    def finding(each: ConfigCheck) -> str:
        if each.status in _STATUS_WORDS:
            return f"spills {each.spills} words, with {each.registers} registers"
        return f"{each.status}: {one_line(each.message)}"

    output.table(("config", "finding"), [(short_config(each.config), finding(each)) for each in configs[:_ROWS_SHOWN]])
    if len(configs) > _ROWS_SHOWN:
        output.show(f"and {len(configs) - _ROWS_SHOWN:,} more: see --json")
