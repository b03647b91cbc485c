"""Serving never stops or corrupts a kernel that ran without it."""

import contextlib
import fcntl
import importlib
import os
import signal
import sqlite3
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from test_deploys import as_released
from workloads.library import OnCpu

import tunefleet
from tunefleet import caching, production
from tunefleet.backends import interception
from tunefleet.backends.triton import calls
from tunefleet.model import Config, Fields, Key, Target
from tunefleet.runtime import catalog, hardware, misses, server, table
from tunefleet.runtime.fingerprint import Walk, fingerprint
from tunefleet.runtime.keys import make_key, marks
from tunefleet.runtime.lookup import FAILED, Entry, Section

CPU = Target(hardware.cpu_model(), "cpu", Fields())
OWN_CHOICE = 1


@pytest.fixture(autouse=True)
def serving_off():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield
    tunefleet.use(None)


def body(ran, x, n, B):
    ran.append(B)
    if n < 0:
        raise KeyError("the kernel's own")


class Library:
    """Holds a new autotuned kernel, whose own tuner picks B=1."""

    def __init__(self, **options):
        configs = [triton.Config({"B": B}) for B in (1, 2, 3)]
        self.tuner = triton.autotune(configs, key=["n"], do_bench=lambda *_, **__: [1.0] * 3, **options)(OnCpu(body))

    def __call__(self, n, x=None):
        ran = []
        self.tuner[(1,)](ran, x, n)
        (only,) = ran
        return only

    def section(self, winners, x=None):
        """``winners`` has each size's slowdowns, by B."""
        entries = []
        for n, by_block in winners.items():
            call = calls.AutotunerCall(self.tuner, ([], x, n), {}, launch=None)
            slowdowns = {Config(triton.Config({"B": B}).all_kwargs()).text: value for B, value in by_block.items()}
            winner = Config.parse(min(slowdowns, key=slowdowns.get))
            entries.append(Entry.of(make_key(*call.key_parts()), winner, 1.0, True, slowdowns))
        return Section.of(call.kernel, fingerprint(*call.code), CPU, None, entries, {})


def serve(*sections, layout=str, **options):
    paths = [f"table{index}.json" for index in range(len(sections))]
    for path, section in zip(paths, sections, strict=True):
        Path(path).write_text(layout(table.dumps([section])))
    tunefleet.use(*paths, **options)


def unrelated():
    return Section.of("unrelated", "1:0", CPU, None, [], {})


class Strided:
    """Has what FlagGems' buffer has: a shape and strides of its own, and no `is_contiguous`."""

    def __init__(self, shape, strides):
        self.shape, self._strides, self.dtype, self.device = shape, strides, torch.float32, torch.device("cpu")

    def stride(self):
        return self._strides


def test_a_wrapped_tensor_is_keyed_as_a_tensor_and_served():
    base = torch.zeros(4, 8)
    for view in (base, base.T, base[:, :4], base[:, ::2], base[:1, :3], base[:0].T, base[0, 0], base[0].expand(3, 8)):
        assert make_key(dict(x=Strided(tuple(view.shape), view.stride()))) == make_key(dict(x=view))
    bytes_ = torch.zeros(8, dtype=torch.int8)
    one, other = (triton.reinterpret(bytes_, dtype) for dtype in (tl.float8e5, tl.float8e4nv))
    variants = [bytes_, one, other, Strided((8,), (1,)), Strided((8,), (-1,))]
    assert len({make_key(dict(x=x), {}) for x in variants}) == len({marks([x], {}, False) for x in variants}) == 5
    library = Library()
    serve(library.section({8: {2: 1}}, one))
    assert [library(8, x) for x in (one, one, other, bytes_)] == [2, 2, OWN_CHOICE, OWN_CHOICE]


class Hostile:
    def __getattr__(self, name):
        raise (AttributeError if name == "dtype" else RuntimeError)(name)  # Triton itself asks only for that.


