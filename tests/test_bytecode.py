"""Libraries with no .pyc files are compiled once for all of a worker's processes."""

import os
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

from tunefleet.workers.supervision.forkserver import ForkServer

NO_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "1"}
PRELUDE = """
import os, sys, time
from tunefleet.workers.tasks import bytecode

compiled = []
stock = bytecode._stock_source_to_code
bytecode._stock_source_to_code = lambda loader, data, path, **k: compiled.append(os.path.basename(path)) or stock(loader, data, path, **k)

def in_a_fork(work):
    if os.fork() == 0:
        compiled.clear()
        work()
        sys.stdout.flush()
        os._exit(0)
    os.wait()
"""


@pytest.fixture
def library(tmp_path):
    folder = tmp_path / "site-packages/library"
    (folder / "inner").mkdir(parents=True)
    files = {"__init__.py": "", "one.py": "VALUE = 1", "broken.py": "def (", "inner/__init__.py": "VALUE = 2"}
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def run(script, library):
    env = {**os.environ, "PYTHONPATH": str(library.parent), **NO_BYTECODE}
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and not done.stderr, done.stderr
    assert not list(library.rglob("*.pyc"))
    return done.stdout.splitlines()


def test_a_later_child_compiles_only_what_has_changed(library):
    script = f"""
        bytecode.share(["library"], spare_cores=0)
        def work():
            import library.one, library.inner
            print(library.one.VALUE, library.inner.VALUE, compiled)
        in_a_fork(work)
        in_a_fork(work)
        open({str(library / "one.py")!r}, "w").write("VALUE = 7")
        in_a_fork(work)
    """
    assert run(script, library) == ["1 2 ['__init__.py', 'one.py', '__init__.py']", "1 2 []", "7 2 ['one.py']"]


def test_helpers_compile_the_files_around_an_import_and_leave_errors_to_it(library):
    script = """
        add, (heard, told) = bytecode._Records.add, os.pipe()
        bytecode._Records.add = lambda self, key, code: (add(self, key, code), os.write(told, f"{code.co_filename}\\n".encode()))
        bytecode.share(["library"], spare_cores=2)
        import library
        wanted, lines = {library.__path__[0] + name for name in ("/one.py", "/inner/__init__.py")}, os.fdopen(heard)
        while wanted:
            wanted.discard(lines.readline().strip())
        compiled.clear()
        import library.one, library.inner
        print(library.one.VALUE, library.inner.VALUE, compiled)
        try:
            import library.broken
        except SyntaxError as error:
            print(os.path.basename(error.filename))
    """
    assert run(script, library) == ["1 2 []", "broken.py"]


def test_helpers_do_not_hide_that_their_fork_server_has_died(library):
    server = ForkServer(["library"], verbose=False, environment={"PYTHONPATH": str(library.parent), **NO_BYTECODE})
    (ours, childs), (lifeline, our_lifeline) = socket.socketpair(), os.pipe()
    try:
        assert server.fork([childs.fileno(), lifeline, 2])  # This child keeps the helpers' pipes open.
        os.kill(server._process.pid, signal.SIGKILL)
        server._socket.settimeout(30)
        assert server._socket.recv(1) == b""
    finally:
        server.close()
        for end in (ours.detach(), childs.detach(), lifeline, our_lifeline):
            os.close(end)


def test_a_record_that_a_full_disk_has_cut_short_is_not_used():
    from tunefleet.workers.tasks.bytecode import _Records

    records = _Records()
    with records._file as file:
        records.add(b"a" * 16, compile("A = 1", "a.py", "exec"))
        file.truncate(file.tell() - 5)
        records.add(b"b" * 16, compile("B = 2", "b.py", "exec"))
        assert records.get(b"a" * 16) is None and records.get(b"b" * 16) is None
