"""Starts the tests' Python processes without repeating their imports, which take longer than most tests do.

A *template* is a process that has done the imports and nothing else. Each request forks it, and the fork takes on the
request's arguments, folder, environment and files. So a command still has a process of its own, from its first line to
its exit code. Imports read the environment, so each environment has its own template.

Where the start itself is what a test proves, mark it ``cold_start``. ``pytest --cold-start`` does that for every test.
Where each of a test's workers would spend seconds on a late import, mark it as in ``warm_imports("torch._dynamo")``.
"""

import contextlib
import fcntl
import gc
import hashlib
import importlib
import json
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import types
from pathlib import Path

FOLDER_VARIABLE = "WARM_START_FOLDER"  # where the templates' sockets are. Without it, every start is cold.
EXTRA_VARIABLE = "WARM_START_EXTRA"  # more modules for a template with torch to import, between spaces
# These are read when they are used, and not on import, so requests that differ in them can share a template.
_READ_LATER = (
    "PYTEST_",
    "SIMULATED_",
    "TILELANG_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TUNEFLEET_DEVICE",
    "TUNEFLEET_LOCK_DIR",
    "TUNEFLEET_STORE",
    "TUNEFLEET_WEBHOOK",
)
# Among a template's imports, this stands for all that a command may load. The others are the names of libraries.
COMMANDS = "commands"
_DRIVER_PACKAGES = ("cli", "api", "db", "reports", "scheduler", "search_spaces")
_DRIVER_LIBRARIES = ("alembic.command", "sqlalchemy.dialects.postgresql", "sqlalchemy.dialects.sqlite", "psycopg")
_MAX_FILES = 16


@contextlib.contextmanager
def templates():
    """Allows warm starts, here and in this process's descendants. The templates end with the block, or with this process."""
    with tempfile.TemporaryDirectory(prefix="warm-") as folder:
        os.mkfifo(f"{folder}/lifeline")
        lifeline = os.open(f"{folder}/lifeline", os.O_RDWR)
        os.environ[FOLDER_VARIABLE] = folder
        try:
            yield
        finally:
            del os.environ[FOLDER_VARIABLE]
            os.close(lifeline)


def _read_by_imports(env):
    return {name: value for name, value in env.items() if not name.startswith(_READ_LATER)}


def _worth_a_template(env):
    """An environment that names the test's own folder will not be seen again."""
    return FOLDER_VARIABLE in env and not any(os.getcwd() in value for value in _read_by_imports(env).values())


def _connect(imports, env):
    """A connection to the template for these imports and this environment. The first to need it starts it."""
    folder, env = env[FOLDER_VARIABLE], _read_by_imports(env)
    path = os.path.join(folder, hashlib.sha256(json.dumps([imports, env], sort_keys=True).encode()).hexdigest()[:16])
    with open(f"{path}.log", "a") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        if not os.path.exists(path):
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(path)
                listener.listen()
                # The shell leaves at once, so that the template is no child of the process that is being tested.
                command = [sys.executable, "-P", __file__, str(listener.fileno()), *imports]
                subprocess.run(
                    ["sh", "-c", '"$@" &', "sh", *command],
                    pass_fds=[listener.fileno()],
                    stdout=log,
                    stderr=log,
                    cwd=folder,
                    env=env,
                    start_new_session=True,
                    check=True,
                )
        fcntl.flock(log, fcntl.LOCK_UN)  # Closing would not do, as the template has this file open too.
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    return connection, Path(f"{path}.log")


class _Process:
    """A fork of a template, in a session of its own. Holds its pid, and the connection on which its exit code comes."""

    def __init__(self, arguments, *, imports, env, files):
        """``files`` maps each file descriptor that it is to have to one of this process's."""
        connection, self._log = _connect(sorted(set(imports)), env)
        with connection:
            socket.send_fds(connection, [b"."], list(files.values()))
            connection.sendall(pickle.dumps((list(map(str, arguments)), os.getcwd(), dict(env), list(files))))
            self._answers = connection.makefile()
        self.pid = self._answer()

    def _answer(self):
        with contextlib.suppress(ConnectionError, ValueError):
            return int(self._answers.readline())
        raise RuntimeError(f"the template died:\n{self._log.read_text()}")

    def wait(self):
        with self._answers:
            return self._answer()


