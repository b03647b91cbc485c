"""The commands that use devices: ``tune``, ``repro`` and ``devices``."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tunefleet.cli import arguments as a
from tunefleet.cli import output
from tunefleet.wording import micros


def tune(
    workload: a.Workload,
    case: a.CaseWords = None,
    ray: a.Ray = None,
    arch: a.Archs = None,
    strategy: Annotated[str, typer.Option(metavar="NAME", help="auto, exhaustive, random or guided.")] = "auto",
    budget: a.Budget = None,
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="For each kernel, case and target. Failed and stored trials count.")
    ] = None,
    timeout: a.Timeout = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds the strategy.")] = 0,
    timer: Annotated[str, typer.Option(metavar="NAME", help="events (cold cache) or graph (warm cache).")] = "events",
    margin: Annotated[float, typer.Option(metavar="FRACTION", help="The gain needed to replace a winner.")] = 0.01,
    tag: a.Tag = "default",
    start_from: a.StartFrom = None,
    max_shapes: a.MaxShapes = None,
    max_devices: a.MaxDevices = None,
    compile_workers: a.CompileWorkers = None,
    wait: a.Wait = None,
    dry_run: a.DryRun = False,
    store: a.Store = None,
    verbose: a.Verbose = False,
    as_json: a.Json = False,
) -> None:
    """Tune the kernels of a recording or a workload, and store every trial and the winners."""
    from tunefleet.api import tuning
    from tunefleet.cli import progress

    with progress.watching(verbose) as watcher:
        result = tuning.tune(
            workload,
            a.cases(case),
            store=store,
            dry_run=dry_run,
            watcher=watcher,
            strategy=strategy,
            budget=budget,
            trials=trials,
            timeout=timeout,
            seed=seed,
            timer=timer,
            margin=margin,
            ray=ray,
            arch=arch,
            start_from=start_from,
            max_shapes=max_shapes,
            max_devices=max_devices,
            compile_workers=compile_workers,
            wait=wait,
            tag=tag,
            verbose=verbose,
        )
    from tunefleet.cli import job_summary  # It loads the store's code, for which the workers' start need not wait.

    job_summary.finish(result, as_json)


def repro(
    trial: Annotated[
        int, typer.Argument(metavar="TRIAL_ID", min=0, max=a.MAX_ID, help="As `tunefleet trials` lists it.")
    ],
    workload: Annotated[
        str | None, typer.Option(metavar="WORKLOAD", help="Where the workload or the recording is now.")
    ] = None,
    show_source: Annotated[bool, typer.Option("--show-source", help="Print the generated device source.")] = False,
    dump: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the generated source and IR here.")] = None,
    store: a.Store = None,
    as_json: a.Json = False,
) -> None:
    """Run one trial again in this process, for a debugger or compute-sanitizer. Stores nothing."""
    from tunefleet.api import reproducing

    result = reproducing.repro(trial, workload=workload, dump=dump, store=store, note=output.say)
    tell = output.say if as_json else output.show
    if show_source:
        for name, text in reproducing.device_sources(result.sources).items():
            print(output.printable(f"// {name}\n{text}"), file=sys.stderr if as_json else sys.stdout)
    if (show_source or dump) and not result.sources:
        output.say("No Triton or TileLang kernel was launched, so there is no generated source.")
    if as_json:
        output.show_json(result)
    found = micros(result.time_us) + result.message
    tell(f"Trial {trial} is {result.status} now, and was {result.stored_status}. {found}")
    raise typer.Exit(0 if result.status == "ok" else 1)


def devices(
    ray: a.Ray = None,
    arch: a.Archs = None,
    wait: a.Wait = None,
    store: Annotated[str | None, typer.Option(hidden=True)] = None,
    verbose: a.Verbose = False,
    as_json: a.Json = False,
) -> None:
    """List this host's or a cluster's devices, and say what is wrong with any that can't be used."""
    from tunefleet.api import fleet

    found = fleet.devices(ray=ray, arch=arch, wait=wait, verbose=verbose)
    if as_json:
        output.show_json(found)
        return
    if not found:
        output.say("No device matches.")
        return
    rows = [
        (
            item.worker,
            item.device,
            item.arch,
            item.toolchain,
            item.compile_workers if item.device else None,
            item.problem,
        )
        for item in found
    ]
    output.table(("worker", "device", "arch", "toolchain", "compile cores", "problem"), rows, right=("compile cores",))
