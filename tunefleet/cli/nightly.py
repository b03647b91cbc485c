"""The commands for keeping a fleet tuned: ``sweep``, ``report``, and those that look into or overrule their results."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from tunefleet.cli import arguments as a
from tunefleet.cli import output
from tunefleet.errors import BadInput
from tunefleet.labels import Labels, short_names
from tunefleet.wording import count, micros, short_config, short_key

if TYPE_CHECKING:
    from tunefleet.api.winner_editor import BanResult
    from tunefleet.api.winners import WinnerRecord
    from tunefleet.db.bans import Ban

Reason = Annotated[str, typer.Option(metavar="TEXT", help="Kept with the ban.")]


def sweep(
    file: Annotated[str, typer.Argument(metavar="FILE.toml")],
    ray: a.Ray = None,
    arch: a.Archs = None,
    budget: a.Budget = None,
    tag: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the file's, or default.")] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="TAG", help="Be a gate: judge what changed against this tag's winners, and change none."),
    ] = None,
    remeasure: Annotated[bool, typer.Option("--remeasure", help="Do not repeat an earlier gate's verdict.")] = False,
    timeout: a.Timeout = None,
    max_devices: a.MaxDevices = None,
    compile_workers: a.CompileWorkers = None,
    wait: a.Wait = None,
    start_from: a.StartFrom = None,
    dry_run: a.DryRun = False,
    store: a.Store = None,
    verbose: a.Verbose = False,
    as_json: a.Json = False,
) -> None:
    """Check what is tuned, search what is new or changed, and exit 4 on a regression. Flags override the file."""
    from tunefleet.api import sweeping
    from tunefleet.cli import job_summary, progress

    with progress.watching(verbose) as watcher:
        result = sweeping.sweep(
            file,
            store=store,
            dry_run=dry_run,
            against=against,
            remeasure=remeasure,
            watcher=watcher,
            ray=ray,
            arch=arch or None,
            max_devices=max_devices,
            compile_workers=compile_workers,
            wait=wait,
            start_from=start_from or None,
            budget=budget,
            tag=tag,
            timeout=timeout,
            verbose=verbose,
        )
    job_summary.finish(result, as_json)


def report(
    path: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE.html", help="Where to write the page.")
    ] = None,
    markdown: Annotated[
        str | None, typer.Option(metavar="FILE.md", help="Default: the summary goes to stdout.")
    ] = None,
    arch: a.Arch = None,
    tag: a.Tag = "default",
    store: a.Store = None,
    as_json: a.Json = False,
) -> None:
    """Write one self-contained page on the store's state, and a Markdown summary."""
    from tunefleet.api import reporting

    done = reporting.report(path, markdown=markdown, arch=arch, tag=tag, store=store)
    for file in done.files:
        output.say(f"Wrote {file}.")
    if as_json:
        output.show_json(done)
    elif markdown is None:
        output.show_markdown(done.markdown)


def history(
    kernel: a.Kernel,
    key: a.KeyWords = None,
    arch: a.Arch = None,
    tag: a.Tag = "default",
    store: a.Store = None,
    as_json: a.Json = False,
) -> None:
    """List each key's winners over time."""
    from tunefleet.api import queries, winners

    with output.empty_without_answer(as_json):
        found = winners.history(kernel, a.one_combination(key), arch=arch, tag=tag, store=store)
    if note := queries.note_on_pruning(store):
        output.say(note)
    if as_json:
        output.show_json(found)
        return
    labels, device = Labels(found), output.only(map(output.device_name, found))
    output.heading(f"{labels.kernel(found[0])} {labels.shared}".strip(), device)
    rows = [
        (
            "" if device else record.target.device,
            labels.key(record),
            record.created_at,
            record.job,
            output.short_fingerprint(record.fingerprint),
            short_config(record.config),
            micros(record.time_us),
            _history_note(record),
        )
        for record in sorted(found, key=lambda record: (record.target.device, record.key.text))
    ]
    output.table(("device", "key", "when", "job", "version", "config", "time", "note"), rows, right=("job", "time"))


def _history_note(record: "WinnerRecord") -> str:
    notes = [record.reason]
    if record.alarm:
        notes.append(record.alarm)
    if record.current:
        notes.append("current")
    return ", ".join(notes)


def _show_ban_result(done: "BanResult", as_json: bool) -> None:
    if as_json:
        output.show_json(done)
        return
    _show_bans(done.bans)
    output.show_changes(done.changes, output.show)
    if not done.changes:
        output.show("No winner has these values.")
    output.show("Export again to take this to production. To undo it: tunefleet ban --lift ID")


