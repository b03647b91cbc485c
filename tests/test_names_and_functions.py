"""Kernels that differ have different names, function arguments join the key, and older tables still answer."""

import dataclasses
import functools
import gc
import math
import runpy
import subprocess
import sys
import types
import weakref
from pathlib import Path

import numpy as np
import pytest

import tunefleet
from tunefleet.api.queries import trials
from tunefleet.backends import interception
from tunefleet.model import Config, Fields, Key, Target
from tunefleet.naming.kernels import names_of, plain_name
from tunefleet.runtime import hardware, table
from tunefleet.runtime.fingerprint import fingerprint
from tunefleet.runtime.keys import has_fields, key_without_objects, make_key, marks
from tunefleet.runtime.lookup import Entry, Section

CPU = Target(hardware.cpu_model(), "cpu", Fields())


@pytest.fixture(autouse=True)
def serving_off():
    yield
    tunefleet.use(None)


def section(tunable, winners, name=None):
    entries = [Entry.of(key, Config(config), 1.0, True, {}) for key, config in winners.items()]
    version = fingerprint(tunable.function, tunable.key)
    return Section.of(name or tunable.name, version, CPU, tunable.default, entries, {})


def serve(*sections):
    Path("tuned.json").write_text(table.dumps(sections))
    tunefleet.use("tuned.json")


KERNELS = """
import sys, types, tunefleet
def tuned(*blocks, **options):
    return tunefleet.tunable(tunefleet.grid(block=blocks), default=dict(block=blocks[0]), **options)
def make(setting, blocks=(1, 2)):
    calls, seen = 0, {}
    @tuned(*blocks)
    def kernel(x, *, config):
        nonlocal calls
        calls += 1
        seen[x] = setting
    return kernel
def make_once():
    @tuned(1)
    def single(x, *, config): pass
    return single
def hide(inner):
    hidden.append(inner)
    return lambda x: inner(x)
hidden = []

@tuned(1)
def usual(x, *, config): pass
@hide
@tuned(1)
def covered(x, *, config): pass
def bare(x, *, config): pass
class Layer:
    @tuned(1)
    def forward(self, *, config): pass

only, wrapped, again, named = make_once(), tuned(1)(bare), tuned(2)(usual.function), tuned(3, name="mine")(bare)
first = make(1)
if "backwards" in sys.argv:
    first(0), first.name
second = make(1, blocks=(1, 4))
one, other = tuned(1)(lambda x, *, config: x), tuned(1)(lambda x, *, config: -x)
settings = [2, 0.5, 0.25, abs, min, dict(a=1), dict(a=2), types.SimpleNamespace(a=1), types.SimpleNamespace(a=2)]
order = reversed if "backwards" in sys.argv else list
lazy = {at: make(settings[at]) for at in order(range(len(settings)))}
for at in order(range(len(settings))):
    if "backwards" in sys.argv:
        lazy[at](at)
for kernel in (usual, hidden[0], Layer.forward, only, wrapped, named, again, first, second, one, other):
    print(kernel.name)
print(*(lazy[at].name for at in sorted(lazy)), sep="\\n")
"""


def test_kernels_that_differ_have_names_of_their_own_whatever_ran_first(write):
    write(KERNELS)
    imported, as_script = (
        subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout.split()
        for arguments in (["-c", "import work"], ["work.py", "backwards"])
    )
    assert imported == as_script and len(set(imported)) == len(imported) == 20
    kept = ["work:usual", "work:covered", "work:Layer.forward", "work:make_once.<locals>.single", "work:bare", "mine"]
    assert imported[:6] == kept and all(plain_name(name) != name for name in imported[6:])


def make_tiled(*tiles):
    @tunefleet.tunable(tunefleet.grid(tile=tiles), key=lambda n: dict(N=n), default=dict(tile=tiles[0]))
    def tiled(n, *, config):
        return config["tile"]

    return tiled


def test_entries_under_the_plain_name_answer_where_the_suffixed_name_has_none():
    small, large = make_tiled(1, 2, 4), make_tiled(8, 16)
    older = section(small, {Key(N=8): dict(tile=2), Key(N=64): dict(tile=2)}, name=plain_name(small.name))
    serve(older)
    assert [small(8), small(9), large(8)] == [2, 2, 8]
    serve(older, section(small, {Key(N=8): dict(tile=4)}))
    assert [small(8), small(64), small(9), large(8)] == [4, 2, 4, 8]
    assert names_of(small) == {small.name, older.kernel}


