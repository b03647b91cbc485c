"""Where a store is. A password goes no further than the connection."""

from __future__ import annotations

import importlib.resources
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import sqlalchemy as sa

from tunefleet.errors import BadInput

VARIABLE = "TUNEFLEET_STORE"
# Stands for the address that `tunefleet submit` has shipped with the job, in a package of this name.
SHIPPED_PACKAGE = "tunefleet_submitted_store"


@dataclass(frozen=True)
class Address:
    url: sa.URL = field(repr=False)
    path: Path | None  # for SQLite

    @classmethod
    def parse(cls, given: str | os.PathLike[str] | None) -> Address:
        text = os.fspath(given) if given else os.environ.get(VARIABLE)
        if text == SHIPPED_PACKAGE:
            text = (importlib.resources.files(SHIPPED_PACKAGE) / "address").read_text()
        if not text:
            import platformdirs

            text = str(platformdirs.user_data_path("tunefleet") / "store.db")
        if re.match(r"postgres(ql)?(\+\w+)?:(?!//)|(host|dbname|user|password)=", text):
            raise BadInput("a PostgreSQL store is written postgresql://USER:PASSWORD@HOST:PORT/DATABASE")
        if "://" in text:
            url = _parse_url(text)
            if url.get_backend_name() in ("postgres", "postgresql"):
                return cls(url if "+" in url.drivername[10:] else url.set(drivername="postgresql+psycopg"), None)
            if url.get_backend_name() != "sqlite":
                raise BadInput(f"a store is a SQLite path or a postgresql:// URL, not {url.get_backend_name()}://")
            text = url.database or ":memory:"
        if text == ":memory:":
            raise BadInput("a store in memory would lose every result: give --store a path")
        path = Path(text).expanduser().absolute()
        return cls(sa.URL.create("sqlite", database=str(path)), path)

    def __str__(self) -> str:
        if self.path is not None:
            return str(self.path)
        return self.url.set(drivername="postgresql", query={}).render_as_string(hide_password=True)

    @property
    def with_password(self) -> str:
        return str(self.path) if self.path else self.url.render_as_string(hide_password=False)

    def scrub(self, text: str) -> str:
        for secret in (self.url.password, *(v for name, v in self.url.query.items() if "password" in name)):
            if secret:
                text = text.replace(str(secret), "***").replace(quote(str(secret), safe=""), "***")
        return text


def _parse_url(text: str) -> sa.URL:
    hint = "Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any @ or / in the password as %40 or %2F."
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise BadInput(f"the store's URL can't be read. {hint}") from None
    if url.get_backend_name() != "sqlite" and "@" in f"{url.host}{url.database}":  # That is the rest of a password.
        raise BadInput(f"the store's URL can't be read. {hint}")
    return url
