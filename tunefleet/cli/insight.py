"""The commands that show what is behind a winner: ``explain`` and ``trials``."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from tunefleet.cli import arguments as a
from tunefleet.cli import output
from tunefleet.errors import NoAnswer
from tunefleet.labels import Labels, key_labels
from tunefleet.wording import count, micros, short_config

if TYPE_CHECKING:
    from tunefleet.api.explaining import Explanation
    from tunefleet.db.trials import Trial
    from tunefleet.reports.parameters import Parameter

_EXPLAINED = 20
_NO_EFFECT = 0.01


def explain(
    kernel: a.Kernel,
    key: a.KeyWords = None,
    arch: a.Arch = None,
    tag: a.Tag = "default",
    store: a.Store = None,
    as_json: a.Json = False,
) -> None:
    """Say why a winner won, which parameters matter, what to add to the space, and how near the peak it is."""
    from tunefleet.api import explaining

    with output.empty_without_answer(as_json):
        groups = [explaining.explain(kernel, fields, arch=arch, tag=tag, store=store) for fields in a.combinations(key)]
    found = [each for group in groups for each in group]
    if as_json:
        output.show_json(found)
        return
    labels = Labels(found)
    if len(found) > 1:
        output.heading(labels.shared and f"All have {labels.shared}\n")
    for each in found[:_EXPLAINED]:
        shown_key = labels.key(each) if len(found) > 1 else labels.shared
        output.heading(f"{labels.kernel(each)} {shown_key}".strip(), output.device_name(each))
        _show_explanation(each)
        if each is not found[-1]:
            output.show("")
    if len(found) > _EXPLAINED:
        output.show(f"and {count(len(found) - _EXPLAINED, 'more key')}: name their fields, or see --json")


def _show_explanation(found: Explanation) -> None:
    if found.match != "exact":
        output.show(f"Config: {short_config(found.config)}\n{found.why}")
        return
    output.show(f"Winner: {short_config(found.config)}, in {micros(found.time_us)} (timer: {found.timer})")
    output.show(found.why)
    for flag in (*found.flags, *([] if found.verified else ["it was not checked against a reference"])):
        output.show(f"Note: {flag}")
    rows = [
        (
            "winner" if each.winner else "default" if each.default else "",
            short_config(each.config),
            micros(each.time_us),
            "" if each.winner else _longer(each.slowdown),
            micros(each.trial_us),
            each.registers,
            each.spills,
            each.shared_bytes,
        )
        for each in found.finalists
    ]
    numbers = ("final", "than winner", "trial", "registers", "spills", "shared")
    output.show("")
    output.table(("", "config", *numbers), rows, right=numbers)
    if found.parameters:
        failed = f", of which {found.failed:,} failed" if found.failed else ""
        output.show(f"\nFrom {count(found.trials, 'trial')}{failed}:")
        headers = ("parameter", "best other value", "tried", "edge of the space")
        output.table(headers, map(_parameter_row, found.parameters), right=("best other value",))
    output.show("")
    for line in _use_of_device(found):
        output.show(line)


def _longer(slowdown: float) -> str:
    return f"{slowdown - 1:.1%} slower" if slowdown >= 1 else f"{1 / slowdown - 1:.1%} faster"


def _parameter_row(parameter: Parameter) -> tuple[str, ...]:
    tried = ", ".join(f"{each.value}{'' if each.time_us else ' (fails)'}" for each in parameter.values)
    effect = ""
    if parameter.slowdown is not None:
        effect = "about the same" if abs(parameter.slowdown - 1) < _NO_EFFECT else _longer(parameter.slowdown)
    edge = f"the {parameter.edge}" if parameter.edge else ""
    if parameter.add is not None:
        edge += f": add {parameter.name}={parameter.add}"
    return f"{parameter.name}={parameter.value}", effect, tried, edge


def _use_of_device(found: Explanation) -> list[str]:
    lines = []
    used = [] if found.registers is None else [f"{found.registers} registers a thread"]
    if found.spills is not None:
        used.append(f"{count(found.spills, 'word')} of spills" if found.spills else "no spills")
    if found.shared_bytes is not None:
        limit = found.target.shared_bytes
        used.append(f"{found.shared_bytes / 1024:.3g}{f' of {limit // 1024}' if limit else ''} KiB of shared memory")
    if used:
        lines.append(f"It uses {', '.join(used)}.")
    rates = ((found.tflops, "TFLOP/s", found.share_of_peak_flops), (found.gbps, "GB/s", found.share_of_peak_bandwidth))
    for rate, unit, share in rates:
        if rate:
            peak = f"{share:.0%} of the device's peak" if share else "the device's peak is not known"
            lines.append(f"It reaches {rate:.4g} {unit}: {peak}.")
    if not found.tflops and not found.gbps:
        lines.append("Its share of the device's peak is not known. That needs a workload with `flops` or `bytes`.")
    return lines


def trials(
    kernel: Annotated[str | None, typer.Argument(metavar="[KERNEL]", help="By default, every kernel.")] = None,
    key: a.KeyWords = None,
    arch: a.Arch = None,
    status: Annotated[str | None, typer.Option(metavar="NAME", help="Only trials with this status.")] = None,
    job: Annotated[int | None, typer.Option(metavar="ID", min=0, max=a.MAX_ID, help="Only this job's trials.")] = None,
    store: a.Store = None,
    as_json: a.Json = False,
    sort: Annotated[
        str | None, typer.Option(metavar="NAME", help="time, registers, spills, shared, compile or id. Least first.")
    ] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="For each key and case, beside its winner.")] = None,
    tag: Annotated[str, typer.Option(metavar="NAME", help="Mark this tag's winners.")] = "default",
) -> None:
    """List each key's trials, fastest first, with the winner marked and failures grouped by cause."""
    from tunefleet.api import queries, trial_lists

    order = sort or (None if as_json else "time")
    fields = a.one_combination(key)
    with output.empty_without_answer(as_json):
        found = trial_lists.trials(
            kernel, fields, arch=arch, status=status, job=job, sort=order, limit=limit, tag=tag, store=store
        )
        if note := queries.note_on_pruning(store):
            output.say(note)
        if not found and kernel is not None and status is None:
            raise NoAnswer(f"no trial of {kernel} matches")
    if as_json:
        output.show_json(found)
    elif found:
        _show_trials(found)
    else:
        output.say("No trials.")


