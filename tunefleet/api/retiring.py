"""``tunefleet.retire``: telling later jobs that a case no longer matters."""

from __future__ import annotations

import os
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.api.queries import Store, check_fields, normal_fields
from tunefleet.api.workloads import add_workload
from tunefleet.db import cases as case_rows
from tunefleet.db.database import Database
from tunefleet.errors import BadInput, NoAnswer, suggest
from tunefleet.model import Case, Fields, Record
from tunefleet.naming import module_of_file
from tunefleet.runtime.keys import has_fields
from tunefleet.wording import shown_name
from tunefleet.workers.replay.shipping import is_recorded, split_address
from tunefleet.workers.sources import Sources


@dataclass(frozen=True)
class RetiredCase(Record):
    """A case that winners need not pass any more."""

    workload: str
    case: Fields  # the parameters that it was tuned with
    job: int  # of the retirement


def retire(
    workload: Any, cases: Mapping[str, Any] | Iterable[Mapping[str, Any]] | None = None, *, store: Store = None
) -> list[RetiredCase]:
    """Frees later winners from having to pass a workload's cases, under every tag, until they are tuned again.

    No winner changes now. The next job on each of their keys holds its final again.

    Args:
        workload: as for ``tune``, or the ``module:name`` that the store knows it by. Its file need not exist.
        cases: a dict of parameters, or several. Those left out match anything, so by default all its cases go.

    Raises:
        NoAnswer: the store has no such case.
    """
    if cases is None or isinstance(cases, Mapping):
        cases = [cases or {}]
    patterns = list(cases)
    if not patterns or not all(isinstance(pattern, Mapping) for pattern in patterns):
        raise BadInput(f"cases must be a dict such as dict(M=256), or a list of dicts, not {cases!r}")
    with Database(store, writing=True) as database:
        known = database.read(case_rows.workloads, [])
        if not known:
            raise NoAnswer(f"nothing has been tuned in {database.address} yet: check --store")
        addresses = sorted(_recorded_addresses(workload, known) or [_stored_address(workload, known)])

        def find(connection: Any) -> list[Case]:
            return [case for pattern in patterns for case in _matching(connection, addresses, Fields(pattern))]

        chosen = list(dict.fromkeys(database.read(find, [])))
        uid = uuid.uuid4().hex
        job = database.write(lambda connection: case_rows.record(connection, uid, case_rows.RETIRE, chosen))
    return [RetiredCase(shown_name(case.workload), case.params, job) for case in chosen]


def _matching(connection: Any, addresses: Sequence[str], pattern: Fields) -> list[Case]:
    """A value may be spelt as it was given, or as the workload received it."""
    wanted = normal_fields(pattern)
    found = [
        case
        for address in addresses
        for case, params in case_rows.stored(connection, address, wanted)
        if any(has_fields(normal_fields(fields), wanted) for fields in (params, case.params))
    ]
    if found:
        return found
    name = shown_name(addresses[0])
    stored = (each for address in addresses for each in case_rows.stored(connection, address))
    check_fields(name, [Fields({**case.params, **params}) for case, params in stored], wanted, what="case")
    raise NoAnswer(f"{name} has no stored case with {pattern}: `tunefleet trials --json` shows its cases")


def _recorded_addresses(subject: Any, known: Collection[str]) -> list[str]:
    """Those of a recording, or of one of its kernels. The recording need not exist any more."""
    if not isinstance(subject, str | os.PathLike):
        return []
    name = os.path.basename(os.path.normpath(subject))
    return [
        address
        for address in known
        if is_recorded(address) and (address == subject or split_address(address)[0] == name)
    ]


def _stored_address(workload: Any, known: Collection[str]) -> str:
    """Reads no source for a workload that is given by name, as its file may be gone."""
    if not isinstance(workload, str):
        workload = add_workload(Sources(), workload)
    place, _, name = workload.rpartition(":")
    if place.endswith(".py") or os.sep in place:
        module, _ = module_of_file(os.path.expanduser(place))
        workload = f"{module}:{name}"
    if workload in known:
        return str(workload)
    # A deleted file no longer shows which package it was in.
    found = sorted(address for address in known if address.endswith((f".{workload}", f":{workload}")))
    if len(found) > 1:
        raise BadInput(f"{workload} could be any of these, so give the full name: {', '.join(found)}")
    if not found:
        raise NoAnswer(f"the store has no case of {workload}. {suggest(workload, map(shown_name, known))}")
    return found[0]
