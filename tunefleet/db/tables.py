"""The current schema. A change here needs a migration, and a new entry in ``REVISIONS``.

JSON is kept as canonical ASCII text, which both databases store and compare alike. Times are UTC.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    literal_column,
    true,
)

# A store of any of these can be read and written as it is, since 0002 only adds the tables of `db.operations`,
# 0003 only indexes, and 0004 the tables of `db.details`.
REVISIONS = ("0001", "0002", "0003", "0004")
VERSION_TABLE = "tunefleet_version"

metadata = MetaData()
_Id = BigInteger().with_variant(Integer, "sqlite")


def _id() -> Column[Any]:
    return Column("id", _Id, primary_key=True)


def _foreign_key(name: str, table: str) -> Column[Any]:
    return Column(name, _Id, ForeignKey(f"{table}.id"), nullable=False)


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def _digest() -> Column[Any]:
    """A hash that identifies a row across stores, and keeps a retried transaction from inserting it twice."""
    return Column("digest", Text, nullable=False, unique=True)


jobs = Table(
    "jobs",
    metadata,
    _id(),
    _digest(),
    *_required(Text, "command", "tag", "subject", "options", "host", "status", "message"),
    *_required(BigInteger, "measured", "reused", "cache_misses"),
    *_required(Double, "device_s"),
    *_required(DateTime, "started_at", "updated_at"),
)

targets = Table("targets", metadata, _id(), _digest(), *_required(Text, "device", "arch", "toolchain"))

# One fingerprint of a kernel's code, on one target.
versions = Table(
    "versions",
    metadata,
    _id(),
    _digest(),
    *_required(Text, "kernel", "fingerprint"),
    _foreign_key("target_id", "targets"),
    Index("versions_by_kernel", "kernel"),
)

# A gate has versions of its own, whose digests start with this. See `db.gates`.
GATE_PREFIX = "gate-"
is_gates_version = versions.c.digest.startswith(GATE_PREFIX)

# The version that was tuned last under each tag, which is the one that queries answer for.
heads = Table(
    "heads",
    metadata,
    Column("tag", Text, primary_key=True),
    Column("kernel", Text, primary_key=True),
    Column("device", Text, primary_key=True),
    _foreign_key("version_id", "versions"),
    *_optional(Text, "default_config", "rules"),
    *_required(DateTime, "updated_at"),
)

# A `model.Search`. `given` holds the parameters that the user gave, and `params` adds the workload's defaults.
searches = Table(
    "searches",
    metadata,
    _id(),
    _digest(),
    _foreign_key("version_id", "versions"),
    *_required(Text, "key", "key_digest", "workload", "given", "params", "inputs", "function", "tolerance", "timer"),
    *_optional(Text, "reference"),
    *_optional(Double, "flops", "bytes"),
    Index("searches_by_key", "version_id", "key_digest"),
)

# One row for each config of a search, whether it passed or failed.
trials = Table(
    "trials",
    metadata,
    _id(),
    _foreign_key("search_id", "searches"),
    _foreign_key("job_id", "jobs"),
    *_required(Text, "config", "config_digest", "status", "message"),
    *_optional(Double, "time_us", "spread_us", "compile_s"),
    *_optional(Text, "timer"),
    *_optional(BigInteger, "samples", "registers", "spills", "shared_bytes"),
    *_required(Double, "device_s", "timeout_s"),
    *_required(Boolean, "overturned"),  # This failure replaced a pass of the same config.
    *_required(DateTime, "created_at"),
    UniqueConstraint("search_id", "config_digest", name="one_trial_per_config"),
    Index("trials_by_job", "job_id"),
)

# SQLite uses a partial index only for a query that has its very condition, with no parameter in it.
has_failed = trials.c.status != literal_column("'ok'")
Index(
    "failed_trials",
    trials.c.search_id,
    trials.c.status,
    trials.c.config_digest,
    sqlite_where=has_failed,
    postgresql_where=has_failed,
)

# One row for every final, so a key's rows are its history. `current` is true for at most one of them. For the rest
# it is NULL and not false, because the unique constraint allows any number of NULLs.
winners = Table(
    "winners",
    metadata,
    _id(),
    _digest(),
    _foreign_key("version_id", "versions"),
    _foreign_key("job_id", "jobs"),
    *_required(Text, "tag", "key", "key_digest", "config", "flags", "reason", "edges", "card", "alarm"),
    *_required(Double, "device_s"),
    *_required(Boolean, "verified"),
    *_optional(Boolean, "current"),
    *_optional(Text, "signature"),
    *_required(DateTime, "created_at"),
    UniqueConstraint("version_id", "tag", "key_digest", "current", name="one_winner_per_key"),
    Index("winners_by_job", "job_id", "version_id"),
    Index("winners_by_key", "key_digest", "tag", "created_at"),
    Index("winners_by_time", "version_id", "tag", "created_at"),
)
Index(
    "current_winners",
    winners.c.tag,
    winners.c.version_id,
    winners.c.current,
    winners.c.key_digest,
    sqlite_where=winners.c.current == true(),
    postgresql_where=winners.c.current == true(),
)

# A winner's time on each case of its key.
winner_times = Table(
    "winner_times",
    metadata,
    Column("winner_id", _Id, ForeignKey("winners.id"), primary_key=True),
    Column("position", Integer, primary_key=True),
    _foreign_key("search_id", "searches"),
    *_required(Double, "time_us", "spread_us"),
    *_required(BigInteger, "samples"),
    *_required(Text, "timer", "controls_us"),
    *_optional(Double, "baseline_us", "default_us", "previous_us"),
    Index("winner_times_by_search", "search_id"),
)

# The other configs' times on one case of a final. `position` is as in `winner_times`.
runners_up = Table(
    "runners_up",
    metadata,
    Column("winner_id", _Id, ForeignKey("winners.id"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("place", Integer, primary_key=True),
    *_required(Text, "config", "timer"),
    *_required(Double, "time_us", "spread_us"),
    *_required(BigInteger, "samples"),
)

# A `details.CallCount`, as the last job on its program found it.
call_counts = Table(
    "call_counts",
    metadata,
    Column("search_id", _Id, ForeignKey("searches.id"), primary_key=True),
    Column("program", Text, primary_key=True),
    _foreign_key("job_id", "jobs"),
    *_required(Double, "calls"),
    *_required(BigInteger, "timed_calls"),
    *_optional(Text, "untuned_config"),
)

# An `operations.OperationTime`: one row each time that a job runs a case with the winners of all its kernels.
operations = Table(
    "operations",
    metadata,
    _id(),
    _digest(),
    _foreign_key("job_id", "jobs"),
    _foreign_key("target_id", "targets"),
    *_required(Text, "tag", "workload", "given", "params", "inputs", "function", "job_timer"),
    *_required(Double, "time_us", "spread_us"),
    *_required(BigInteger, "samples"),
    *_required(Text, "timer", "controls_us", "card", "alarm"),
    *_optional(Double, "baseline_us", "default_us"),
    *_required(DateTime, "created_at"),
    Index("operations_by_workload", "tag", "workload"),
)

# The winner that an operation ran with, for each kernel and key that it calls.
operation_parts = Table(
    "operation_parts",
    metadata,
    Column("operation_id", _Id, ForeignKey("operations.id"), primary_key=True),
    Column("position", Integer, primary_key=True),
    _foreign_key("version_id", "versions"),
    *_required(Text, "key", "key_digest", "config"),
    Index("operation_parts_by_key", "version_id", "key_digest"),
)

# `key` and `config` hold the fields that must match, and `arch` is as on the command line.
bans = Table(
    "bans",
    metadata,
    _id(),
    _digest(),
    _foreign_key("job_id", "jobs"),
    *_required(Text, "tag", "kernel", "key", "config", "reason"),
    *_optional(Text, "arch"),
    *_required(DateTime, "created_at"),
    *_optional(DateTime, "lifted_at"),
)

findings = Table(
    "findings",
    metadata,
    _id(),
    _digest(),
    _foreign_key("job_id", "jobs"),
    *_required(Text, "kind", "kernel", "key", "device", "message", "changed"),
    Index("findings_by_job", "job_id"),
)
