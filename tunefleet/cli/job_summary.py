"""What a job prints when it ends."""

from __future__ import annotations

from collections.abc import Callable

import typer

from tunefleet.api import queries
from tunefleet.api.results import JobResult
from tunefleet.cli import output, starts
from tunefleet.labels import Labels
from tunefleet.wording import count, duration

_FINDINGS_SHOWN = 20
_WINNERS_SHOWN = 200


def finish(result: JobResult, as_json: bool) -> None:
    """Prints a job's result and exits with its code."""
    show(result, as_json)
    raise typer.Exit(result.exit_code)


def show(result: JobResult, as_json: bool) -> None:
    """All but the JSON, or a gate's Markdown, goes to stderr where there is one of those."""
    tell = output.say if as_json or result.markdown else output.show
    if as_json:
        if result.exit_code not in output.EXIT_CODES_WITHOUT_JSON:
            output.show_json(result)
    elif result.markdown:
        output.show_markdown(result.markdown)
    elif result.plan:
        _show_plan(result)
    else:
        output.show_answers(result.winners[:_WINNERS_SHOWN])
        if len(result.winners) > _WINNERS_SHOWN:
            tell(f"and {len(result.winners) - _WINNERS_SHOWN:,} more: see `tunefleet best` or `tunefleet report`")
    if not as_json:
        starts.show_table(result.starting_points)
    starts.show_gains(result.starting_points, tell)
    starts.show_unused(result.unused)
    if not result.markdown:  # A gate changes no winner.
        output.show_changes(result.changes, tell)
    for operation in result.operations:
        tell(output.operation_line(operation))
    if result.job is not None:
        _show_trial_counts(result, tell)
    for finding in result.findings[:_FINDINGS_SHOWN]:
        output.say(output.finding_line(finding))
    if len(result.findings) > _FINDINGS_SHOWN:
        output.say(f"and {len(result.findings) - _FINDINGS_SHOWN} more: see --json")


def _show_trial_counts(result: JobResult, tell: Callable[[str], None]) -> None:
    failed = queries.trials_of_searches(result.searches, result.store, failed=True)
    for line in output.failure_lines(failed):
        tell(line)
    counts = f"{count(result.measured, 'trial')} measured, {result.reused:,} reused"
    if result.cache_misses:
        counts += f", {count(result.cache_misses, 'compile')} on a device's own process"
    tell(f"Job {result.job}: {counts}, in {duration(result.duration_s)}.")


def _show_plan(result: JobResult) -> None:
    """Prints what a dry run found that the job would do."""
    labels, device = Labels(result.plan), output.only(map(output.device_name, result.plan))
    output.heading(labels.shared, device)
    rows = [
        (
            labels.kernel(item),
            "" if device else item.target.device,
            labels.key(item),
            item.action,
            "finished" if item.configs is None else f"{item.configs:,}",
            item.stored,
            item.to_measure,
            duration(item.device_s),
            duration(item.compile_s) if item.compile_s else None,
            item.reason,
        )
        for item in result.plan
    ]
    numbers = ("configs", "stored", "to measure", "on a device", "compiling")
    output.table(("kernel", "device", "key", "action", *numbers, "why"), rows, right=numbers)
    total = count(sum(item.to_measure for item in result.plan), "trial")
    output.show(f"About {total} to measure, in up to {duration(result.estimated_s or 0)} on these workers.")
    if guessed := sorted({labels.kernel(item) for item in result.plan if item.assumed}):
        output.show(f"The store has no trial of {', '.join(guessed)}, so that cost is a guess.")
    output.show("Nothing was stored.")
