"""Looks for a value that tunefleet can't have written, to tell a damaged store from a bug when a command fails."""

from __future__ import annotations

import datetime
import json
from typing import Any

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.findings import KINDS
from tunefleet.model import Status

_OBJECTS = ("key", "config", "given", "params", "tolerance", "toolchain", "options", "default_config", "rules")
_LISTS = ("flags", "edges", "controls_us", "changed")
_JSON_KINDS: dict[str, type] = {**dict.fromkeys((*_OBJECTS, "untuned_config"), dict), **dict.fromkeys(_LISTS, list)}
_CHOICES = {t.trials.c.status: frozenset(Status), t.findings.c.kind: frozenset(KINDS)}
_ROWS_PER_FETCH = 2000
_CHARACTERS_SHOWN = 60


def _is_sound(column: sa.Column[Any], value: Any) -> bool:
    """``value`` is as the database gives it. SQLite lets any column hold anything, and keeps times as text."""
    if value is None:
        return bool(column.nullable)
    if column in _CHOICES:
        return value in _CHOICES[column]
    try:
        if column.name in _JSON_KINDS:
            return isinstance(json.loads(value), _JSON_KINDS[column.name])
        if isinstance(column.type, sa.DateTime):
            return isinstance(value, datetime.datetime) or bool(datetime.datetime.fromisoformat(value))
    except (ValueError, TypeError):
        return False
    return isinstance(value, str if isinstance(column.type, sa.Text) else int | float)


def first_damaged_value(connection: sa.Connection) -> str | None:
    """Says where it is. This reads the whole store."""
    present = set(sa.inspect(connection).get_table_names())
    for table in (table for table in t.metadata.sorted_tables if table.name in present):
        untyped: Any = sa.select(*(sa.column(column.name) for column in table.c)).select_from(table)
        for row in connection.execute(untyped.execution_options(yield_per=_ROWS_PER_FETCH)):
            for column, value in zip(table.c, row, strict=True):
                if not _is_sound(column, value):
                    place = " and ".join(f"{key.name} = {row._mapping[key.name]!r}" for key in table.primary_key)
                    return f"in the row of {table.name} with {place}, {column.name} is {value!r:.{_CHARACTERS_SHOWN}}"
    return None
