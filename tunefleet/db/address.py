"""Parses a store's address, and keeps its password out of every message."""

from __future__ import annotations

import importlib.resources
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, urlencode, urlsplit

import sqlalchemy as sa

from tunefleet.errors import BadInput

VARIABLE = "TUNEFLEET_STORE"
# `tunefleet submit` ships the store's address to the cluster as a file in a package of this name.
# Given as an address, this name means "read that file".
SHIPPED_PACKAGE = "tunefleet_submitted_store"
_DEFAULT_PORT = 5432
_SEVERAL_HOSTS = re.compile(
    r"(?P<start>postgres[\w+]*://([^@/]*@)?)(?P<hosts>[^@/?]*,[^@/?]*)(?P<database>/[^@?]*)?(\?(?P<query>[^@]*))?"
)


@dataclass(frozen=True)
class Address:
    """Where a store is. As a string it has no password, so it is safe to print."""

    url: sa.URL = field(repr=False)
    path: Path | None  # the SQLite file; None for PostgreSQL

    @classmethod
    def parse(cls, given: str | os.PathLike[str] | None) -> Address:
        """Reads a path or a URL. The default is TUNEFLEET_STORE, or else a file in the user's data folder."""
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
                if not url.drivername.startswith("postgresql+"):
                    url = url.set(drivername="postgresql+psycopg")
                return cls(url, path=None)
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
        shown = self.url.set(drivername="postgresql", query={})
        if len(self.hosts) == 1:
            return shown.render_as_string(hide_password=True)
        user = sa.URL.create("postgresql", shown.username, shown.password).render_as_string(hide_password=True)
        return f"{user}{','.join(self.hosts)}/{shown.database or ''}"

    @property
    def hosts(self) -> list[str]:
        """The servers of a PostgreSQL store. Where the URL lists several, each has the port that goes with it."""
        query = self.url.normalized_query
        hosts = ",".join(query.get("host", [self.url.host or ""])).split(",")
        ports = ",".join(query.get("port", [])).split(",")
        if len(ports) != len(hosts) or not all(ports):
            return hosts
        return [
            f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in zip(hosts, ports, strict=True)
        ]

    @property
    def with_password(self) -> str:
        return str(self.path) if self.path else self.url.render_as_string(hide_password=False)

    def scrub(self, text: str) -> str:
        """Hides the password wherever it appears in a text, such as a database driver's error."""
        in_query = [value for name, value in self.url.query.items() if "password" in name]
        for secret in (self.url.password, *in_query):
            if secret:
                text = text.replace(str(secret), "***").replace(quote(str(secret), safe=""), "***")
        return text


def _with_hosts_in_query(text: str) -> str:
    """libpq's ``//a:1,b:2/db`` in the form that SQLAlchemy reads: ``///db?host=a,b&port=1,2``."""
    parts = _SEVERAL_HOSTS.fullmatch(text)
    if parts is None or ":" not in parts["hosts"]:  # Without ports it is read as it is, so ?port= and PGPORT apply.
        return text
    hosts = [urlsplit(f"//{each}") for each in parts["hosts"].split(",")]
    names = ",".join(unquote(host.hostname or "") for host in hosts)
    ports = ",".join(str(host.port or _DEFAULT_PORT) for host in hosts)
    query = "&".join(filter(None, [urlencode({"host": names, "port": ports}), parts["query"]]))
    return f"{parts['start']}{parts['database'] or '/'}?{query}"


def _parse_url(text: str) -> sa.URL:
    hint = "Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any @ or / in the password as %40 or %2F."
    try:
        url = sa.make_url(_with_hosts_in_query(text))
    except (sa.exc.ArgumentError, ValueError):
        raise BadInput(f"the store's URL can't be read. {hint}") from None
    # An unescaped @ or / in a password leaves part of it in the host or the database name, which get printed.
    if url.get_backend_name() != "sqlite" and "@" in f"{url.host}{url.database}":
        raise BadInput(f"the store's URL can't be read. {hint}")
    return url
