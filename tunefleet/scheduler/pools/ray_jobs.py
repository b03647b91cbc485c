"""Runs a tunefleet command on a cluster's head, through Ray's Jobs API."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tunefleet.db.address import SHIPPED_PACKAGE, VARIABLE, Address
from tunefleet.errors import Unavailable

_POLL_S = 0.5
_OUTAGE_S = 120.0


@contextlib.contextmanager
def _runtime_env(folder: Path, store: Address | None) -> Iterator[dict[str, Any]]:
    # Ray allows a stopped job 3 s. Ours may need longer, to write its last results to a distant database.
    environment: dict[str, Any] = {"working_dir": str(folder), "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "30"}}
    with tempfile.TemporaryDirectory() as staging:
        if store is not None:
            # Ray logs a job's variables as it does its command line. It doesn't log the files that it ships.
            package = Path(staging, SHIPPED_PACKAGE)
            package.mkdir()
            (package / "address").write_text(store.with_password)
            environment["py_modules"] = [str(package)]
            environment["env_vars"][VARIABLE] = SHIPPED_PACKAGE
        yield environment


def submit(
    address: str, arguments: Sequence[str], folder: Path, store: Address | None, log: Callable[[str], None]
) -> int:
    """Follows the job's log, and returns its exit code. An interrupt stops the job, which keeps its results."""
    from ray.job_submission import JobSubmissionClient

    logging.getLogger("ray").setLevel(logging.ERROR)
    logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
    # Ray's client lets these override the address that it is given.
    withheld = {name: os.environ.pop(name) for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS") if name in os.environ}
    try:
        client = JobSubmissionClient(address)
        with _runtime_env(folder, store) as environment:
            job = client.submit_job(
                entrypoint=shlex.join(["python", "-m", "tunefleet", *arguments]), runtime_env=environment
            )
    except Exception as error:
        raise Unavailable(f"can't submit a job to {address}: {' '.join(str(error).split())[:400]}") from None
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
    def __init__(self, client: Any, job: str, log: Callable[[str], None]) -> None:
        self._client, self._job, self._log = client, job, log
        self._shown = 0

    def until_end(self) -> int:
        heard_at = time.monotonic()
        while True:
            try:
                info, text = self._client.get_job_info(self._job), self._client.get_job_logs(self._job)
            except (OSError, RuntimeError) as error:
                if time.monotonic() - heard_at > _OUTAGE_S:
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
            return 143
        code = 0 if info.status == "SUCCEEDED" else info.driver_exit_code
        if code is None:
            raise Unavailable(f"{self._job} did not run: {info.message}")
        return int(code if code >= 0 else 128 - code)
