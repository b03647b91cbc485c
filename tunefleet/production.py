"""``tunefleet.use``: has this process run its kernels with the configs of some tables."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from tunefleet.backends import interception, registry
from tunefleet.errors import BadInput, suggest
from tunefleet.model import MATCHES, arch_of
from tunefleet.runtime.switches import is_on

if TYPE_CHECKING:
    from tunefleet.runtime.lookup import Section

Source = str | os.PathLike[str]
_SQLITE_HEADER = b"SQLite format 3"


def _table_bytes(source: str) -> bytes | None:
    """None if the source is a store and not a table."""
    if "://" in source:
        return None
    try:
        with open(os.path.expanduser(source), "rb") as file:
            if file.seekable():  # A store may be too large to read, and a table to copy.
                is_store = os.pread(file.fileno(), len(_SQLITE_HEADER), 0) == _SQLITE_HEADER
                return None if is_store else file.read()
            return file.read()
    except OSError as error:
        raise BadInput(f"can't read the table {source}: {error.strerror}") from None


def read_sections(sources: Sequence[Source], tag: str) -> list[Section]:
    from tunefleet.runtime import table

    sections = []
    for source in [os.fspath(each) for each in sources]:
        content = _table_bytes(source)
        if content is None:
            from tunefleet.api import exporting  # Only a store needs more than the standard library.

            sections += exporting.read_sections(source, tag)
        else:
            sections += table.loads(content, source)
    return sections


def use(
    *sources: Source | None,
    misses: Source | None = None,
    allow_stale: bool = False,
    device: str | None = None,
    tag: str = "default",
    strict: bool = False,
    exact_only: bool = False,
) -> None:
    """Makes tunables and autotuned kernels in this process run with tuned configs. A later call replaces this one.

    Args:
        sources: tables from ``tunefleet export``, or in development a store's path or URL. None turns serving off.
            Whatever their order, the entries that fit the running code and toolchain are served.
        misses: a JSON Lines file in which to count the keys that were not tuned.
        allow_stale: also use entries for a kernel or a compiler that has changed since.
        device: answer as for this device model or architecture, rather than for the tensors' own.
        tag: which of a store's tags to read.
        strict: raise ``NoAnswer`` for a call that the tables can't answer, instead of falling back.
        exact_only: serve only the keys that were tuned on this device model.
    """
    from tunefleet.runtime.server import Server

    given = [source for source in sources if source is not None]
    if not all(isinstance(source, str | os.PathLike) for source in given):
        raise BadInput("tunefleet.use takes paths, each as an argument of its own")
    if strict and not given and not misses:
        raise BadInput("tunefleet.use was given strict=True and no table")
    server = None
    if given or misses:
        server = Server(
            functools.partial(read_sections, given, tag),
            misses=os.fspath(misses) if misses else None,
            allow_stale=allow_stale,
            device=device,
            strict=strict,
            exact_only=exact_only,
        )
        targets = [section.target for sections in server.tables().values() for section in sections]
        if device and not arch_of(device) and not any(target.matches(device) for target in targets):
            raise BadInput(f"the device {device} is unknown. {suggest(device, [target.device for target in targets])}")
        registry.route_calls()
    old = interception.server
    interception.set_server(server)
    for backend in registry.imported():
        backend.on_new_server(old)


def stats() -> dict[str, int]:
    """How many distinct keys this process has answered in each way, since the last ``use``.

    The ways are ``exact``, ``nearest``, ``other-device``, ``default`` and ``stale``.
    """
    server = interception.server
    return dict.fromkeys(MATCHES, 0) if server is None else server.stats()


def _sources_in_environment() -> list[str]:
    text = os.environ.get("TUNEFLEET_TABLES") or "[]"
    try:
        several = json.loads(text)
    except ValueError:
        several = None
    if not isinstance(several, list) or not all(isinstance(each, str) for each in several):
        raise BadInput(f'TUNEFLEET_TABLES must be a JSON list of paths, such as ["old.json", "new.json"], not {text}')
    sources = list(filter(None, [os.environ.get("TUNEFLEET_TABLE"), *several]))
    if not sources and is_on("TUNEFLEET_STRICT"):
        raise BadInput("TUNEFLEET_STRICT is set, and neither TUNEFLEET_TABLE nor TUNEFLEET_TABLES names a table")
    # The program may change its folder before they are read.
    return [source if "://" in source else os.path.abspath(os.path.expanduser(source)) for source in sources]


def _fail(error: BadInput) -> NoReturn:
    raise error


def use_environment() -> None:
    """Serves the tables that the environment names. They are read at the first kernel call, not on import."""
    try:
        sources = _sources_in_environment()
    except BadInput as error:
        load: Callable[[], list[Section]] = functools.partial(_fail, error)
    else:
        if not sources:
            return
        load = functools.partial(read_sections, sources, "default")
    from tunefleet.runtime.server import Server

    server = Server(load, strict=is_on("TUNEFLEET_STRICT"), exact_only=is_on("TUNEFLEET_EXACT_ONLY"))
    interception.set_server(server)
    registry.route_calls()
