"""What changes a fingerprint or a key, and what must not."""

import dataclasses
import enum
import subprocess
import sys

import numpy as np
import pytest
import torch

import tunefleet
from tunefleet.api.queries import trials
from tunefleet.model import key_family
from tunefleet.runtime.keys import make_key, marks

HELPERS = """
LIMIT = 4
TABLE = {"a": 1}
TABLE["b"] = 2
class Scale:
    def of(self, x): return x * 3
def deep(x): return x + LIMIT
def late(x): return x - 7
def unused(): return 1
"""
WORK = '''
import functools, tunefleet, helpers
from helpers import Scale
FACTOR = 2
cache, calls = {}, 0

@functools.cache
def local(x):
    return helpers.deep(x) * FACTOR + helpers.TABLE["a"] + Scale().of(x)

@tunefleet.tunable(space=tunefleet.grid(n=[1, 2]), key=lambda x: dict(X=x), where=lambda c: True, default=dict(n=1))
def kernel(x, *, config):
    """Adds."""
    global calls
    from helpers import late
    calls += 1
    cache[x] = f"{x:>{FACTOR}}"
    return local(x) + late(x)

@tunefleet.workload(kernel, reference=lambda x: local(x) + x - 7, baseline=lambda x: x, rtol=0.5)
def work(X=1):
    return (X + 0,)
'''
PRINT = "from tunefleet.runtime.fingerprint import fingerprint; print(work.kernel.name, fingerprint(work.kernel.function, work.kernel.key))"


@pytest.fixture
def edited(write):
    def edit(old="", new=""):
        assert old in WORK + HELPERS
        write(WORK.replace(old, new) if old else WORK)
        write(HELPERS.replace(old, new) if old else HELPERS, "helpers.py")

    return edit


def fingerprint(code=f"import work; {PRINT}"):
    return subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("FACTOR = 2\n", "\n\n# moved\nFACTOR = 2\n", True),
        ('"""Adds."""', "# no docstring\n", True),
        ("local(x) + late(x)", "(local( x ) +\n late(x))", True),
        ("n=[1, 2]", "n=[1, 2, 3]", True),
        ("c: True", "c: c['n'] > 0", True),
        ("dict(n=1)", "dict(n=2)", True),
        ("return 1", "return 2", True),
        ("local(x) + late(x)", "late(x) + local(x)", False),
        ("FACTOR = 2", "FACTOR = 3", False),
        ("LIMIT = 4", "LIMIT = 5", False),
        ('TABLE["b"] = 2', 'TABLE["a"] = 2', False),
        ("x * 3", "x * 4", False),
        ("def late(x): return x - 7", "def late(x): return x - 8", False),
        ("dict(X=x)", "dict(X=2 * x)", False),
    ],
)
def test_fingerprint(edited, old, new, same):
    edited()
    before = fingerprint()
    edited(old, new)
    assert (fingerprint() == before) == same


def test_name_and_fingerprint_are_the_same_run_or_imported_used_or_not_and_on_every_python(edited):
    edited()
    expected = "work:kernel 1:3bd8bbd186e874eee4c1e8aa\n"
    assert fingerprint() == fingerprint(f"import work; work.kernel(5); {PRINT}") == expected
    edited("    return (X + 0,)\n", f"    return (X + 0,)\nimport __main__ as work; {PRINT}\n")
    assert subprocess.run([sys.executable, "work.py"], capture_output=True, text=True).stdout == expected


@pytest.mark.parametrize(
    ("old", "new", "measured"),
    [
        ("n=[1, 2]", "n=[0, 1, 2]", 1),
        ("baseline=lambda x: x", "baseline=lambda x: -x", 0),
        ("LIMIT = 4", "LIMIT = 5", 2),
        ("X + 0", "X - 0", 2),
        ("+ x - 7,", "- 7 + x,", 2),
        ("rtol=0.5", "rtol=0.4", 2),
        ("reference=lambda x: local(x) + x - 7, ", "", 2),
    ],
)
def test_a_verdict_is_reused_only_while_all_that_made_it_true_holds(edited, old, new, measured):
    edited()
    tunefleet.tune("work.py:work")
    edited(old, new)
    assert tunefleet.tune("work.py:work", [dict(X=1)]).measured == measured
    assert len(trials("kernel")) == 2 + measured


