"""The commands that give a store's answers: ``best``, ``export`` and ``kernels``."""

from typing import TYPE_CHECKING, Annotated

import typer

from tunefleet.cli import arguments as a
from tunefleet.cli import output
from tunefleet.errors import BadInput
from tunefleet.kernels import BUILT_INS
from tunefleet.wording import count

if TYPE_CHECKING:
    from tunefleet.reports.trimming import Cover


def best(
    kernel: a.Kernel,
    key: a.KeyWords = None,
    arch: a.Arch = None,
    tag: a.Tag = "default",
    explain: Annotated[bool, typer.Option("--explain", help="Say why each config was chosen.")] = False,
    table: Annotated[str | None, typer.Option(metavar="FILE", help="Ask an exported table, and not a store.")] = None,
    store: a.Store = None,
    as_json: a.Json = False,
) -> None:
    """Show the best config for an architecture and a shape."""
    from tunefleet.api import queries

    with output.empty_without_answer(as_json):
        found = [
            queries.best(kernel, fields, arch=arch, tag=tag, store=store, table=table) for fields in a.combinations(key)
        ]
    answers = [answer for group in found for answer in group]
    if not as_json:
        output.show_answers(answers, explain)
        output.show_operations(answers)
        return
    for answer in answers:
        if explain or answer.match == "default":
            output.say(f"{answer.match}: {answer.why}")
    output.show_json(answers)


def export(
    kernels: Annotated[
        list[str] | None, typer.Argument(metavar="[KERNEL]...", help="By default, every kernel.")
    ] = None,
    path: Annotated[
        str | None, typer.Option("--output", "-o", metavar="PATH", help="A file, or a folder. Default: stdout.")
    ] = None,
    format: Annotated[str, typer.Option(metavar="NAME", help="json, python, csv, vllm, sglang or t4.")] = "json",
    max_configs: Annotated[
        int | None, typer.Option(metavar="K", help="Keep the K configs that cover all shapes best.")
    ] = None,
    engine_path: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The vLLM or SGLang whose own configs to keep. Default: the installed one."),
    ] = None,
    job: Annotated[
        int | None, typer.Option(metavar="ID", min=0, max=a.MAX_ID, help="The winners as they stood when it ended.")
    ] = None,
    max_versions: Annotated[
        int | None, typer.Option(metavar="N", help="Of each kernel in a table, with the newest. Default: 6.")
    ] = None,
    arch: a.Arch = None,
    tag: Annotated[
        str | None, typer.Option(metavar="NAME", help="Export this tag's winners. Default: default, or that of --job.")
    ] = None,
    store: a.Store = None,
    as_json: a.Json = False,
) -> None:
    """Write the winners as a table for tunefleet.use, or in another tool's format."""
    from tunefleet.api import exporting

    if as_json and path is None and format != "json":
        raise BadInput(f"--json needs stdout for itself: name a file for the {format} with -o")
    with output.empty_without_answer(as_json):
        done = exporting.export(
            path,
            kernels or (),
            format=format,
            arch=arch,
            max_configs=max_configs,
            tag=tag,
            store=store,
            engine_path=engine_path,
            job=job,
            max_versions=max_versions,
        )
    tell = output.say if as_json or path is None else output.show
    for cover in done.covers:
        tell(_cover_line(cover))
    if path is None:
        print(done.text, end="")
    elif as_json:
        output.show_json(done)
    else:
        tell(f"Wrote {count(done.entries, 'winner')} of {count(len(done.kernels), 'kernel')} to {path}.")
    for note in done.notes:
        tell(note)


def _cover_line(cover: "Cover") -> str:
    """Says what ``--max-configs`` costs one kernel on one device model."""
    line = f"{cover.kernel} on {cover.device}: {count(len(cover.configs), 'config')}, "
    if cover.mean_slowdown and cover.worst_slowdown:
        line += f"{cover.mean_slowdown - 1:.1%} slower on average, {cover.worst_slowdown - 1:.1%} at worst"
    if cover.untried_keys:
        line += f"; {count(cover.untried_keys, 'key')} got a config that was not validated there"
    return line


def kernels(tag: a.Tag = "default", store: a.Store = None, as_json: a.Json = False) -> None:
    """List the store's kernels, and the built-in workloads."""
    from tunefleet.api import queries

    found = queries.kernels(tag=tag, store=store)
    if as_json:
        output.show_json(found)
        return
    if found:
        rows = [
            (
                summary.kernel,
                ", ".join(target.device for target in summary.targets),
                summary.winners,
                summary.versions,
                summary.trials,
            )
            for summary in found
        ]
        numbers = ("winners", "versions", "trials")
        output.table(("kernel", "devices", *numbers), rows, right=numbers)
        output.show("")
    output.table(("built-in workload", "what it is"), BUILT_INS.items())
