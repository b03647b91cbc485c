"""``tunefleet db``: upgrading, merging and pruning stores."""

from __future__ import annotations

import datetime
import os

from tunefleet.api import pruning
from tunefleet.db import merging
from tunefleet.db.address import Address
from tunefleet.db.database import Database
from tunefleet.errors import BadInput


def upgrade(store: str | None) -> dict[str, str | None]:
    """Creates or upgrades a store's tables. Returns its address, and its schema's revision before and after."""
    with Database(store, writing=True) as database:
        before = database.revision
        database.prepare(upgrading=True)
        return {"store": str(database.address), "from": before, "to": database.revision}


def copy(source: str, destination: str | None) -> dict[str, int]:
    """Merges one store into another. Returns how many jobs, trials and winners that added."""
    with Database(source) as old, Database(destination, writing=True) as new:
        if old.revision is None:
            raise BadInput(f"there is no store at {old.address}")
        if _same_store(old.address, new.address):
            raise BadInput(f"{old.address} can't be copied into itself")
        return merging.merge(old, new)


def prune(
    older_than: str | float | datetime.timedelta, *, store: str | os.PathLike[str] | None = None, dry_run: bool = False
) -> pruning.Pruned:
    """Deletes the old rows that no current answer, ban or open regression needs, under every tag.

    ``older_than`` is text such as ``"90d"``, a number of seconds or a ``timedelta``. Jobs may run meanwhile.
    """
    cutoff = pruning.cutoff_for(older_than)
    with Database(store, writing=not dry_run) as database:
        if database.revision is None:
            raise BadInput(f"there is no store at {database.address}")
        return pruning.run(database, cutoff, dry_run=dry_run)


def _same_store(first: Address, second: Address) -> bool:
    if first.path is not None and second.path is not None:
        return first.path.resolve() == second.path.resolve()
    return str(first) == str(second)