def python(*arguments, imports, env=None):
    """Like ``subprocess.run([sys.executable, *arguments], capture_output=True, text=True)``, with ``imports`` done.

    The arguments are ``-c CODE``, ``-m MODULE`` or a file, and then the program's own.
    """
    command, env = [sys.executable, *arguments], os.environ if env is None else env
    if not _worth_a_template(env):
        return subprocess.run(command, capture_output=True, text=True, env=env)
    if "torch" in imports:
        env = {**env, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}  # as in a fork server, whose template this then shares
    with open(os.devnull) as nothing, tempfile.TemporaryFile("a+") as out, tempfile.TemporaryFile("a+") as err:
        files = {0: nothing.fileno(), 1: out.fileno(), 2: err.fileno()}
        process = _Process(arguments, imports=imports, env=env, files=files)
        try:
            code = process.wait()
        except BaseException:  # such as the test's timeout
            os.kill(process.pid, signal.SIGKILL)
            raise
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(command, code, out.read(), err.read())


def _start_fork_server(command, **options):
    """Takes the place of ``subprocess.Popen`` where tunefleet starts its fork server."""
    if not _worth_a_template(options["env"]):
        return subprocess.Popen(command, **options)
    _python, *arguments = command
    _flag, _c, _code, _package, _control, _lifeline, *preload = arguments
    with open(os.devnull, "r+") as nothing:
        streams = enumerate(options[name] for name in ("stdin", "stdout", "stderr"))
        files = {number: nothing.fileno() if fd == subprocess.DEVNULL else fd for number, fd in streams}
        files.update({fd: fd for fd in options["pass_fds"]})
        if "torch" in preload:  # It imports NumPy anyway, so one template serves for both.
            preload = [name for name in preload if name != "numpy"]
        return _Process(arguments, imports=preload, env=options["env"], files=files)


def warm_fork_servers():
    """Has the jobs of this process fork their fork servers from templates too."""
    from tunefleet.workers.supervision import forkserver

    forkserver.subprocess = types.SimpleNamespace(**{**vars(subprocess), "Popen": _start_fork_server})


# The rest runs in a template and its forks.


def _import(imports):
    if COMMANDS in imports:
        root = Path(importlib.import_module("tunefleet").__file__).parent
        for package in _DRIVER_PACKAGES:
            for file in sorted((root / package).glob("[!_]*.py")):
                importlib.import_module(f"tunefleet.{package}.{file.stem}")
        for name in [*_DRIVER_LIBRARIES, *(name for name in imports if name != COMMANDS)]:
            importlib.import_module(name)
    else:
        from tunefleet.workers.tasks import fork_loop

        fork_loop._preload(imports)
        if "torch" in imports:  # It imports SymPy at the first backward pass.
            for name in ["sympy", *os.environ.get(EXTRA_VARIABLE, "").split()]:
                importlib.import_module(name)
        importlib.import_module("tunefleet.workers.tasks.main")
    warm_fork_servers()


def _serve(listener):
    """Returns only in a fork, with that fork's request and files."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the forks that have ended need no wait
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            break
        connection.close()
    # This first fork only waits for the second, since nothing but a parent can learn an exit code.
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, fds, _, _ = socket.recv_fds(connection, 1, _MAX_FILES)
    with connection.makefile("rb") as stream:
        request = pickle.load(stream)
    if (pid := os.fork()) == 0:
        os.setsid()
        connection.sendall(b"%d\n" % os.getpid())
        connection.close()
        return request, fds
    try:
        for fd in fds:
            os.close(fd)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _take_files(fds, numbers):
    clear_of_numbers = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(numbers) + 1) for fd in fds]
    for fd in fds:
        os.close(fd)
    for fd, number in zip(clear_of_numbers, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)


def _run(arguments):
    """Does what Python does with its command line."""
    safe_path = arguments[0] == "-P"
    first, *rest = arguments[safe_path:]
    if not safe_path:
        sys.path.insert(0, {"-c": "", "-m": os.getcwd()}.get(first, os.path.dirname(os.path.abspath(first))))
    if first == "-c":
        sys.argv = ["-c", *rest[1:]]
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    elif first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")


def _be_template():
    listener, imports = socket.socket(fileno=int(sys.argv[1])), sys.argv[2:]
    lifeline = os.open("lifeline", os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(lifeline, True)
    subprocess.Popen(["sh", "-c", "read _; kill -9 0"], stdin=lifeline)
    os.close(lifeline)
    # A shell starts its background jobs with these signals ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    gc.disable()
    _import(imports)
    gc.freeze()
    gc.enable()
    sys.stdout.flush()

    (arguments, folder, env, numbers), fds = _serve(listener)
    _take_files(fds, numbers)
    os.chdir(folder)
    # The template lacks only these. What its imports have added to the environment stays.
    os.environ.update({name: value for name, value in env.items() if name.startswith(_READ_LATER)})
    _run(arguments)


if __name__ == "__main__":
    _be_template()