def endless():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize("odd", [Hostile, endless, lambda: Strided((2, 2), (1,))])
def test_an_argument_that_has_no_key_gets_one_warning_and_leaves_other_calls_served(odd):
    library = Library()
    tunable = tunefleet.tunable([dict(B=2)], default=dict(B=1))(lambda x, *, config: config["B"])
    serve(library.section({8: {2: 1}}))
    with pytest.warns(UserWarning, match="where its lookup fails") as warned:
        assert [library(8), library(8, odd()), library(9, odd()), library(8)] == [2, OWN_CHOICE, OWN_CHOICE, 2]
        assert tunable(odd()) == tunable(odd()) == 1
    assert len(warned) == 2
    serve(library.section({8: {2: 1}}), strict=True)
    with pytest.raises(tunefleet.NoAnswer, match="its lookup failed"):
        library(8, odd())


def test_a_vanished_table_or_an_unreadable_source_stops_nothing_even_if_warnings_are_errors(monkeypatch, capsys):
    monkeypatch.setenv("TUNEFLEET_TABLE", "gone.json")
    production.use_environment()
    assert Library()(8) == Library()(9) == OWN_CHOICE
    assert capsys.readouterr().err.count("can't read the table") == 1
    library = Library()
    serve(library.section({8: {2: 1}}))
    monkeypatch.setattr(catalog, "Walk", lambda *roots: open("gone.py"))  # noqa: SIM115
    assert library(8) == OWN_CHOICE and "FileNotFoundError" in capsys.readouterr().err


@pytest.mark.parametrize("x", [None, "a key that no table has"])
def test_the_kernels_own_error_passes_through_and_it_runs_once(x):
    library = Library()
    serve(library.section({-1: {2: 1}}))
    for _ in range(2):  # The second call takes the shortcut.
        ran = []
        with pytest.raises(KeyError, match="the kernel's own"):
            library.tuner[(1,)](ran, x, -1)
        assert len(ran) == 1


def test_a_kernel_that_no_table_has_is_counted_and_under_strict_is_refused():
    library = Library()
    serve(unrelated(), misses="misses.jsonl")
    assert {library(n) for n in (8, 9, 8, 8)} == {OWN_CHOICE} and tunefleet.stats()["default"] == 2
    interception.server.misses.flush()
    assert [miss["count"] for miss in misses.read_misses("misses.jsonl")] == [3, 1]
    serve(unrelated(), strict=True)
    for _ in range(2):
        with pytest.raises(tunefleet.NoAnswer):
            library(8)


@pytest.mark.parametrize("layout", [str, as_released])
def test_a_librarys_config_stays_on_its_own_key_once_any_was_seen_to_depend_on_the_shape(layout):
    library = Library()
    passes, fails = {8: {2: 1, 3: 2}}, {16: {2: 1, 3: FAILED}}
    for sections in ([library.section(passes | fails)], [library.section(passes), library.section(fails)]):
        serve(*sections, layout=layout)
        assert [library(8), library(16), library(12)] == [2, 2, OWN_CHOICE]
    banned, sibling = library.section(passes | fails), library.section(passes | fails)
    banned.bans = [(Key(n=16), Config(B=3))]
    never_passes = library.section({8: {2: 1, 3: FAILED}} | fails)
    for sections in ([banned], [never_passes], [library.section(passes), library.section(fails, "another family")]):
        serve(*sections, layout=layout)
        assert library(12) == 2
    sibling.target = Target("Sibling", "cpu", Fields())
    serve(sibling, layout=layout)
    assert [library(8), library(12)] == [2, OWN_CHOICE]


def test_a_kernel_that_checks_itself_is_left_to_do_so_on_a_new_shape(monkeypatch):
    library = Library()
    monkeypatch.setattr(calls.AutotunerCall, "reference", lambda self: body)
    serve(library.section({8: {2: 1}}))
    assert [library(8), library(12)] == [2, OWN_CHOICE]