def _show_bans(bans: Sequence["Ban"]) -> None:
    names = short_names(ban.kernel for ban in bans)
    rows = [
        (
            ban.id,
            names[ban.kernel],
            ban.arch or "all",
            short_key(ban.key) or "all",
            ban.config,
            ban.created_at,
            ban.reason,
        )
        for ban in bans
    ]
    output.table(("id", "kernel", "devices", "keys", "banned", "since", "reason"), rows, right=("id",))


def rollback(
    kernel: a.Kernel,
    key: a.KeyWords = None,
    job: Annotated[int | None, typer.Option(metavar="ID", help="Only the winners that this job put in place.")] = None,
    reason: Reason = "",
    arch: a.Arch = None,
    tag: a.Tag = "default",
    store: a.Store = None,
    as_json: a.Json = False,
) -> None:
    """Put back the previous winner of the keys that match. Later jobs keep it."""
    from tunefleet.api import winners

    with output.empty_without_answer(as_json):
        fields = a.one_combination(key)
        done = winners.rollback(kernel, fields, job=job, reason=reason, arch=arch, tag=tag, store=store)
    _show_ban_result(done, as_json)


def ban(
    kernel: Annotated[str | None, typer.Argument(metavar="KERNEL")] = None,
    key: a.KeyWords = None,
    config: Annotated[
        list[str] | None,
        typer.Option(metavar="'NAME=VALUE ...'", help="Ban every config with these values. Default: the winner."),
    ] = None,
    reason: Reason = "",
    listing: Annotated[bool, typer.Option("--list", help="List the bans in force.")] = False,
    lift: Annotated[int | None, typer.Option(metavar="ID", help="End a ban, or a rollback.")] = None,
    arch: a.Arch = None,
    tag: a.Tag = "default",
    store: a.Store = None,
    as_json: a.Json = False,
) -> None:
    """Rule a config out on the keys that match. It is never tried, chosen or served there again."""
    from tunefleet.api import winners

    with output.empty_without_answer(as_json):
        if lift is not None:
            ended = winners.lift(lift, tag=tag, store=store)
            if as_json:
                output.show_json(ended)
            else:
                output.show(f"{ended.config} competes again in the next job.")
            return
        if listing:
            found = winners.list_bans(kernel, tag=tag, store=store)
            if as_json:
                output.show_json(found)
            elif found:
                _show_bans(found)
            else:
                output.say("No bans.")
            return
        if kernel is None:
            raise BadInput("name a kernel, as in: tunefleet ban matmul M=256. Or give --list or --lift.")
        values = a.config_values(config) if config else None
        fields = a.one_combination(key)
        done = winners.ban(kernel, fields, config=values, reason=reason, arch=arch, tag=tag, store=store)
    _show_ban_result(done, as_json)


def accept(
    kernel: Annotated[str | None, typer.Argument(metavar="[KERNEL]")] = None,
    key: a.KeyWords = None,
    job: Annotated[int | None, typer.Option(metavar="ID", help="Only those that this sweep reported.")] = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown in the report.")] = "",
    listing: Annotated[bool, typer.Option("--list", help="List the open regressions, and close none.")] = False,
    arch: a.Arch = None,
    tag: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the job's, or default.")] = None,
    store: a.Store = None,
    as_json: a.Json = False,
) -> None:
    """Close the open regressions that match, by kernel and key or by job. No winner changes."""
    from tunefleet.api import accepting

    if kernel is not None and "=" in kernel:  # as in `accept --job 7 M=256`
        key = [kernel, *(key or [])]
        kernel = None
    fields = a.one_combination(key)
    with output.empty_without_answer(as_json):
        if listing:
            found = accepting.open_regressions(kernel, fields, job=job, arch=arch, tag=tag, store=store)
        else:
            found = accepting.accept(kernel, fields, job=job, reason=reason, arch=arch, tag=tag, store=store)
    if as_json:
        output.show_json(found)
    elif not found:
        output.say("No open regressions.")
    else:
        names = short_names(each.kernel for each in found)
        rows = [
            (names[each.kernel], each.device, short_key(each.key), each.job, each.since, each.message) for each in found
        ]
        output.table(("kernel", "device", "key", "job", "since", "regression"), rows, right=("job",))
        if not listing:
            output.show(f"Accepted {count(len(found), 'regression')}.")


def retire(
    workload: a.Workload,
    params: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME=V1,V2]...", help="The cases' parameters. Those left out match anything."),
    ] = None,
    store: a.Store = None,
    as_json: a.Json = False,
) -> None:
    """Stop holding winners to a workload's cases, until they are tuned again. Its file need not exist."""
    from tunefleet.api import retiring

    with output.empty_without_answer(as_json):
        retired = retiring.retire(workload, a.combinations(params), store=store)
    if as_json:
        output.show_json(retired)
        return
    output.table(("workload", "case"), [(each.workload, str(each.case) or "its defaults") for each in retired])
    output.show(f"Retired {count(len(retired), 'case')}. The next job on their keys picks the winners again.")
