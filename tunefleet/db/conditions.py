"""SQL conditions that let a query read the rows of its answer, and not the whole store."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.model import Key

_LARGEST_PLAIN_FLOAT = 10**15  # JSON writes a much larger one with an exponent.


@functools.lru_cache(maxsize=65536)
def text_digest(text: str) -> str:
    """A short hash of a key's or config's text, which the store indexes in place of the text."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def is_among(column: Any, values: Iterable[int] | Iterable[str]) -> sa.ColumnElement[bool]:
    """For ids and digests. They are written into the statement, since databases limit the number of its parameters."""
    return column.in_(sa.bindparam(None, list(values), expanding=True, literal_execute=True))


def is_of_keys(table: sa.FromClause, keys: Iterable[Key]) -> sa.ColumnElement[bool]:
    return is_among(table.c.key_digest, {text_digest(key.text) for key in keys})


def is_of_kernel(table: sa.FromClause, kernel: str) -> sa.ColumnElement[bool]:
    """Unlike a join, this leads the database to the indexes that start with a version's id."""
    version = t.versions.alias()
    return table.c.version_id.in_(sa.select(version.c.id).where(version.c.kernel == kernel))


def may_have(wanted: Mapping[str, Any], *columns: Any) -> sa.ColumnElement[bool]:
    """A sieve for columns of canonical JSON. It passes every row that has each wanted field in one of them.

    It looks only at whole numbers, and passes some other rows too, so ``has_fields`` must judge what is left.
    """
    conditions = []
    for name, value in wanted.items():
        if type(value) is int and 0 < abs(value) < _LARGEST_PLAIN_FLOAT:
            # The text "256" matches the number too.
            spellings = (f"{json.dumps(name)}:{value}", f'{json.dumps(name)}:"{value}"')
            conditions.append(sa.or_(*(each.contains(text, autoescape=True) for each in columns for text in spellings)))
    return sa.and_(sa.true(), *conditions)
