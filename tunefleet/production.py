"""``tunefleet.use``: has this process run its kernels with the configs of some tables."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tunefleet.backends import interception, registry
from tunefleet.errors import BadInput, suggest
from tunefleet.model import arch_of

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
            start = file.read(len(_SQLITE_HEADER))
            return None if start == _SQLITE_HEADER else start + file.read()
    except OSError as error:
        raise BadInput(f"can't read the table {source}: {error.strerror}") from None


def _read(sources: Sequence[Source], tag: str) -> list[Section]:
    from tunefleet.runtime import table

    sections = []
    for source in [os.fspath(each) for each in sources]:
        content = _table_bytes(source)
        if content is None:
            from tunefleet.api.exporting import read_sections  # Only a store needs more than the standard library.

            sections += read_sections(source, tag)
        else:
            sections += table.loads(content, source)
    return sections


def use(
    *sources: Source | None,
    misses: Source | None = None,
    allow_stale: bool = False,
    device: str | None = None,
    tag: str = "default",
) -> None:
    """Makes tunables and autotuned kernels in this process run with tuned configs. A later call replaces this one.

    Args:
        sources: tables from ``tunefleet export``, or in development a store's path or URL. None turns serving off.
        misses: a JSON Lines file in which to count the keys that were not tuned.
        allow_stale: also use entries for a kernel or a compiler that has changed since.
        device: answer as for this device model or architecture, rather than for the tensors' own.
        tag: which of a store's tags to read.
    """
    from tunefleet.runtime.server import Server

    given = [source for source in sources if source is not None]
    if not all(isinstance(source, str | os.PathLike) for source in given):
        raise BadInput("tunefleet.use takes paths, each as an argument of its own")
    server = None
    if given or misses:
        server = Server(
            functools.partial(_read, given, tag),
            misses=os.fspath(misses) if misses else None,
            allow_stale=allow_stale,
            device=device,
        )
        targets = [section.target for sections in server.tables().values() for section in sections]
        if device and not arch_of(device) and not any(target.matches(device) for target in targets):
            raise BadInput(f"the device {device} is unknown. {suggest(device, [target.device for target in targets])}")
        registry.route_calls()
    interception.set_server(server)


def use_environment() -> None:
    """Serves ``TUNEFLEET_TABLE``. It is read at the first kernel call, so a bad one stops only what needs it."""
    if path := os.environ.get("TUNEFLEET_TABLE"):
        from tunefleet.runtime.server import Server

        source = path if "://" in path else os.path.abspath(path)  # The program may change its folder meanwhile.
        interception.set_server(Server(functools.partial(_read, [source], "default")))
        registry.route_calls()
