"""``tunefleet.accept``: closing regressions that a team has decided to live with."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import Any

from tunefleet.api.queries import Store, check_fields, normal_fields, resolve_kernel
from tunefleet.db import gates, jobs, regressions, summaries
from tunefleet.db.database import Database
from tunefleet.db.regressions import Regression
from tunefleet.errors import BadInput, NoAnswer
from tunefleet.runtime.keys import has_fields


def accept(
    kernel: Any = None,
    key: Mapping[str, Any] | None = None,
    *,
    job: int | None = None,
    reason: str = "",
    arch: str | None = None,
    tag: str | None = None,
    store: Store = None,
) -> list[Regression]:
    """Closes the open regressions that match, and returns them. No winner changes.

    Args:
        kernel: with ``key``, whose fields left out match anything.
        job: only those that this sweep reported.
        tag: by default the job's, or else ``"default"``.

    Raises:
        NoAnswer: no open regression matches.
    """
    if kernel is None and job is None:
        raise BadInput("name a kernel or a job, as in: tunefleet accept matmul M=256. --list shows what is open.")
    with Database(store, writing=True) as database:
        of_tag = _tag_of(database, job) if job is not None and tag is None else tag or "default"
        found = _matching(database, kernel, key, job=job, arch=arch, tag=of_tag)
        if not found:
            raise NoAnswer(f"no open regression matches under the tag {of_tag}: see `tunefleet accept --list`")
        uid = uuid.uuid4().hex
        database.write(lambda c: regressions.accept(c, uid, tag=of_tag, regressions=found, reason=reason))
    return found


def open_regressions(
    kernel: Any = None,
    key: Mapping[str, Any] | None = None,
    *,
    job: int | None = None,
    arch: str | None = None,
    tag: str | None = None,
    store: Store = None,
) -> list[Regression]:
    """What ``accept`` would close, the oldest first. With no arguments, all that are open."""
    with Database(store) as database:
        of_tag = _tag_of(database, job) if job is not None and tag is None else tag or "default"
        return _matching(database, kernel, key, job=job, arch=arch, tag=of_tag)


def _tag_of(database: Database, job: int) -> str:
    found = next((each for each in database.read(jobs.list_jobs, []) if each.id == job), None)
    if found is None:
        raise NoAnswer(f"{database.address} has no job {job}: see `tunefleet jobs`")
    if found.command == gates.COMMAND:
        raise NoAnswer(f"job {job} is a gate, which opens no regression. Accept the one of the night after the merge.")
    return str(found.tag)


def _matching(
    database: Database, kernel: Any, key: Mapping[str, Any] | None, *, job: int | None, arch: str | None, tag: str
) -> list[Regression]:
    subjects = database.read(lambda connection: regressions.unclosed_subjects(connection, tag), set())
    name = "any open regression"
    if kernel is not None:
        # The regression of a whole operation bears its workload's name, which is no kernel's.
        named = {each for each, _, _ in subjects if f":{each}".endswith(f":{str(kernel).replace('.py:', ':')}")}
        name = named.pop() if len(named) == 1 else resolve_kernel(database, kernel)
        subjects = {(each, its_key, device) for each, its_key, device in subjects if each == name}
    wanted = normal_fields(key)
    keys = {its_key for _, its_key, _ in subjects}
    check_fields(name, list(keys), wanted)
    keys = {each for each in keys if has_fields(each, wanted) or has_fields(normal_fields(each), wanted)}
    subjects = {(each, its_key, device) for each, its_key, device in subjects if its_key in keys}
    found: list[Regression] = database.read(lambda connection: regressions.still_open(connection, tag, subjects), [])
    if arch is not None:
        targets = database.read(summaries.version_targets, {}).values()
        devices = {target.device for target in targets if target.matches(arch)}
        found = [each for each in found if each.device in devices]
    return [each for each in found if job is None or job in each.reports.values()]
