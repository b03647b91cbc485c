"""Adds the other times of a final, and how often a program calls each kernel. No existing table changes."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "runners_up",
        sa.Column("winner_id", ID, sa.ForeignKey("winners.id"), primary_key=True),
        sa.Column("position", sa.Integer(), primary_key=True),
        sa.Column("place", sa.Integer(), primary_key=True),
        sa.Column("config", sa.Text(), nullable=False),
        sa.Column("timer", sa.Text(), nullable=False),
        sa.Column("time_us", sa.Double(), nullable=False),
        sa.Column("spread_us", sa.Double(), nullable=False),
        sa.Column("samples", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "call_counts",
        sa.Column("search_id", ID, sa.ForeignKey("searches.id"), primary_key=True),
        sa.Column("program", sa.Text(), primary_key=True),
        sa.Column("job_id", ID, sa.ForeignKey("jobs.id"), nullable=False),
        sa.Column("calls", sa.Double(), nullable=False),
        sa.Column("timed_calls", sa.BigInteger(), nullable=False),
        sa.Column("untuned_config", sa.Text()),
    )