def _show_trials(found: Sequence[Trial]) -> None:
    """A table for each search, under a line that says how it differs from the others."""
    searches = collections.defaultdict(list)
    for trial in found:
        searches[trial.search].append(trial)
    firsts = [trials[0] for trials in searches.values()]
    labels = Labels(firsts)
    device, timer = (
        output.only(map(output.device_name, firsts)),
        output.only(each.timer for each in found if each.timer),
    )
    output.heading(labels.shared, device, timer and f"timer: {timer}")
    of_key, versions = collections.defaultdict(list), collections.defaultdict(set)
    for first in firsts:
        of_key[first.kernel, first.key].append(first.case)
        versions[first.kernel].add(first.fingerprint)
    for first, trials in zip(firsts, searches.values(), strict=True):
        case = key_labels(of_key[first.kernel, first.key])[first.case]
        output.heading(
            f"\n{labels.kernel(first)} {labels.key(first)}".rstrip(),
            case and f"case {case}",
            f"version {output.short_fingerprint(first.fingerprint)}" if len(versions[first.kernel]) > 1 else "",
            "" if device else output.device_name(first),
            "" if first.verified else "unverified",
        )
        _show_search(trials, with_timer=timer is None)
    if lines := output.failure_lines(found):
        output.show("\n" + "\n".join(lines))
    if any(trial.winner for trial in found):
        output.show(
            "\n* is the winner. The final picks it, from more samples than a trial takes: see `tunefleet explain`."
        )


def _show_search(trials: Sequence[Trial], *, with_timer: bool) -> None:
    has_failures = any(trial.status != "ok" for trial in trials)
    rows = [
        (
            "*" if trial.winner else "",
            trial.id,
            short_config(trial.config),
            trial.status if has_failures else "",
            micros(trial.time_us),
            micros(trial.final_us),
            trial.timer if with_timer else "",
            trial.registers,
            trial.spills,
            trial.shared_bytes,
            f"{trial.compile_s:.2f} s" if trial.compile_s else None,
        )
        for trial in trials
    ]
    resources = ("registers", "spills", "shared", "compile")
    headers = ("", "id", "config", "status", "time", "final", "timer", *resources)
    output.table(headers, rows, right=("id", "time", "final", *resources))
