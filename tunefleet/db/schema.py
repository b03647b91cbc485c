"""Recognises a store, and creates or upgrades its tables."""

from __future__ import annotations

from pathlib import Path

import sqlalchemy as sa

from tunefleet.db.tables import REVISIONS, VERSION_TABLE, metadata
from tunefleet.errors import BadInput

_ADVISORY_LOCK = int.from_bytes(b"tunefl", "big")  # Held on PostgreSQL while the tables are created or upgraded.
_CLASHES_SHOWN = 5


def revision(connection: sa.Connection, address: str) -> str | None:
    """The revision of a store's schema, or None if the database has no store in it yet.

    Raises ``BadInput`` for a database of another program or of a newer tunefleet. ``address`` is for that message.
    """
    tables = set(sa.inspect(connection).get_table_names())
    if VERSION_TABLE not in tables:
        # A server's database may be shared with other programs. A file is ours alone.
        clashing = tables if connection.dialect.name == "sqlite" else tables & metadata.tables.keys()
        if clashing:
            listed = ", ".join(sorted(clashing)[:_CLASHES_SHOWN])
            raise BadInput(
                f"{address} is not a tunefleet store: it has other tables ({listed}). Choose another --store."
            )
        return None
    found = connection.scalar(sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE)))
    if found not in REVISIONS:
        raise BadInput(
            f"{address} was written by a newer tunefleet (schema {found}; this one knows up to {REVISIONS[-1]}). "
            "Upgrade tunefleet, or choose another --store."
        )
    return str(found)


def load_migrator() -> None:
    """Alembic is slow to import, so a job that will need it loads it while its workers start."""
    import alembic.command  # noqa: F401


def upgrade(connection: sa.Connection, address: str) -> None:
    """Runs the migrations. Call it in a write transaction, which on SQLite is what keeps other upgrades out."""
    from alembic import command, config

    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
    if revision(connection, address) != REVISIONS[-1]:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        command.upgrade(settings, "head")
