"""Sweep files and shape lists, good and bad."""

import pytest

import tunefleet
from tunefleet.scheduler.sweeps import file
from tunefleet.scheduler.sweeps.shapes import Sheet
from tunefleet.workers.protocol import Signature

ENTRY = '[[sweep]]\nworkload = "work.py:gemm"\n'
GEMM = Signature("work:gemm", ("M", "N", "dtype", "scale"), frozenset("MN"), frozenset(["scale"]), False, frozenset())


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('budgte = "4h"\n' + ENTRY, "there is no key budgte. Did you mean budget?"),
        ("regression_threshold = 0.1\n" + ENTRY, "Did you mean threshold?"),
        (ENTRY + ENTRY + "weights = 2", r"\[\[sweep\]\] 2: there is no key weights. Did you mean weight?"),
        (ENTRY + 'budget = "4h"', "budget belongs at the top"),
        ("margin = 2\n" + ENTRY, "fraction below 1"),
        ('timer = "grpah"\n' + ENTRY, "Did you mean graph?"),
        ('[sweep]\nworkload = "x"', "two brackets"),
        ("[[sweep]]\ncases = []", "needs a workload"),
        (ENTRY + "cases = { M = 1 }", "list of tables"),
        (ENTRY + "cases = [{ M = 1, weight = 0 }]", "above zero"),
        (ENTRY + "cases = [{ M = 1 }]\ngrid = { M = [2] }", "both"),
        (ENTRY + "grid = { M = [] }", "no values"),
        (ENTRY + f"grid = {{ {', '.join(f'p{n} = [1, 2, 3]' for n in range(40))} }}", "the limit is 20,000"),
        (ENTRY + 'shapes = "none.csv"', "there is no file"),
        (ENTRY + 'misses = "nightly.toml"', "not a log of misses"),
        ('webhook = "file:///s3cret"\n' + ENTRY, "must be an http"),
        (ENTRY + "cases = [", "not valid TOML"),
        pytest.param(ENTRY + "#" * (3 << 20), "the limit is 2 MB", id="large"),
    ],
)
def test_a_bad_file_is_refused_before_any_work(write, tmp_path, text, said):
    with pytest.raises(tunefleet.BadInput, match=said):
        tunefleet.sweep(write(text, "nightly.toml"))
    assert [path.name for path in tmp_path.iterdir()] == ["nightly.toml"]


def test_defaults_and_a_file_from_windows(tmp_path):
    text = 'strategy = "random"\n' + ENTRY + ENTRY + 'strategy = "guided"\nweight = 3'
    (tmp_path / "nightly.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    read = file.read("nightly.toml")
    assert [(entry.settings.strategy, entry.settings.weight) for entry in read.entries] == [
        ("random", 1),
        ("guided", 3),
    ]
    assert (read.options["margin"], read.threshold) == (0.02, 0.05)


CLEAN = "M,N,dtype,scale\n16,4096,float16,0.5\n1,14336,,\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "Größen für M, N und K;;;\n;;;\n m ; n ; DType ; Scale \n\n16 ; 4 096 ; FP16 ; 0,5\n;;;\n1;14336,0;;".encode(
            "cp1252"
        ),
        b'sep=|\n"M"|"N"|"dtype"|"scale"|notes\n16.0|4.096E+03|torch.float16|.5|a|\n# old\n1|14336\n',
        b",,,,,\n,M,N,dtype,scale,# layer\n0,16,4096,half,0.5,qkv\n,M,N,dtype,scale,# layer\n1,1,14336,,,up\n",
        b"M   N      dtype    scale\n16  4096   float16  0.5\n1   14336\n",
    ],
)
def test_a_spreadsheets_file_reads_as_a_clean_one(data):
    cases = Sheet.of("shapes.csv", data).cases(GEMM)
    assert repr(cases) == repr([dict(M=16, N=4096, dtype="float16", scale=0.5), dict(M=1, N=14336)])


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"", "is empty"),
        (b"PK\x03\x04", "workbook"),
        (b"M,N\n", "no rows"),
        (b"16,4096\n", "no header row"),
        (b"M,N,dtpye\n1,2,fp16", "Did you mean dtype?"),
        (b"M,m,N\n1,2,3", "two columns for M"),
        (b"M,N\n1,2\n3,\n", "line 3: it has no value for N"),
        (b"M,N\n1,4,096\n", "line 2: '096' is under no heading"),
        (b"M;N\n1;4.096\n", "line 2: N=4.096 could be a fraction or thousands"),
        (b"M,N\n#N/A,2\n", "line 2: M is '#N/A'"),
        (b"M,N\n1,2\nTotal,2\n", "line 3: M must be a number"),
    ],
)
def test_a_bad_shape_list_names_its_cause(data, said):
    with pytest.raises(tunefleet.BadInput, match=said):
        Sheet.of("shapes.csv", data).cases(GEMM)