def test_the_store_knows_of_shapes_too_and_a_tunable_is_told_to_use_where(load):
    shaped = load("""
        import time, tunefleet
        @tunefleet.tunable(tunefleet.grid(B=[1, 2, 3]))
        def mine(n, *, config):
            time.sleep(0.002 if config["B"] == 1 else 0)
            return n // config["B"] * config["B"]
        @tunefleet.workload(mine, reference=lambda n: n)
        def work(n): return (n,)
    """)
    tunefleet.tune(f"{shaped.__name__}.py:work", [dict(n=6), dict(n=8)])
    assert tunefleet.best("mine", dict(n=7))[0].match == "nearest"
    tunefleet.export("tuned.json", max_configs=1)  # The config that failed is not kept, and what it showed is.
    with contextlib.closing(sqlite3.connect("store.db")) as store, store:
        store.execute("UPDATE searches SET function = 'an operation'")  # as a library's kernel is stored
    with pytest.raises(tunefleet.NoAnswer, match="left to the library's own tuner"):
        tunefleet.best("mine", dict(n=7))
    tunefleet.use("tuned.json")
    assert shaped.mine(8) == 8
    with pytest.warns(UserWarning, match=r"B=3 passed on one and failed on n=8.*`where`") as warned:
        assert [shaped.mine(7), shaped.mine(9)] == [6, 8]
    assert len(warned) == 1
    guarded = tunefleet.tunable(tunefleet.grid(B=[1, 2, 3]), where=lambda c, n: n % c["B"] == 0, name=shaped.mine.name)
    assert guarded(shaped.mine.function)(10) == 10 and tunefleet.stats()["nearest"] == 3


HELPERS = """
shared = {}
def remember(x): shared[x] = x
def register(function): plugins.append(function); return function
plugins = []
"""
FAST = "import functools, helping\ndef fast(x): return x\ndef slow(x): return x + 0\n"


@pytest.mark.parametrize(
    "code",
    [
        "c = {}\ndef root(x): return c.setdefault('cpu', fast)(x)",
        "c = {'a': fast}\ndef root(x):\n c[x], c[-x] = fast, slow",
        "ALL = {1: fast}\nc = {}\ndef pick(x): c[x] = ALL[x]\ndef root(x): return c.get(x) or pick(x)",
        "c = []\ndef root(x): c.append(globals()['fast'])",
        "c = None\ndef root(x):\n global c\n c = c or {'a': fast}",
        "def root(x):\n global c\n c = [x]\n return c",
        "def root(x, c={}): c[x] = x",
        "def make():\n c = {'calls': 0}\n def root(x): c['calls'] += 1\n return root\nroot = make()",
        "from helping import shared\ndef root(x): shared[x] = x",
        "from helping import shared as s, remember\ndef root(x): return s.get(x) or remember(x)",
        "def root(x): helping.shared[x] = fast",
        "class K:\n def __init__(self): self.c, self.n = {}, 0\n def __call__(self, x):\n  self.c[x] = x\n  self.n += 1\n"
        "k = K()\ndef root(x): k(x)",
        "one = helping.register(fast)\ndef root(x): helping.plugins.append(slow)",
    ],
)
def test_a_fingerprint_is_the_same_after_the_code_has_run_and_is_the_released_one(write, load, code):
    write(HELPERS, "helping.py")
    module = load(FAST + code)
    released = Walk(module.root, into_launchers=False, empty_caches=False).fingerprint
    assert fingerprint(module.root) == released
    module.root(1)
    assert fingerprint(module.root) == released


@pytest.mark.parametrize(
    "code",
    [
        "@helping.register\ndef one(): return VALUE\ndef root(x): helping.plugins.append(slow)",
        "def one(): return VALUE\nr = helping.register\nr(one)\ndef root(x): return helping.plugins[0]()",
        "def make():\n c = {'a': VALUE}\n def root(x): c[x] = x\n return root\nroot = make()",
        "def make(v):\n c = {}\n c['a'] = v\n def root(x): c[x] = x\n return root\nroot = make(VALUE)",
        "def make(c):\n def root(x): c[x] = x\n return root\nroot = make({'a': VALUE})",
        "def make(c={}):\n def root(x): c[x] = x\n return root\nroot = make({'a': VALUE})",
        "c = {}\ndef make(c):\n def root(x): c[x] = x\n return root\nroot = make({'a': VALUE})",
        "class K:\n def __init__(self): self.c = {}\n def __call__(self, x): self.c[x] = x\nroot = K()\nroot.c[0] = VALUE",
        "class K:\n def __init__(self, n): self.n = n\n def __call__(self): self.n += 1\nroot = K(VALUE)",
    ],
)
def test_what_a_cache_or_a_registry_starts_with_still_counts(write, load, code):
    write(HELPERS, "helping.py")
    assert len({fingerprint(load(FAST + code.replace("VALUE", value)).root) for value in "12"}) == 2


