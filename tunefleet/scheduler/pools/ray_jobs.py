"""Runs a tunefleet command on a cluster's head, through Ray's Jobs API."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunefleet.db.address import SHIPPED_PACKAGE, VARIABLE, Address
from tunefleet.errors import BadInput, Unavailable

_POLL_S = 0.5
_MAX_OUTAGE_S = 120.0  # how long the head may be unreachable before the job is no longer followed
_MAX_CAUSE_LENGTH = 400
_MAX_UPLOAD_BYTES = 100 << 20
# As in a shell, a process that a signal ended exits with 128 plus the signal's number.
_SIGNAL_EXIT_BASE = 128
_STOPPED_EXIT_CODE = 143  # SIGTERM


@contextlib.contextmanager
def _runtime_env(folder: Path, store: Address | None, packages: Sequence[Path]) -> Iterator[dict[str, Any]]:
    """Ray's runtime environment for a job: the folder and the packages to ship, and the store's address."""
    # Ray kills a stopped job after 3 s. This one may need longer, to write its last results to a distant database.
    environment: dict[str, Any] = {"working_dir": str(folder), "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "30"}}
    with tempfile.TemporaryDirectory() as staging:
        if store is not None:
            # The address may hold a password, and Ray logs a job's variables and its command line.
            # So the address travels in a file, and the variable only says where that is.
            package = Path(staging, SHIPPED_PACKAGE)
            package.mkdir()
            (package / "address").write_text(store.with_password)
            environment["py_modules"] = [str(package)]
            environment["env_vars"][VARIABLE] = SHIPPED_PACKAGE
        if packages:
            environment.setdefault("py_modules", []).extend(map(str, packages))
        yield environment


def _check_size(folder: Path) -> None:
    """Ray would pack and send the whole folder, and then answer with a bare 413."""
    from ray._private import ray_constants
    from ray._private.runtime_env.packaging import _dir_travel, _get_excludes

    sizes: collections.Counter[str] = collections.Counter()  # of what lies directly in the folder

    def add(path: Path) -> None:
        if path.is_file():
            sizes[path.relative_to(folder).parts[0]] += path.stat().st_size
            if sizes.total() > _MAX_UPLOAD_BYTES:
                largest = ", ".join(f"{name} ({size >> 20} MiB)" for name, size in sizes.most_common(3) if size >> 20)
                raise BadInput(
                    f"the working folder {folder} is over the {_MAX_UPLOAD_BYTES >> 20} MiB that Ray takes with a job. "
                    f"It has at least: {largest or 'many small files'}. "
                    "List what the job does not need in a .rayignore file there, or give a smaller --working-dir."
                )

    always_left_out = _get_excludes(folder, ray_constants.get_runtime_env_default_excludes())
    heeds_git = os.environ.get(ray_constants.RAY_RUNTIME_ENV_IGNORE_GITIGNORE) != "1"
    _dir_travel(folder, [always_left_out], add, include_gitignore=heeds_git)


def submit(
    address: str,
    arguments: Sequence[str],
    folder: Path,
    store: Address | None,
    log: Callable[[str], None],
    *,
    variables: Mapping[str, str],
    packages: Sequence[Path] = (),
) -> int:
    """Follows the job's log, and returns its exit code. An interrupt stops the job, which keeps its results."""
    from ray.job_submission import JobSubmissionClient

    logging.getLogger("ray").setLevel(logging.ERROR)
    logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
    _check_size(folder.resolve())
    # These are unset for now, because Ray's client lets them override the address that it is given.
    withheld = {name: os.environ.pop(name) for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS") if name in os.environ}
    try:
        client = JobSubmissionClient(address)
        with _runtime_env(folder, store, packages) as environment:
            environment["env_vars"].update(variables)
            job = client.submit_job(
                entrypoint=shlex.join(["python", "-m", "tunefleet", *arguments]), runtime_env=environment
            )
    except Exception as error:
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        raise Unavailable(f"can't submit a job to {address}: {cause}") from None
    finally:
        os.environ.update(withheld)
    log(f"Submitted {job} to {address}.\n")
    follower = _Follower(client, job, log)
    try:
        return follower.until_end()
    except (KeyboardInterrupt, SystemExit):
        client.stop_job(job)
        follower.until_end()
        raise


class _Follower:
    """Passes a job's log on as it grows. It keeps its place, so it can go on after an interrupt."""

    def __init__(self, client: Any, job: str, log: Callable[[str], None]) -> None:
        self._client = client
        self._job = job
        self._log = log
        self._shown = 0  # characters of the log

    def until_end(self) -> int:
        """Returns the job's exit code."""
        heard_at = time.monotonic()
        while True:
            try:
                info = self._client.get_job_info(self._job)
                text = self._client.get_job_logs(self._job)
            except (OSError, RuntimeError) as error:
                if time.monotonic() - heard_at > _MAX_OUTAGE_S:
                    raise Unavailable(f"lost touch with {self._job}, which may still be running: {error}") from None
            else:
                heard_at = time.monotonic()
                self._log(text[self._shown :])
                self._shown = max(self._shown, len(text))
                if info.status.is_terminal():
                    return self._exit_code(info)
            time.sleep(_POLL_S)

    def _exit_code(self, info: Any) -> int:
        if info.status == "STOPPED":
            return _STOPPED_EXIT_CODE
        code = 0 if info.status == "SUCCEEDED" else info.driver_exit_code
        if code is None:
            raise Unavailable(f"{self._job} did not run: {info.message}")
        if code < 0:  # the number of a signal, negated
            return int(_SIGNAL_EXIT_BASE - code)
        return int(code)
