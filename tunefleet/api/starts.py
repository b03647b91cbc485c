"""What a job reports of the configs that it started from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tunefleet.findings import Finding
from tunefleet.model import Config, Key, Record, Target
from tunefleet.scheduler.state.case_search import mean_over
from tunefleet.scheduler.state.starts import Start
from tunefleet.scheduler.state.study import Study
from tunefleet.starting_points.matching import StartingPoints
from tunefleet.wording import count

_NOT_FAILURES = ("ok", "planned")


@dataclass(frozen=True)
class StartingPoint(Record):
    """A config from ``start_from`` on one key, and how it compares with that key's winner."""

    kernel: str
    key: Key
    target: Target
    source: str  # the file or folder that the user named
    file: str
    format: str
    match: str  # exact, nearest, other-device, or unknown if the file does not say which key it is for
    config: Config
    changes: tuple[str, ...]  # how it differs from the file's config
    in_space: bool
    status: str  # a trial's, or refused, skipped, or in a dry run planned
    message: str = ""
    time_us: float | None = None  # in the final
    gain: float | None = None  # how much faster the winner was in that final, as a fraction


def starting_points_of(studies: Sequence[Study], *, dry_run: bool) -> list[StartingPoint]:
    found = []
    for study in studies:
        for start in study.plan.starts:
            time_us, gain = _time_and_gain(study, start.config)
            status, message = _status(study, start, was_timed=time_us is not None, dry_run=dry_run)
            found.append(
                StartingPoint(
                    kernel=study.plan.kernel_key.kernel,
                    key=study.plan.kernel_key.key,
                    target=study.target,
                    source=start.source,
                    file=start.file,
                    format=start.format,
                    match=start.match,
                    config=start.config,
                    changes=start.changes,
                    in_space=start.config not in study.plan.outside_space,
                    status=status,
                    message=message,
                    time_us=time_us,
                    gain=gain,
                )
            )
    return found


def _time_and_gain(study: Study, config: Config) -> tuple[float | None, float | None]:
    timings = study.start_log.timings.get(config)
    if timings is None or study.winner is None or config in study.start_log.failures:
        return None, None
    time_us = mean_over(study.searches, [timing.time_us for timing in timings])
    winners = [time.timing for time in study.winner.times]
    if [timing.timer for timing in timings] != [timing.timer for timing in winners]:
        return time_us, None
    return time_us, time_us / mean_over(study.searches, [timing.time_us for timing in winners]) - 1


def _status(study: Study, start: Start, *, was_timed: bool, dry_run: bool) -> tuple[str, str]:
    if start.why_skipped:
        return "skipped", start.why_skipped
    if dry_run:
        return "planned", ""
    if start.config in study.start_log.failures:
        return study.start_log.failures[start.config]
    if was_timed:
        return "ok", ""
    return "skipped", study.start_log.objections.get(start.config, "the job ended before it was timed in a final")


def findings_of(started: Sequence[StartingPoint], offered: StartingPoints) -> list[Finding]:
    """For each config that could not be compared with its winner, and for each path that gave none."""
    found = [
        Finding("skipped", each.kernel, each.key, each.target.device, f"{each.config} from {each.file}: {each.message}")
        for each in started
        if each.status not in _NOT_FAILURES
    ]
    unused = offered.unused()
    for source in offered.idle_sources():
        own = [each for each in unused if each.source == source]
        files = {each.file for each in own}
        if files == {source}:
            message = f"nothing in {source} fits a kernel of this job: {own[0].reason}"
        else:
            message = f"none of the {count(len(files), 'file')} in {source} fits a kernel of this job"
        found.append(Finding("skipped", kernel="", key=Key(), device="", message=message))
    return found
