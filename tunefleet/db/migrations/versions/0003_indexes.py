"""Adds the indexes that keep queries fast in a store of many nights. No table changes."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    has_failed = sa.text("status != 'ok'")
    is_current = sa.column("current", sa.Boolean()) == sa.true()
    op.create_index("trials_by_job", "trials", ["job_id"])
    op.create_index(
        "failed_trials",
        "trials",
        ["search_id", "status", "config_digest"],
        sqlite_where=has_failed,
        postgresql_where=has_failed,
    )
    op.create_index("winners_by_job", "winners", ["job_id", "version_id"])
    op.create_index("winners_by_key", "winners", ["key_digest", "tag", "created_at"])
    op.create_index("winners_by_time", "winners", ["version_id", "tag", "created_at"])
    op.create_index(
        "current_winners",
        "winners",
        ["tag", "version_id", "current", "key_digest"],
        sqlite_where=is_current,
        postgresql_where=is_current,
    )
