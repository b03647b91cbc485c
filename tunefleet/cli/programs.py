"""The commands for whole programs: ``record``, ``show``, ``warm`` and ``run``."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from tunefleet.cli import arguments as a
from tunefleet.cli import output
from tunefleet.errors import BadInput, TunefleetError
from tunefleet.labels import Labels
from tunefleet.wording import count, duration

_Command = Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: python train.py")]
_KEYS_SHOWN = 200


def record(
    command: _Command,
    path: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The recording to make or add to.")],
    table: Annotated[list[str] | None, typer.Option(metavar="FILE", help="Serve this table, and count hits.")] = None,
    values: Annotated[bool, typer.Option("--values", help="Keep weights and activations too.")] = False,
    tune: Annotated[bool, typer.Option("--tune", help="Compile meanwhile, and tune when it has ended.")] = False,
    ray: a.Ray = None,
    arch: a.Archs = None,
    strategy: Annotated[str | None, typer.Option(metavar="NAME", help="As for `tune`.")] = None,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help="For tuning, from the command's end.")] = None,
    trials: Annotated[int | None, typer.Option(metavar="N", help="As for `tune`.")] = None,
    start_from: a.StartFrom = None,
    max_shapes: a.MaxShapes = None,
    timeout: a.Timeout = None,
    tag: Annotated[str | None, typer.Option(metavar="NAME", help="As for `tune`.")] = None,
    compile_workers: a.CompileWorkers = None,
    store: a.Store = None,
    as_json: Annotated[bool, typer.Option("--json", help="With --tune, end stdout with the job's JSON.")] = False,
) -> None:
    """Run a command, and record which kernels it calls and with what. Nothing is autotuned meanwhile."""
    from tunefleet.api import capturing, programs

    given: dict[str, Any] = dict(ray=ray, strategy=strategy, budget=budget, trials=trials, max_shapes=max_shapes)
    given |= dict(arch=arch or None, timeout=timeout, tag=tag, compile_workers=compile_workers)
    given |= dict(start_from=start_from or None)
    options = None
    if tune:
        from tunefleet.api import running
        from tunefleet.scheduler.options import Options
        from tunefleet.starting_points import sources

        options = running.with_cluster(Options.of(**given))
        for name in options.start_from:
            sources.read(name)  # A mistake should show before the program has run.
    elif stray := next((name for name, value in given.items() if value is not None), None):
        raise BadInput(f"--{stray.replace('_', '-')} is for tuning: add --tune")
    variables = programs.serving(table or [])
    with capturing.recording(
        command, path, with_values=values, variables=variables, tune_with=options, note=output.say
    ) as recorded:
        code = recorded.code
        will_tune = tune and not recorded.was_told_to_end
        _say_what_was_recorded(path, will_tune=will_tune)
        if will_tune:
            tuning_code = _tune(path, given, store=store, as_json=as_json, head_start=recorded.head_start)
            code = code or tuning_code
    programs.exit_as(code)


def _say_what_was_recorded(path: Path, *, will_tune: bool) -> None:
    from tunefleet.api import recordings

    try:
        rows = recordings.show(path)
    except TunefleetError as error:
        output.say(f"tunefleet: {error}")
        return
    if not rows:
        if not will_tune:
            output.say(f"tunefleet: {path} {recordings.why_nothing_to_tune(path)}")
        return
    kernels = count(len({row.kernel for row in rows}), "kernel")
    line = f"tunefleet: {path} has {count(sum(row.calls for row in rows), 'call')} of {kernels}"
    line += f" at {count(len(rows), 'key')}"
    if untunable := sum(not row.tunable for row in rows):
        line += f", of which {untunable:,} can't be tuned (see `tunefleet show`)"
    if will_tune or untunable == len(rows):
        output.say(f"{line}.")
    else:
        output.say(f"{line}. Next: {shlex.join(['tunefleet', 'tune', str(path)])}")


def _tune(path: Path, options: dict[str, Any], *, store: str | None, as_json: bool, head_start: Any) -> int:
    """Returns the job's exit code. The command's own comes first, so an error here is not raised."""
    from tunefleet.api import tuning
    from tunefleet.cli import job_summary, progress

    try:
        with progress.watching(verbose=False) as watcher:
            result = tuning.tune_recording(path, options, store=store, watcher=watcher, head_start=head_start)
    except TunefleetError as error:
        output.say(f"error: {error}")
        return error.exit_code
    job_summary.show(result, as_json)
    return result.exit_code


def show(
    recording: Annotated[Path, typer.Argument(metavar="RECORDING", help="A folder from `tunefleet record`.")],
    store: Annotated[str | None, typer.Option(hidden=True)] = None,
    as_json: a.Json = False,
) -> None:
    """List a recording's kernels and keys, and say which can't be tuned. Needs no device, and runs none of its code."""
    from tunefleet.api import recordings

    rows = recordings.show(recording)
    if as_json:
        output.show_json(rows)
        return
    if not rows:
        output.say(f"{recording} {recordings.why_nothing_to_tune(recording)}")
        return
    had_table = any(row.hits or row.misses for row in rows)
    labels = Labels(rows)
    output.heading(labels.shared)
    cells = [
        (
            labels.kernel(row),
            f"{row.calls:,}",
            f"{row.hits:,}" if had_table else None,
            f"{row.misses:,}" if had_table else None,
            f"{row.shapes:,}",
            "yes" if row.tunable else "no",
            labels.key(row),
        )
        for row in rows[:_KEYS_SHOWN]
    ]
    numbers = ("calls", "hits", "misses", "shapes")
    output.table(("kernel", *numbers, "tunable", "key"), cells, right=numbers)
    if len(rows) > _KEYS_SHOWN:
        output.show(f"and {len(rows) - _KEYS_SHOWN:,} more keys: see --json")
    for line in dict.fromkeys(f"{labels.kernel(row)} can't be tuned: {row.reason}" for row in rows if not row.tunable):
        output.show(line)


def warm(
    recording: Annotated[Path, typer.Argument(metavar="RECORDING", help="A folder from `tunefleet record`.")],
    table: Annotated[list[str] | None, typer.Option(metavar="FILE", help="As for `run`. May be repeated.")] = None,
    arch: Annotated[str | None, typer.Option(metavar="NAME", help="Such as sm_90 or h100. Needs no GPU.")] = None,
    exact_only: Annotated[bool, typer.Option("--exact-only", help="For a program that is run with it.")] = False,
    compile_workers: Annotated[int | None, typer.Option(metavar="N", help="Default: all cores.")] = None,
    timeout: Annotated[str | None, typer.Option(metavar="SECONDS", help="For each compile. Default: 600.")] = None,
    verbose: a.Verbose = False,
    as_json: a.Json = False,
) -> None:
    """Compile all that a recorded program will launch under a table, so that its first step compiles nothing."""
    from tunefleet.api import warming

    warmed = warming.warm(
        recording,
        *table or (),
        arch=arch,
        exact_only=exact_only,
        compile_workers=compile_workers,
        timeout=timeout,
        verbose=verbose,
    )
    for finding in warmed.findings:
        output.say(output.finding_line(finding))
    if as_json:
        output.show_json(warmed)
    else:
        output.show(f"Warmed {count(warmed.compiled, 'build')} for {warmed.arch} in {duration(warmed.duration_s)}.")
    raise typer.Exit(warmed.exit_code)


def run(
    command: _Command,
    table: Annotated[list[str], typer.Option(metavar="FILE", help="From `tunefleet export`. May be repeated.")],
    strict: Annotated[bool, typer.Option("--strict", help="Raise NoAnswer instead of falling back.")] = False,
    exact_only: Annotated[bool, typer.Option("--exact-only", help="Serve only the keys that were tuned.")] = False,
) -> None:
    """Run a command with a table's configs, in all of its Python processes."""
    from tunefleet.api import programs

    programs.become(command, programs.serving(table, strict=strict, exact_only=exact_only))
