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
        ('compile_timeout = "5m"\n' + ENTRY, "there is no key compile_timeout. Did you mean timeout?"),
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
        (b"M,N\n1,2\nlarge,2\n", "line 3: M must be a number"),
        (b"M,N\n1,2\n####,2\n", "line 3: M is '####'"),
        (b"name,M,N\nqkv,1,2\nsum,3,\n", "line 3: it has no value for N"),
    ],
)
def test_a_bad_shape_list_names_its_cause(data, said):
    with pytest.raises(tunefleet.BadInput, match=said):
        Sheet.of("shapes.csv", data).cases(GEMM)


REDUCE = Signature("work:reduce", ("M", "N", "op"), frozenset("MN"), frozenset(), False, frozenset())


def read(text):
    """Each case's M, and the notes. A slash with spaces ends a line."""
    sheet = Sheet.of("shapes.csv", text.replace(" / ", "\n").encode())
    return [case["M"] for case in sheet.cases(REDUCE)], sheet.notes


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("name,M,N / qkv,16,64 / up,32,128 / Total,48,192", [4]),
        ("M,N / 16,64 / 32,128 / TOTAL:,192", [4]),
        (",M,N / Grand total,48,192 / 0,16,64 / 1,32,128", [2]),
        ("M,N,op / 16,64,sum / 32,128,max / 48,192,Sum", [4]),
        ("M,N,notes / 16,64, / 32,64, / 48,64,sum of all", [4]),
        ("name,M,N,weight / qkv,16,64,3 / up,32,128,1 / Total,,,100%", [4]),
        ("name,M,N / qkv,16,64 / qkv Total,16,64 / up,32,128 / Subtotal,32,128 / Grand Total,48,192", [3, 5, 6]),
        ("name;M;N / qkv;16;64 / up;32;127 / Average;24;95,500 / Max;;127", [4, 5]),
    ],
)
def test_a_spreadsheets_totals_are_named_and_passed_over(text, lines):
    sizes, notes = read(text)
    assert sizes == [16, 32]
    assert [note.partition(":")[0] for note in notes] == [f"shapes.csv, line {line}" for line in lines]
    assert all("passed over" in note for note in notes)


@pytest.mark.parametrize(
    "text",
    [
        "M,N / 16,64 / # 8,8 / 32,128",
        "M;N / 16;64 / #8;8 / 32;128",
        "M N / 16 64 / // 8 8 / 32 128",
        "op,M,N / NT,16,64 / #NN,8,8 / NT,32,128",
        "name,M,N / qkv,16,64 / #down,8,8 / up,32,128",
        "name,M,N / #1,16,64 / # #2,8,8 / #3,32,128",
        ",M,N / 0,16,64 / #1,8,8 / 2,32,128 / # only words",
    ],
)
def test_a_commented_out_row_is_named_and_passed_over(text):
    assert read(text) == ([16, 32], ["shapes.csv, line 3: commented out, so passed over"])


@pytest.mark.parametrize(
    "text",
    [
        "name,M,N / qkv,16,64 / up,32,128 / sum,48,100",
        "name,M,N / total_proj,16,64 / avg pool,32,128 / Max,48,100",
        "name,M,N / qkv,16,64 / #2,32,128 / #3 down,48,192",
        "name,M,N / #qkv,16,64 / #up,32,128 / #down,48,192",
        "op,M,N / max,16,64 / mean,32,128 / sum,48,192",
        "op,M,N / Max,16,64 / Mean,32,128 / Sum,48,192",
        "op,M,N / Op.Add,16,64 / Op.Mul,32,128 / Op.Sum,48,192",
    ],
)
def test_a_real_row_is_kept_whatever_its_label(text):
    assert read(text)[0] == [16, 32, 48]


def test_a_total_may_still_count_a_row_that_was_commented_out():
    assert read("name,M,N / qkv,16,64 / # old,8,8 / up,32,128 / Total,56,200")[0] == [16, 32]


def test_a_total_that_does_not_add_up_is_kept_with_a_note():
    sizes, (note,) = read("name,M,N / qkv,16,64 / up,32,128 / total,7,9")
    assert sizes == [16, 32, 7] and "line 4: 'total' is taken as a case" in note


def test_a_sweep_names_the_rows_that_it_passed_over(cli, write, workloads):
    write("name,N\na,4\n# b,5\nc,6\nTotal,10\n", "shapes.csv")
    write('[[sweep]]\nworkload = "plain.py:sums"\nshapes = "shapes.csv"', "nightly.toml")
    said = cli("sweep nightly.toml --dry-run").err
    assert "shapes.csv, line 3: commented out" in said and "shapes.csv, line 5: 'Total' sums up" in said
