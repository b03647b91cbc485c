"""A real PgBouncer in transaction mode, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from servers import free_port, wait_until


class PgBouncer:
    """Pools every database of one server. Clients take the server's connections in turn, so none keeps a session."""

    def __init__(self, postgres, pool_size):
        self._postgres, self._pool_size = postgres, pool_size

    def __enter__(self):
        program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
        if program is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("PgBouncer is not installed")
        self._folder, self.port = Path(tempfile.mkdtemp(prefix="tunefleet-pgbouncer-")), free_port()
        (self._folder / "users").write_text(f'"tuner" "{self._postgres.password}"\n')
        (self._folder / "pgbouncer.ini").write_text(f"""
[databases]
* = host=127.0.0.1 port={self._postgres.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {self.port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
pool_mode = transaction
default_pool_size = {self._pool_size}
server_round_robin = 1
""")
        user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        if user:
            for path in (self._folder, *self._folder.iterdir()):
                shutil.chown(path, user)
        self._process = subprocess.Popen([program, "-q", "pgbouncer.ini"], cwd=self._folder, user=user)
        wait_until(self._listens)
        return self

    def _listens(self):
        assert self._process.poll() is None, "PgBouncer has ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def url(self, direct_url):
        return direct_url.replace(f":{self._postgres.port}/", f":{self.port}/")

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)
