"""Alembic's entry point. The connection, already in a locked transaction, comes from ``tunefleet.db.schema``."""

from alembic import context

from tunefleet.db.tables import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE, render_as_batch=True)
context.run_migrations()
