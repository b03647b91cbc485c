"""Looking after stores."""

from __future__ import annotations

from tunefleet.db import merging
from tunefleet.db.database import Database
from tunefleet.errors import BadInput


def upgrade(store: str | None) -> dict[str, str | None]:
    with Database(store, writing=True) as database:
        before = database.revision
        database.prepare(upgrading=True)
        return {"store": str(database.address), "from": before, "to": database.revision}


def copy(source: str, destination: str | None) -> dict[str, int]:
    with Database(source) as old, Database(destination, writing=True) as new:
        if old.revision is None:
            raise BadInput(f"there is no store at {old.address}")
        paths = [address.path and address.path.resolve() for address in (old.address, new.address)]
        if str(old.address) == str(new.address) or (paths[0] and paths[0] == paths[1]):
            raise BadInput(f"{old.address} can't be copied into itself")
        return merging.merge(old, new)
