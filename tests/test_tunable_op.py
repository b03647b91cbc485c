"""PyTorch TunableOp's CSV files as shape lists."""

import pytest

import tunefleet
from tunefleet.scheduler.sweeps.shapes import Sheet
from tunefleet.workers.protocol import Signature

UNTUNED = """\
GemmTunableOp_Half_TN,tn_4096_16_1024_ld_1024_1024_4096
GemmAndBiasTunableOp_Half_TN,tn_4096_16_1024_ld_1024_1024_4096
GemmTunableOp_tf32_NT,nt_30_20_10
GemmStridedBatchedTunableOp_BFloat16_NN,nn_64_128_32_B_96_ld_64_32_64
ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_BFloat16_TN,tn_512_8_256_ld_256_256_512_rw_1_bias_None
"""
TUNED = "Validator,PT_VERSION,2.9.0\nValidator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-\n" + UNTUNED.replace(
    "\n", ",Gemm_Hipblaslt_21501,0.0237\n"
)


def read(text, *parameters, encoding="utf-8"):
    sheet = Sheet.of("gemms.csv", text.encode(encoding))
    cases = sheet.cases(Signature("work:gemm", parameters, frozenset(), frozenset(), False, frozenset()))
    return [tuple(case[name] for name in parameters) for case in cases], sheet.notes


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (UNTUNED, "utf-8"),
        (TUNED + TUNED, "utf-8-sig"),
        (TUNED.replace(",", ";").replace("\n", "\r\n\r\n"), "utf-16"),
        ("".join(f'"{line}"\n' for line in UNTUNED.lower().replace(",", '"\t"').splitlines()), "utf-8"),
    ],
    ids=["untuned", "tuned twice", "spreadsheet", "quoted"],
)
def test_the_sizes_are_torchs_and_not_blass(text, encoding):
    cases, notes = read(text, "M", "N", "K", "dtype", encoding=encoding)
    assert cases == [(16, 4096, 1024, "float16"), (20, 30, 10, "float32"), (8, 512, 256, "float8_e4m3fn")]
    assert "passed over as a batched GEMM" in notes[0] and "no parameter trans_a or trans_b or bias" in notes[1]


def test_a_workload_may_take_all_that_a_row_says():
    cases, notes = read(UNTUNED, "m", "n", "k", "dtype", "batch_size", "transA", "transB", "bias")
    assert [case[4:] for case in cases] == [
        (1, False, True, False),
        (1, False, True, True),
        (1, True, False, False),
        (96, False, False, False),
        (1, False, True, False),
    ]
    assert cases[3][:4] == (128, 64, 32, "bfloat16") and notes == []


def test_its_names_may_label_an_ordinary_list():
    assert read("name,notes,M,N,K\nGemmTunableOp_Half_TN,tn_1_2_3,4,5,6", "M", "N", "K")[0] == [(4, 5, 6)]


@pytest.mark.parametrize(
    ("text", "parameters", "said"),
    [
        (UNTUNED, "MN", "work:gemm has no K"),
        (UNTUNED + "GemmTunableOp_Half_TN,tn_4096_16", "MNK", "line 6: can't find a GEMM's sizes"),
        ("GemmTunableOp_Float32,taT_m8_n384_k96", "MNK", "line 1: can't find a GEMM's sizes"),
        ("Validator,PT_VERSION,2.9.0\n", "MNK", "lists no GEMM"),
    ],
    ids=["parameter", "cut short", "another dialect", "empty"],
)
def test_what_is_wrong_is_named(text, parameters, said):
    with pytest.raises(tunefleet.BadInput, match=said):
        read(text, *parameters)
