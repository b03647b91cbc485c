"""Adds the times of whole operations. No existing table changes."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "operations",
        sa.Column("id", ID, primary_key=True),
        sa.Column("digest", sa.Text(), nullable=False, unique=True),
        sa.Column("job_id", ID, sa.ForeignKey("jobs.id"), nullable=False),
        sa.Column("target_id", ID, sa.ForeignKey("targets.id"), nullable=False),
        sa.Column("tag", sa.Text(), nullable=False),
        sa.Column("workload", sa.Text(), nullable=False),
        sa.Column("given", sa.Text(), nullable=False),
        sa.Column("params", sa.Text(), nullable=False),
        sa.Column("inputs", sa.Text(), nullable=False),
        sa.Column("function", sa.Text(), nullable=False),
        sa.Column("job_timer", sa.Text(), nullable=False),
        sa.Column("time_us", sa.Double(), nullable=False),
        sa.Column("spread_us", sa.Double(), nullable=False),
        sa.Column("samples", sa.BigInteger(), nullable=False),
        sa.Column("timer", sa.Text(), nullable=False),
        sa.Column("controls_us", sa.Text(), nullable=False),
        sa.Column("card", sa.Text(), nullable=False),
        sa.Column("alarm", sa.Text(), nullable=False),
        sa.Column("baseline_us", sa.Double()),
        sa.Column("default_us", sa.Double()),
        sa.Column("created_at", sa.DateTime(), nullable=False),
    )
    op.create_index("operations_by_workload", "operations", ["tag", "workload"])
    op.create_table(
        "operation_parts",
        sa.Column("operation_id", ID, sa.ForeignKey("operations.id"), primary_key=True),
        sa.Column("position", sa.Integer(), primary_key=True),
        sa.Column("version_id", ID, sa.ForeignKey("versions.id"), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("key_digest", sa.Text(), nullable=False),
        sa.Column("config", sa.Text(), nullable=False),
    )
    op.create_index("operation_parts_by_key", "operation_parts", ["version_id", "key_digest"])
