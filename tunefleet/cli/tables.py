"""The commands that read exported tables, and no store."""

from typing import Annotated, Any

import typer

from tunefleet.cli import arguments as a
from tunefleet.cli import output
from tunefleet.labels import Labels, sizes_of
from tunefleet.wording import count, short_config, short_key

_COMMIT_DIGITS = 12


def _origin_line(path: str, origin: dict[str, Any]) -> str:
    if not origin:
        return f"{path}: it does not say where it came from"
    line = f"{path}: job {origin.get('job')} of {origin.get('date')}"
    if origin.get("commit"):
        line += f", commit {str(origin['commit'])[:_COMMIT_DIGITS]}"
    return line + (" with edits" if origin.get("dirty") else "")


def diff(
    old: Annotated[str, typer.Argument(metavar="OLD", help="A table.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Another table.")],
    as_json: a.Json = False,
) -> None:
    """Compare two tables, by key. A change of time alone is no change."""
    from tunefleet.api import tables

    found = tables.diff(old, new)
    tell = output.say if as_json else output.show
    for line in [*map(_origin_line, (old, new), found.origins), *found.notes]:
        tell(line)
    if as_json:
        output.show_json(found)
        return
    groups = {"added": found.added, "removed": found.removed, "changed": found.changed}
    listed = [each for changes in groups.values() for each in changes]
    labels, device = Labels(listed), output.only(each.target.device for each in listed)
    has_versions = len({(each.kernel, each.fingerprint) for each in listed}) > len({each.kernel for each in listed})
    rows = [
        (
            what,
            labels.kernel(each),
            "" if device else each.target.device,
            output.short_fingerprint(each.fingerprint) if has_versions else "",
            labels.key(each) or ("" if labels.is_one_kernel else short_key(sizes_of(each.key))),
            short_config(each.before) if each.before else None,
            short_config(each.config) if each.config else None,
        )
        for what, changes in groups.items()
        for each in changes
    ]
    if rows:
        output.heading(labels.shared, device)
        output.table(("what", "kernel", "device", "version", "key", "before", "after"), rows)
        tell(", ".join(f"{len(changes):,} {what}" for what, changes in groups.items()) + ".")
    else:
        tell("No key's winner differs.")


def verify(
    table: Annotated[str, typer.Argument(metavar="TABLE", help="A table from tunefleet export.")],
    arch: a.Arch = None,
    paths: Annotated[
        list[str] | None, typer.Option("--path", metavar="DIR", help="Where your code is. Default: the working folder.")
    ] = None,
    imports: Annotated[
        list[str] | None,
        typer.Option("--import", metavar="MODULE|FILE", help="Import this first, as when it overrides a kernel."),
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="KERNEL", help="Pass over this kernel.")] = None,
    timeout: Annotated[str, typer.Option(metavar="SECONDS", help="The limit for each import.")] = "120",
    verbose: a.Verbose = False,
    as_json: a.Json = False,
) -> None:
    """Say whether a table still fits the installed code, with no device. Exits 4 if some kernel is stale."""
    from tunefleet.api import verifying

    found = verifying.verify(
        table, arch=arch, paths=paths or (), imports=imports or (), skip=skip or (), timeout=timeout, verbose=verbose
    )
    for note in found.notes:
        output.say(note)
    if as_json:
        output.show_json(found)
        raise typer.Exit(found.exit_code)
    for fit in found.fresh:
        fitting = f"{count(fit.keys, 'key')} on {', '.join(fit.devices)}"
        output.show(f"fresh: {fit.kernel}: {'; '.join(filter(None, [fitting, fit.reason]))}")
    for fit in found.stale:
        output.show(f"{'stale' if fit.checked else 'not checked'}: {fit.kernel}: {fit.reason}")
    output.show(f"{table} fits {len(found.fresh):,} of {count(len(found.fresh) + len(found.stale), 'kernel')}.")
    raise typer.Exit(found.exit_code)