def test_another_toolchain_reuses_nothing(edited, write, cli, tmp_path):
    edited()
    cli("tune work.py:work")
    write("Metadata-Version: 2.1\nName: tilelang\nVersion: 99.0\n", "newer/tilelang-99.0.dist-info/METADATA")
    result = cli.json("tune work.py:work", env={"PYTHONPATH": str(tmp_path / "newer")})
    assert result["measured"] == 2 and cli.json("best kernel")[0]["target"]["toolchain"]["tilelang"] == "99.0"


def test_best_answers_for_the_version_last_tuned_under_its_tag(edited):
    edited()
    tunefleet.tune("work.py:work", [dict(X=1)])
    edited("FACTOR = 2", "FACTOR = 3")
    tunefleet.tune("work.py:work", [dict(X=9)], tag="trying")
    assert [[a.key["X"] for a in tunefleet.best("kernel", tag=tag)] for tag in ("default", "trying")] == [[1], [9]]
    edited("return local(x) + late(x)", "return 1e9")
    assert tunefleet.tune("work.py:work").exit_code == 1
    with pytest.raises(tunefleet.NoAnswer, match="current version has no winner"):
        tunefleet.best("kernel")
    edited()
    assert tunefleet.tune("work.py:work").measured == 0 and tunefleet.best("kernel")[0].match == "exact"


def test_options_of_every_kind_are_keyed_and_told_apart_quickly():
    Mode = enum.IntEnum("Mode", "A B")
    Options = dataclasses.make_dataclass("Options", ["causal", "scale"])
    pairs = [
        (Mode.A, Mode.B),
        (np.False_, np.True_),
        (Options(True, 0.5), Options(False, 0.5)),
        ((1, "relu"), (1, "gelu")),
    ]
    for one, other in pairs:
        assert key_family(make_key(dict(x=one), {})) != key_family(make_key(dict(x=other), {}))
        assert marks([one], {}, False) != marks([other], {}, False)


def test_keys():
    a, b = torch.zeros(4, 8, dtype=torch.float16), torch.zeros(3, 8).T
    assert make_key(dict(a=a, n=3, scale=0.5, causal=True, bias=None)) == dict(
        a_0=4, a_1=8, n=3, causal=True, bias=None, dtype="float16", layout="contiguous"
    )
    assert make_key(dict(a=a, b=b, n=3, act="relu", out=torch.int8), dict(M=np.int64(4))) == dict(
        M=4, act="relu", out="int8", dtype="float16", dtypes="float16,float32", layout="contiguous,transposed"
    )
    assert [make_key(dict(x=x), {})["layout"] for x in (a[:, :4], a[:, ::2], b.numpy())] == [
        "padded",
        "strided",
        "transposed",
    ]


@pytest.mark.parametrize(
    "code",
    [
        "R = {}\ndef register(f): R[f.__name__] = f\n@register\ndef one(): return VALUE\ndef root(): return R['one']()",
        "S = 0\ndef init():\n    global S\n    S = VALUE\ninit()\ndef root(): return S",
        "class K: V = 0\nK.V = VALUE\ndef root(): return K.V",
        "import numpy\nroot = (lambda a: lambda: a)(numpy.array([0, VALUE]))",
        "class K:\n    __slots__ = ('_v',)\n    def __init__(self, v): self._v = v\nroot = (lambda k: lambda: k)(K(VALUE))",
        "import functools\n@functools.singledispatch\ndef f(x): pass\n@f.register\ndef _(x: int): return VALUE\ndef root(): return f(1)",
    ],
)
def test_values_that_reach_a_kernel_indirectly_count(write, code):
    found = set()
    for value in "12":
        write(code.replace("VALUE", value))
        found.add(
            fingerprint("import work; from tunefleet.runtime.fingerprint import fingerprint as f; print(f(work.root))")
        )
    assert len(found) == 2


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_compressed_sparse_tensor_has_a_key_and_a_token_of_its_own():
    dense, sparse = torch.eye(4), torch.eye(4).to_sparse_csr()
    assert make_key(dict(x=sparse))["layout"] == "sparse"
    assert marks([dense], {}, True) != marks([sparse], {}, True)