@pytest.fixture
def load(write, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def load(code):
        names.append(f"warmed{len(names)}")
        sys.modules.pop("helping", None)
        write(code, f"{names[-1]}.py")
        importlib.invalidate_caches()
        return importlib.import_module(names[-1])

    yield load
    for name in ("helping", *names):
        sys.modules.pop(name, None)


class Pause:
    """Holds the first thread that calls it until the test has forked. Later calls pass."""

    def __init__(self):
        self._reached, self._forked = threading.Event(), threading.Event()

    def __call__(self, result=None):
        if not self._reached.is_set():
            self._reached.set()
            self._forked.wait()
        return result

    @contextlib.contextmanager
    def during(self, work):
        thread = threading.Thread(target=work)
        thread.start()
        assert self._reached.wait(30)
        try:
            yield
        finally:
            self._forked.set()
            thread.join()


def in_child(work):
    """The exit code of a forked child that returns what ``work`` does. It is negative if the child hangs."""
    pid = os.fork()
    if pid == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            os._exit(work())
        finally:
            os._exit(99)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.parametrize("stage", ["load", "fingerprint", "key", "prune"])
def test_a_child_that_is_forked_during_another_threads_first_call_is_served(stage, monkeypatch):
    pause = Pause()
    library = Library(prune_configs_by={"early_config_prune": lambda c, *_, **__: pause(c) if stage == "prune" else c})
    tunable = tunefleet.tunable([dict(B=2)], name="tunable")(lambda n, *, config: config["B"])
    entry = Entry.of(Key(n=8), Config(B=2), 1.0, True, {})
    own = Section.of("tunable", fingerprint(tunable.function, None), CPU, None, [entry], {})
    Path("tuned.json").write_text(table.dumps([library.section({8: {2: 1}}), own]))
    monkeypatch.setenv("TUNEFLEET_TABLE", "tuned.json")
    production.use_environment()
    paused = {
        "load": (table, "loads"),
        "fingerprint": (catalog, "Walk"),
        "key": (sys.modules["tunefleet.runtime.tunable"], "make_key"),
    }
    if stage in paused:
        original = getattr(*paused[stage])
        monkeypatch.setattr(*paused[stage], lambda *args: pause(original(*args)))
    with pause.during(lambda: library(8) + tunable(8)):
        assert in_child(lambda: library(8) + tunable(8)) == 4


def test_a_child_that_is_forked_while_misses_are_written_does_not_keep_their_file_locked(monkeypatch):
    log, pause = misses.MissLog("misses.jsonl"), Pause()
    monkeypatch.setattr(misses, "read_misses", lambda path: pause([]))
    log.count("{}")
    with pause.during(log.flush):
        pid = os.fork()
        if pid == 0:
            signal.pause()
    try:
        with open("misses.jsonl.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def test_cycling_over_a_few_more_keys_than_fit_looks_few_of_them_up_again(monkeypatch):
    assert caching.MAX_TOKENS > 100_000
    monkeypatch.setattr(server, "MEMO_SIZE", 320)
    monkeypatch.setattr(calls, "MAX_TOKENS", 320)
    library = Library()
    serve(library.section({8: {2: 1}}))
    looked_up, choose = [], interception.server.choose
    monkeypatch.setattr(interception.server, "choose", lambda call: looked_up.append(1) or choose(call))
    assert {library(n) for _ in range(4) for n in range(340)} == {2}
    assert 340 < len(looked_up) < 340 + 3 * 340 // 4 and tunefleet.stats()["nearest"] == 339
    assert len(interception.server.memo) <= 320 >= len(library.tuner._tunefleet.shortcuts)
