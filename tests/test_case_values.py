"""How a case's values, from any source, reach the workload's input builder."""

import enum
from typing import Optional

import numpy as np
import pytest
import torch

import tunefleet
from tunefleet.api import checking
from tunefleet.api.workloads import make_case
from tunefleet.cli import arguments
from tunefleet.model import Case, Fields, plain
from tunefleet.scheduler.sweeps.shapes import Sheet
from tunefleet.workers import protocol as p
from tunefleet.workers.execution.parameters import bind_params


class Act(enum.Enum):
    Silu = 0
    Gelu = 1


class Format(enum.StrEnum):
    FP16 = "sixteen"
    Packed = "packed"


class Access(enum.Flag):
    Read = 1
    Write = 2


@tunefleet.workload(print, grid=dict(gridded=[Act.Silu, Act.Gelu], stored=["none", torch.int8]))
def builder(
    by_default=Act.Silu,
    annotated: Act | None = None,
    quoted: "Optional[Act]" = None,  # noqa: UP045
    either: Act | str = "auto",
    several: tuple[Act, ...] = (),
    access=Access.Read,
    weight_dtype=Format.Packed,
    dtype=None,
    scales=torch.float32,
    indices: "torch.dtype | None" = None,
    host=np.float32,
    causal=False,
    size: int | None = None,
    limit=1.0,
    text="",
    bare=None,
    gridded=None,
    stored=None,
):
    pass


def bound(name, value):
    return bind_params(builder, Case("work:builder", Fields({name: value})))[name]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("by_default=Act.Gelu", Act.Gelu),
        ("by_default=1", Act.Gelu),
        ("annotated=gelu", Act.Gelu),
        ("annotated=None", None),
        ("quoted=Gelu", Act.Gelu),
        ("either=Act.Gelu", Act.Gelu),
        ("either=Gelu", "Gelu"),
        ("several=(Gelu,0)", (Act.Gelu, Act.Silu)),
        ("access=Read|Write", Access.Read | Access.Write),
        ("weight_dtype=sixteen", Format.FP16),
        ("bare=Act.Gelu", Act.Gelu),
        ("bare=torch.int8", torch.int8),
        ("bare=np.int8", np.int8),
        ("bare=[(torch.int8,2),3]", [[torch.int8, 2], 3]),
        ("bare=int8", "int8"),
        ("bare=torch.compile", "torch.compile"),
        ("bare=weights.pt", "weights.pt"),
        ("text=torch.int8", "torch.int8"),
        ("dtype=bf16", torch.bfloat16),
        ("dtype=np.int8", np.int8),
        ("scales=half", torch.float16),
        ("indices=int32", torch.int32),
        ("host=torch.int8", np.int8),
        ("causal=no", False),
        ("causal=1", 1),  # as stores have it
        ("limit=inf", float("inf")),
        ("gridded=1", Act.Gelu),
        ("gridded=Gelu", Act.Gelu),
        ("stored=int8", torch.int8),
        ("stored=none", "none"),
    ],
)
def test_a_value_becomes_what_the_builder_declares(word, expected):
    (case,) = arguments.cases([word])
    assert repr(bound(*case.popitem())) == repr(expected)


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("by_default", "Relu", "not a member of Act: use one of Silu, Gelu"),
        ("by_default", 7, "not a member of Act"),
        ("quoted", "Format.Gelu", "not a member of Act"),
        ("bare", "Act.Relu", "not a member of Act"),
        ("bare", "torch.int99", "not a dtype"),
        ("indices", "zeros", "not a dtype"),
        ("causal", "maybe", "true or false"),
        ("size", "large", "must be a number"),
    ],
)
def test_text_that_cannot_be_what_is_declared_is_refused(name, value, said):
    with pytest.raises(tunefleet.BadInput, match=said):
        bound(name, value)


@pytest.mark.parametrize("module", [__name__, "not_imported"])
def test_python_values_arrive_as_they_were_given(module):
    for value in (Act.Gelu, Format.Packed, Access.Read | Access.Write, torch.int8, np.int8, [Act.Gelu, 1]):
        params = make_case(f"{module}:builder", dict(bare=value, by_default=Act.Gelu, dtype=torch.half)).params
        arrived = bind_params(builder, Case("", Fields.parse(params.text)))
        assert repr([arrived[name] for name in params]) == repr([value, Act.Gelu, torch.half])


def test_values_that_needed_no_full_name_are_stored_as_before():
    params = dict(dtype=torch.half, scales=torch.int8, weight_dtype=Format.FP16, host=np.int8, text=torch.int8)
    assert make_case(f"{__name__}:builder", params).params == plain(params)


def test_a_shape_list_keeps_members_recognisable():
    signature = p.Signature("work:builder", ("weight_dtype", "x_dtype"), frozenset(), frozenset(), False, frozenset())
    (case,) = Sheet.of("shapes.csv", b"weight_dtype,x_dtype\nFP16,Act.Gelu").cases(signature)
    assert bound("weight_dtype", case["weight_dtype"]) is Format.FP16 and bound("bare", case["x_dtype"]) is Act.Gelu


def test_when_a_comma_makes_a_list():
    def values(read, word):
        return [each.popitem()[1] for each in read([word])]

    assert values(arguments.cases, "layout=NN,NT") == values(arguments.combinations, "layout=NN,NT") == ["NN", "NT"]
    assert values(arguments.cases, "layout=contiguous,padded") == ["contiguous", "padded"]
    assert values(arguments.cases, "dtypes=fp16,bf16") == ["fp16", "bf16"]
    assert values(arguments.cases, "tiles=((1,2),(3,4)),'a,b'") == [[[1, 2], [3, 4]], "a,b"]
    assert values(arguments.combinations, "layout=contiguous,padded") == ["contiguous,padded"]
    assert values(arguments.combinations, "dtypes=int8,float16") == ["int8,float16"]
    with pytest.raises(tunefleet.BadInput, match="thousands separator"):
        arguments.cases(["M=4,096"])


GRIDDED = """
    import enum, tunefleet
    class Act(enum.Enum):
        Silu, Gelu = 0, 1
    @tunefleet.tunable(space=tunefleet.grid(block=[1, 2]))
    def kernel(layout, gelu, *, config): return 1
    @tunefleet.workload(kernel, reference=lambda layout, gelu: 1, grid=dict(act=list(Act)))
    def work(layout, act): return layout, act is Act.Gelu
"""


def test_check_crosses_its_cases_with_the_workloads_grid(cli, write):
    write(GRIDDED)
    keys = [checked["key"] for checked in cli.json("check work.py:work layout=NN,NT")]
    assert keys == [dict(layout=layout, gelu=gelu) for layout in ("NN", "NT") for gelu in (False, True)]


def test_check_passes_on_each_note_once(write):
    write(GRIDDED.replace("return 1", "return tunefleet.backends.interception.observer.note('mind this') or 1"))
    notes = []
    assert len(checking.check("work.py:work", [dict(layout="NN")], note=notes.append)) == 2
    assert notes == ["mind this"]
