"""Joins a Ray cluster, or starts a private one on this host."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tunefleet.errors import BadInput, Unavailable

_CONNECT_TIMEOUT_S = 10
_MAX_PORT = 65535
_MAX_CAUSE_LENGTH = 400
_PRIVATE_OBJECT_STORE_BYTES = 256 << 20


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the length of a block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def check_reachable(address: str) -> None:
    """Fails at once on a wrong address, which Ray itself would retry for minutes."""
    if address.startswith(("http://", "https://")):
        raise BadInput(
            f"{address} is a dashboard's address: use `tunefleet submit`, or give --ray the head's HOST:PORT"
        )
    if address in ("auto", "local"):
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not host or not port.isdigit() or int(port) > _MAX_PORT:
        raise BadInput(
            f"--ray takes HOST:PORT, auto (the cluster of this node) or local (a private one), not {address!r}"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=_CONNECT_TIMEOUT_S).close()
    except OSError as error:
        raise Unavailable(f"no Ray cluster answers at {address}: {error.strerror or error}") from None


def _init(**settings: Any) -> None:
    import ray

    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is kept for the command's result.
            ray.init(logging_level=logging.ERROR, **settings)
    except Exception as error:
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        raise Unavailable(f"can't use the Ray cluster at {settings['address']}: {cause}") from None


@contextlib.contextmanager
def connected(address: str, verbose: bool) -> Iterator[dict[str, str]]:
    """Yields the variables that workers must set. A connection that the caller already has is used and left open."""
    if is_connected():
        yield {}
        return
    with contextlib.ExitStack() as stack:
        worker_variables = {}
        if address == "local":
            # A private head runs with a temporary HOME, but its workers need the real one.
            worker_variables = {"HOME": os.path.expanduser("~")}
            _start_private_head(stack, verbose)
        else:
            _init(address=address, log_to_driver=verbose)
        stack.callback(sys.modules["ray"].shutdown)
        yield worker_variables


def _start_private_head(stack: contextlib.ExitStack, verbose: bool) -> None:
    """Starts a one-node cluster that listens on loopback only. ``stack`` undoes the settings that this needs."""
    # A head probes cloud metadata addresses to learn where it runs, even with usage statistics off, unless its home
    # folder has this file. So it gets a temporary home.
    home = stack.enter_context(tempfile.TemporaryDirectory(prefix="tunefleet-ray-"))
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on loopback.
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
    }
    stack.enter_context(_environment(variables))
    from ray._private import ray_constants

    # Ray reads the loopback variable into this constant when it is imported, which may have happened already.
    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False
    # PYTHONUSERBASE lets Ray's processes find packages that are installed under the real home.
    with _environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
        _init(
            address="local",
            include_dashboard=False,
            log_to_driver=verbose,
            object_store_memory=_PRIVATE_OBJECT_STORE_BYTES,
        )