def test_queries_and_bans_reach_suffixed_kernels_by_their_plain_names(write, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = """
        import time, tunefleet
        def make(*waits):
            @tunefleet.tunable(tunefleet.grid(wait=waits), name=NAME)
            def kernel(x, *, config):
                time.sleep(config["wait"] / 1000)
                return x + 1
            return kernel
        first, second = make(1, 9), make(1, 8, 7)
        @tunefleet.workload(FUNCTION, reference=lambda x: x + 2)
        def work(): return (1,)
    """
    plain = "merged:make.<locals>.kernel"
    write(source.replace("NAME", repr(plain)).replace("FUNCTION", "lambda x: first(x) + 1"), "merged.py")
    tunefleet.tune("merged.py:work")
    tunefleet.ban("kernel", config=dict(wait=1))
    write(source.replace("NAME", "None").replace("FUNCTION", "lambda x: second(first(x))"), "merged.py")
    winners = tunefleet.tune("merged.py:work").winners
    assert [plain_name(winner.kernel) for winner in winners] == [plain, plain]
    assert [{trial.config["wait"] for trial in trials(winner.kernel)} for winner in winners] == [{9}, {7, 8}]
    with pytest.raises(tunefleet.BadInput, match=winners[1].kernel):
        tunefleet.best("kernel")
    assert tunefleet.best(winners[0].kernel.rpartition(".")[2])[0].config == dict(wait=9)
    tunefleet.ban(plain, config=dict(wait=9))
    assert not any(answer.match == "exact" for answer in answers_or_none(winners[0].kernel))


def answers_or_none(kernel):
    try:
        return tunefleet.best(kernel)
    except tunefleet.NoAnswer:
        return []


def causal(x):
    return np.tril(x)


def capped(x):
    return np.tanh(x)


def masked(flag, data=None):
    return lambda x: x * data if flag else x


class Scaled:
    def __call__(self, x):
        return 2 * x

    def back(self, x):
        return x / 2


class Shifted(Scaled):
    pass


@dataclasses.dataclass(slots=True)
class Options:
    modify: object
    bias: object = None


def test_functions_of_every_kind_are_told_apart_by_the_key_and_by_the_token():
    functions = [
        *(causal, capped, abs, math.tanh, np.tanh, np.exp, np.float16, int, Scaled, Scaled(), Shifted()),
        *(Scaled().back, Shifted().back, lambda x: x, lambda x: -x, functools.cache(causal), functools.cache(capped)),
        *(masked(True), masked(False), masked(1), masked("a"), masked(causal), masked([capped]), masked(np.float32)),
        *(functools.partial(causal), functools.partial(np.tril, k=1), functools.partial(np.tril, k=2)),
    ]
    for place in (lambda f: f, lambda f: (1, f), Options, lambda f: dict(f=f)):
        assert len({make_key(dict(modify=place(f)), {}) for f in functions}) == len(functions)
        assert len({marks([place(f)], {}, False) for f in functions}) == len(functions)
    key = make_key(dict(self=Scaled(), modify=causal))
    assert list(key) == ["modify"] and has_fields(key, dict(modify="causal")) and not has_fields(key, dict(modify="c"))


def test_a_function_is_known_by_its_code_in_any_process_and_an_edit_makes_it_another(write):
    def key(text):
        return make_key(dict(f=runpy.run_path(str(write(text, f"{len(text)}.py")), run_name="scores")["f"]))

    assert key("def f(x): return x") == key("# moved\ndef f(x):\n    return x") != key("def f(x): return -x")


@tunefleet.tunable([dict(skip=False), dict(skip=True)], key=lambda n, modify: dict(N=n), default=dict(skip=False))
def attend(n, modify, *, config):
    return config["skip"]


def test_a_closure_made_for_each_call_has_one_token_and_is_not_kept():
    serve(section(attend, {make_key(dict(modify=masked(True, np.ones(1))), dict(N=8)): dict(skip=True)}))
    data = np.zeros(5)
    alive = weakref.ref(data)
    assert all(attend(8, masked(True, each)) for each in (data, np.ones(2), np.ones(3)))
    del data
    gc.collect()
    assert len(interception.server.memo) == 1 and alive() is None
    assert not attend(8, masked(False, np.ones(1))) and not attend(8, capped)


def test_a_key_that_lacks_the_function_answers_until_it_is_tuned_again():
    older = {Key(N=8): dict(skip=True), Key(N=64): dict(skip=True)}
    serve(section(attend, older))
    assert attend(8, causal) and attend(8, capped) and attend(9, capped)
    serve(section(attend, {**older, make_key(dict(modify=causal), dict(N=8)): dict(skip=True)}))
    assert attend(8, causal) and attend(64, capped) and not attend(8, capped) and not attend(9, capped)


def test_tensors_within_objects_join_the_key():
    x = np.zeros(4)
    weights = [np.zeros((2, 2)), np.zeros((2, 3)), np.zeros((2, 2), "int8"), np.zeros((2, 2)).T]
    for hold in (lambda w: types.SimpleNamespace(data=w, block_shape=(1, 1)), lambda w: Options(None, w)):
        assert len({make_key(dict(x=x, w=hold(w))) for w in weights}) == 4
        assert len({marks([x, hold(w)], {}, True) for w in weights}) == 4
    assert key_without_objects(dict(x=x, w=types.SimpleNamespace(data=x))) == make_key(dict(x=x))


@pytest.mark.parametrize("winner", [{}, dict(tile=2, kind=np.float32)])
@pytest.mark.parametrize("in_space", [True, False])
def test_a_winner_that_is_empty_or_is_the_default_outside_the_space_is_served(winner, in_space, monkeypatch, capsys):
    monkeypatch.setenv("TUNEFLEET_LOG", "1")
    space, default = ([winner, dict(tile=4)], dict(tile=4)) if in_space else ([dict(tile=4)], winner)
    kernel = tunefleet.tunable(space, default=default, name="k")(lambda n, *, config: config)
    served = section(kernel, {Key(n=8): winner})
    served.entries([Key(n=8)])[0].slowdowns[Config(tile=4).text] = 2.0
    serve(served)
    assert dict(kernel(8)) == dict(kernel(9)) == winner
    exact, nearest = capsys.readouterr().err.splitlines()
    assert "(exact:" in exact and "(nearest:" in nearest and "own choice" not in exact


def test_best_answers_from_both_names_of_a_kernel_that_was_stored_without_its_suffix(write):
    source = """
        import tunefleet
        def make(*blocks):
            @tunefleet.tunable(tunefleet.grid(block=blocks), key=lambda M: dict(M=M))
            def kernel(M, *, config): return M
            return kernel
        first, second = make(1), make(2)
        if RELEASED: first.name = "work:make.<locals>.kernel"
        @tunefleet.workload(first, reference=lambda M: M)
        def work(M): return (M,)
    """
    write(source.replace("RELEASED", "True"))
    (older,) = tunefleet.tune("work.py:work", [dict(M=16)]).winners
    write(source.replace("RELEASED", "False"))
    (newer,) = tunefleet.tune("work.py:work", [dict(M=32)]).winners
    assert plain_name(newer.kernel) == older.kernel != newer.kernel
    for name in ("kernel", older.kernel, newer.kernel):
        assert [answer.match for M in (16, 32) for answer in tunefleet.best(name, dict(M=M))] == ["exact"] * 2
        assert len(tunefleet.best(name)) == 2 and len(tunefleet.best(name, dict(M=20))) == 1


class Mask:
    def __init__(self, setting, hidden=None):
        self.setting, self._hidden = setting, hidden
        self.calls, self._steps, self.last, self._seen = 0, 0, None, {}

    def __call__(self, x):
        self.calls += 1
        self._remember(x)

    def _remember(self, x):
        self.last = self._seen[x] = x

    def apply(self, x):
        return self(x)

    def step(self):
        self._steps += 1

    def configure(self, setting):
        self.setting = setting


@dataclasses.dataclass
class Leaky:
    slope: float

    def __call__(self, x):
        return self.slope * x


def test_a_callables_settings_join_the_key_and_its_state_does_not():
    settings = [True, False, 1, 2, 0.1, 0.2, (1, 0.1), (1, 0.2), Mask(1), Mask(2), Scaled(), Shifted()]
    settings += [types.SimpleNamespace(a=0.1), types.SimpleNamespace(a=0.2), dict(a=True), dict(a=False), dict(b=True)]
    masks = [*map(Mask, settings), Mask(1, True), Mask(1, False)]
    functions = [*masks, *(mask.apply for mask in masks), *(functools.partial(masked, each) for each in settings)]
    functions += [Leaky(0.1), Leaky(0.2), masked(dict(causal=True)), masked(dict(causal=False))]

    def identities():
        return [make_key(dict(f=f), {}) for f in functions], [marks([f], {}, False) for f in functions]

    keys, tokens = identities()
    assert len(set(keys)) == len(set(tokens)) == len(functions)
    for mask in masks:
        mask(3), mask.step()
    assert identities() == (keys, tokens)
    for same in (lambda n: masked(True, n / 2), lambda n: masked(dict(calls=n)), lambda n: Mask(np.full(2, n))):
        assert make_key(dict(f=same(1))) == make_key(dict(f=same(2)))


def test_a_torch_module_is_known_by_its_settings_and_submodules_but_not_its_weights():
    nn = pytest.importorskip("torch").nn

    def keys():
        leaves = [nn.LeakyReLU(0.0), nn.LeakyReLU(0.2), nn.ReLU(), nn.GELU()]
        nested = [nn.Sequential(nn.Linear(2, 2), nn.ModuleList([leaf])) for leaf in leaves]
        return [make_key(dict(f=module)) for module in (*leaves, *nested)]

    assert keys() == keys() and len(set(keys())) == 8


def test_a_captured_objects_private_settings_tell_kernels_apart_and_its_counters_do_not():
    def name(mask):
        return tunefleet.tunable([dict(tile=1)])(lambda x, *, config: mask(x)).name

    stepped = Mask(1, True)
    stepped.step()
    assert name(stepped) == name(Mask(1, True))
    assert len({name(Mask(1, hidden)) for hidden in (True, False, 0.5, (1, 2), (1, 3), causal, capped)}) == 7
