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


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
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


def _check_reachable(address: str) -> None:
    """Ray itself would retry for minutes."""
    if address.startswith(("http://", "https://")):
        raise BadInput(
            f"{address} is a dashboard's address: use `tunefleet submit`, or give --ray the head's HOST:PORT"
        )
    if address == "auto":
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not host or not port.isdigit() or int(port) > 65535:
        raise BadInput(
            f"--ray takes HOST:PORT, auto (the cluster of this node) or local (a private one), not {address!r}"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise Unavailable(f"no Ray cluster answers at {address}: {error.strerror or error}") from None


def _init(**settings: Any) -> None:
    import ray

    try:
        with contextlib.redirect_stdout(sys.stderr):
            ray.init(logging_level=logging.ERROR, **settings)
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise Unavailable(f"can't use the Ray cluster at {settings['address']}: {cause}") from None


@contextlib.contextmanager
def connected(address: str, verbose: bool) -> Iterator[dict[str, str]]:
    """Yields the variables that workers must set. A connection that the caller already has is used and left open."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield {}
        return
    with contextlib.ExitStack() as stack:
        restored = {}
        if address == "local":
            restored = {"HOME": os.path.expanduser("~")}
            _start_private_head(stack, verbose)
        else:
            _check_reachable(address)
            _init(address=address, log_to_driver=verbose)
        stack.callback(sys.modules["ray"].shutdown)
        yield restored


def _start_private_head(stack: contextlib.ExitStack, verbose: bool) -> None:
    # A head asks cloud metadata addresses where it runs, even with usage statistics off, unless it finds this file.
    home = stack.enter_context(tempfile.TemporaryDirectory(prefix="tunefleet-ray-"))
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # The second means: loopback.
    stack.enter_context(
        _environment({**quiet, "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)})
    )
    from ray._private import ray_constants

    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False  # In case Ray was imported before the variable was set.
    with _environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
        _init(address="local", include_dashboard=False, log_to_driver=verbose, object_store_memory=256 << 20)
