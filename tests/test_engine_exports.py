"""Exports for vLLM and SGLang: the files' names and rows, the engines' bundled configs, and the user's own files."""

import json
import sys
from pathlib import Path

import pytest
from simulation import SimulatedPool, simulate

import tunefleet
from tunefleet.api import engine_folders, shared_folder
from tunefleet.model import Config, Fields, Key, Target
from tunefleet.reports import engines
from tunefleet.runtime.lookup import Entry, Section
from tunefleet.search_spaces.space import Listed, grid
from tunefleet.workers import protocol

H100 = Target("NVIDIA H100 80GB HBM3", "sm_90", Fields(triton="3.6.0+git"))
H200 = Target("NVIDIA H200 NVL", "sm_90", Fields(triton="3.6.0"))
ON_H100 = "device_name=NVIDIA_H100_80GB_HBM3"
NAME = f"E=8,N=7168,{ON_H100}.json"
OTHER = f"E=64,N=512,{ON_H100}.json"
SGLANG_MOE = "srt/layers/moe/moe_runner/triton_utils/configs"
FP8 = dict(quant="fp8_w8a8", block_shape=[128, 128])


def section(fields, *, target=H100, name="kernel", tiles=None, config=None):
    """Winners that differ in BLOCK_SIZE_M, which ``tiles`` gives for each M."""
    entries = []
    for tokens, tile in (tiles or {128: 64, 16: 16}).items():
        winner = Config({"BLOCK_SIZE_M": tile, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, **(config or {})})
        entries.append(Entry.of(Key(M=tokens, **fields), winner, 5.0, True, {}))
    return Section.of(name, "", target, None, entries, {})


def moe(key=None, **options):
    return section({"E": 8, "N": 7168, "dtype": "bfloat16", **(key or {})}, **options)


def gemm(key=None, **options):
    return section({"N": 512, "K": 7168, "dtype": "float8_e4m3fn", "block_shape": [128, 128], **(key or {})}, **options)


def export(engine, *sections, engine_path=None, output="out"):
    """The paths of the winners' files, and the notes as one text."""
    paths, notes = engine_folders.write(engines.collect(sections, engine), output, engine_path)
    return paths, "\n".join(notes)


def tiles_in(path):
    return {int(tokens): row["BLOCK_SIZE_M"] for tokens, row in json.loads(Path(path).read_text()).items()}


def put(path, tiles):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rows = {tokens: {"BLOCK_SIZE_M": tile, "BLOCK_SIZE_K": 64} for tokens, tile in tiles.items()}
    Path(path).write_text(json.dumps(rows, indent=4) + "\n")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def sglang_reads(configs, name, triton):
    """SGLang tries the running Triton's folder, and then the others from the newest down."""
    found = {tuple(map(int, path.parent.name.split("_")[1:])): path for path in Path(configs).glob(f"*/{name}")}
    return tiles_in(found.get(triton) or found[max(found)])


@pytest.fixture(autouse=True)
def no_real_engine(monkeypatch):
    """Hides an engine that is really installed, unless a test's own comes first on the path."""
    find = engine_folders._installed_packages
    here = Path.cwd()
    monkeypatch.setattr(engine_folders, "_installed_packages", lambda e: [p for p in find(e) if here in p.parents])


@pytest.fixture
def sglang(write, monkeypatch, tmp_path):
    """An installed stand-in, and the folder of its MoE configs."""
    configs = write("raise SystemExit('imported')", "site/sglang/__init__.py").parent / SGLANG_MOE
    put(configs / "triton_3_2_0" / NAME, {16: 1, 4096: 2})
    put(configs / "triton_3_10_0" / NAME, {16: 3, 2048: 4})
    put(configs / "triton_3_2_0" / OTHER, {1: 5})
    put(configs / "triton_3_10_0" / OTHER, {1: 6})
    monkeypatch.syspath_prepend(tmp_path / "site")
    return configs


@pytest.mark.parametrize(
    ("engine", "winners", "path"),
    [
        ("vllm", moe(), NAME),
        ("vllm", moe({"down": True}), f"E=8,N=7168,{ON_H100}_down.json"),
        (
            "vllm",
            moe({"quant": "int4_w4a16", "block_shape": [0, 128]}, target=H200),
            "E=8,N=14336,device_name=NVIDIA_H200,dtype=int4_w4a16.json",
        ),
        (
            "vllm",
            moe(FP8, target=Target("../A/B", "x", Fields())),
            "E=8,N=7168,device_name=.._A_B,dtype=fp8_w8a8,block_shape=[128,128].json",
        ),
        (
            "sglang",
            moe({**FP8, "down": True}),
            f"configs/triton_3_6_0/E=8,N=7168,{ON_H100},dtype=fp8_w8a8,block_shape=[128, 128]_down.json",
        ),
        (
            "vllm",
            gemm(target=H200),
            "N=512,K=7168,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8,block_shape=[128,128].json",
        ),
        (
            "sglang",
            section(dict(N=1, K=2, quant="fp8_w8a8", group_n=32, group_k=64)),
            f"N=1,K=2,{ON_H100},dtype=fp8_w8a8,block_shape=[32, 64].json",
        ),
    ],
)
def test_files_have_the_names_that_their_loaders_read(engine, winners, path):
    assert export(engine, winners)[0] == [f"out/{path}"]
    assert list(tiles_in(f"out/{path}").items()) == [(16, 16), (128, 64)]


@pytest.mark.parametrize(
    ("torch_name", "vllm_name", "is_known"),
    [
        ("AMD Instinct MI300X VF", "AMD_Instinct_MI300X", True),
        ("AMD Instinct MI300X HF", "AMD_Instinct_MI300X_HF", True),
        ("AMD Instinct MI325 OAM", "AMD_Instinct_MI325X", True),
        ("AMD Radeon RX 7900 XT", "AMD_Radeon_RX7900XTX", True),
        ("AMD Radeon AI PRO R9700", "AMD_Radeon_R9700", True),
        ("AMD Radeon Graphics", "AMD_Radeon_Graphics", False),
    ],
)
def test_amd_cards_have_vllms_names_and_only_there(torch_name, vllm_name, is_known):
    target = Target(torch_name, "gfx942", H100.toolchain)
    paths, notes = export("vllm", moe(target=target), gemm(target=target))
    assert paths[0].endswith(f"={vllm_name}.json") and f"={vllm_name}," in paths[1]
    assert ("PCI id" in notes) != is_known
    assert export("sglang", moe(target=target))[0][0].endswith(f"={torch_name.replace(' ', '_')}.json")


@pytest.mark.parametrize(
    ("engine", "build", "config", "expected", "note"),
    [
        ("vllm", moe, {}, dict(GROUP_SIZE_M=1, SPLIT_K=1), "Added GROUP_SIZE_M=1, SPLIT_K=1"),
        ("sglang", moe, dict(GROUP_SIZE_M=8, SPLIT_K=2), dict(GROUP_SIZE_M=8), "Left SPLIT_K out"),
        ("vllm", gemm, dict(variant="tma", num_warps=8), dict(GROUP_SIZE_M=1, num_warps=8), "Left variant out"),
        ("sglang", gemm, dict(SPLIT_K=1, SWAP_AB=False), dict(GROUP_SIZE_M=1), "Left SPLIT_K, SWAP_AB out"),
        ("sglang", gemm, dict(SPLIT_K=4), dict(GROUP_SIZE_M=1, SPLIT_K=4), "Added GROUP_SIZE_M=1"),
    ],
)
def test_rows_have_the_parameters_that_the_engines_kernel_takes(engine, build, config, expected, note):
    (path,), notes = export(engine, build(config=config))
    row = json.loads(Path(path).read_text())["16"]
    assert {name: value for name, value in row.items() if not name.startswith("BLOCK_")} == expected
    assert note in notes


def test_winners_that_do_not_fit_are_named():
    unfit = [
        gemm(name="wide", config={"BLOCK_SIZE_K": 256}),
        gemm({"block_shape": None}, name="unscaled"),
        gemm({"dtype": "int8"}, name="integers"),
        section(dict(N=4), name="norm"),
    ]
    paths, notes = export("vllm", moe(), *unfit)
    assert len(paths) == 1 and all(f"Left out 2 winners of {each.kernel}: " in notes for each in unfit)
    assert "wrong results" in notes
    with pytest.raises(tunefleet.BadInput, match="wrong results"):
        export("sglang", moe(FP8, config={"BLOCK_SIZE_K": 256}))


@pytest.mark.parametrize(
    ("engine", "sections", "message"),
    [
        ("vllm", [moe({"K": 1}), moe({"K": 2}, tiles={16: 32})], "same place.*--tag"),
        ("sglang", [gemm(), gemm(name="rival", tiles={16: 32})], "same place.*one of the kernels"),
        ("vllm", [moe(target=H200), moe(target=Target("NVIDIA H200", "sm_90", Fields()), tiles={16: 32})], "--arch"),
        ("sglang", [moe(), moe({"down": True}, tiles={16: 32})], "same BLOCK_SIZE_M"),
        ("vllm", [moe({"block_shape": [128]})], "two sizes"),
    ],
)
def test_files_that_would_mislead_their_loader_are_refused(engine, sections, message):
    with pytest.raises(tunefleet.BadInput, match=message):
        export(engine, *sections)
    assert not Path("out").exists()


def test_two_models_in_one_file_and_an_idle_down_file_are_pointed_out():
    assert "mixes winners" in export("vllm", moe({"K": 1}), moe({"K": 2}, tiles={1: 32}))[1]
    assert "will ignore" in export("vllm", moe({**FP8, "down": True}))[1]
    notes = export("vllm", moe(FP8), moe({**FP8, "down": True}, tiles={16: 32}, config={"USE_TMA": True}))[1]
    assert "will ignore" not in notes and "will replace BLOCK_SIZE_M" in notes and "mixes" not in notes


def test_sglang_gets_the_winners_and_loses_no_bundled_row_under_any_triton(sglang):
    before = contents("site")
    export("sglang", moe())
    export("sglang", moe({"E": 4}))  # A later export to the folder leaves the first in force.
    for triton in [(3, 2, 0), (3, 6, 0), (3, 7, 0), (3, 10, 0)]:
        assert sglang_reads("out/configs", NAME, triton) == sglang_reads(sglang, NAME, triton) | {16: 16, 128: 64}
        assert sglang_reads("out/configs", OTHER, triton) == sglang_reads(sglang, OTHER, triton)
    assert "sglang" not in sys.modules and contents("site") == before


def tile_at(tiles, tokens):
    return tiles[min(tiles, key=lambda listed: abs(listed - tokens))]


def test_a_new_down_file_keeps_the_rows_that_the_second_gemm_ran_with(sglang):
    (path,), _ = export("sglang", moe({"down": True}, tiles={16: 3}))
    assert tiles_in(path) == {16: 3, 2048: 4}


@pytest.mark.parametrize("tuned", [[moe()], [moe({"down": True})], [moe(), moe({"down": True}, tiles={100: 32})]])
def test_both_gemms_find_one_block_size_at_every_m_under_any_triton(sglang, tuned):
    down_name = NAME.replace(".json", "_down.json")
    put(sglang / "triton_3_2_0" / down_name, {16: 1, 4096: 2})
    assert "Set BLOCK_SIZE_M in configs/triton_3_6_0" in export("sglang", *tuned)[1]
    first = contents("out/configs")
    for triton in [(3, 2, 0), (3, 6, 0), (3, 7, 0), (3, 10, 0)]:
        up, down = (sglang_reads("out/configs", name, triton) for name in (NAME, down_name))
        assert [m for m in range(5000) if tile_at(up, m) != tile_at(down, m)] == []
    export("sglang", *tuned)
    assert contents("out/configs") == first


def test_a_down_file_of_the_users_that_no_longer_fits_is_kept_and_named(sglang):
    path = "out/configs/triton_3_6_0/" + NAME.replace(".json", "_down.json")
    put(path, {16: 99})
    assert "is not tunefleet's" in export("sglang", moe())[1] and tiles_in(path) == {16: 99}


def test_copies_follow_an_upgrade_and_give_way_to_winners(sglang):
    export("sglang", moe())
    put(sglang / "triton_3_2_0" / OTHER, {1: 7})
    (sglang / "triton_3_10_0" / OTHER).unlink()
    assert "Removed 1 outdated file" in export("sglang", moe())[1]
    assert sglang_reads("out/configs", OTHER, (3, 10, 0)) == {1: 7}
    export("sglang", moe({"E": 64, "N": 512}))
    assert sglang_reads("out/configs", OTHER, (3, 2, 0)) == {1: 7, 16: 16, 128: 64}


def test_copies_neither_replace_nor_hide_the_users_files(sglang):
    put(f"out/configs/triton_3_2_0/{OTHER}", {1: 99})
    put(f"out/configs/triton_3_10_0/{NAME}", {1: 98})
    notes = export("sglang", moe())[1]
    assert sglang_reads("out/configs", OTHER, (3, 10, 0)) == {1: 99}
    assert tiles_in(f"out/configs/triton_3_10_0/{NAME}") == {1: 98} and "instead of the new winners" in notes


def test_without_sglang_the_user_is_told_what_to_do_and_it_works():
    notes = export("sglang", moe())[1]
    assert "Do not set SGLANG_MOE_CONFIG_DIR" in notes and "--engine-path" in notes
    put(f"elsewhere/sglang/{SGLANG_MOE}/triton_3_2_0/{OTHER}", {1: 5})
    assert "Do not set" not in export("sglang", moe(), engine_path="elsewhere")[1]
    assert sglang_reads("out/configs", OTHER, (3, 6, 0)) == {1: 5}
    with pytest.raises(tunefleet.BadInput, match="none of SGLang's configs"):
        export("sglang", moe(), engine_path="out")


def test_vllms_bundled_rows_are_kept_and_its_own_files_never_replaced():
    configs = Path("vllm/model_executor/layers/fused_moe/configs")
    put(configs / NAME, {16: 1, 4096: 2})
    (path,), notes = export("vllm", moe(), engine_path="vllm")
    assert tiles_in(path) == {16: 16, 128: 64, 4096: 2} and "keeps 1 row" in notes
    assert all("SPLIT_K" in row for row in json.loads(Path(path).read_text()).values())
    with pytest.raises(tunefleet.BadInput, match="did not write"):
        export("vllm", moe(), engine_path="vllm", output=configs)


def test_only_what_an_export_wrote_is_replaced():
    put(f"out/{OTHER}", {1: 99})
    (path,), _ = export("vllm", moe())
    assert "no longer has rows for M=128" in export("vllm", moe(tiles={16: 32}))[1] and tiles_in(path) == {16: 32}
    Path(path).write_text(Path(path).read_text().replace("32", "48"))
    before = contents("out")
    for in_the_way in (moe(), moe({"E": 64, "N": 512})):
        with pytest.raises(tunefleet.BadInput, match="did not write"):
            export("vllm", gemm(), in_the_way)
    assert contents("out") == before


def test_a_folder_of_the_first_release_is_updated_with_a_backup(write):
    old = json.dumps({"16": {"BLOCK_SIZE_K": 64, "BLOCK_SIZE_M": 8, "BLOCK_SIZE_N": 64}}, indent=4) + "\n"
    write(old, f"out/{NAME}")
    (path,), _ = export("vllm", moe())
    assert tiles_in(path) == {16: 16, 128: 64} and Path(f"{path}.1.bak").read_text() == old


def test_an_export_that_was_cut_short_can_be_run_again(monkeypatch):
    write_whole = shared_folder.write_whole

    def full_disk(path, text):
        if path.name.startswith("N="):
            raise tunefleet.BadInput("no space")
        write_whole(path, text)

    export("vllm", moe(), gemm())
    with monkeypatch.context() as patch, pytest.raises(tunefleet.BadInput, match="no space"):
        patch.setattr(shared_folder, "write_whole", full_disk)
        export("vllm", moe(tiles={16: 32}), gemm(tiles={16: 32}))
    paths, _ = export("vllm", moe(tiles={16: 128}), gemm(tiles={16: 128}))
    assert [tiles_in(path) for path in paths] == [{16: 128}] * 2


def test_the_command_counts_what_it_wrote_and_says_how_to_serve_it(cli):
    class Pool(SimulatedPool):
        def discover(self, case):
            found = super().discover(case)
            fields = {16: dict(E=8), 32: dict(K=64, **FP8), 48: {}}[case.params["N"]]
            key = protocol.KernelKey("simulated:kernel", Key(M=1, **case.params, **fields))
            space = Listed(grid(BLOCK_SIZE_M=[16, 32, 64], BLOCK_SIZE_N=[64], BLOCK_SIZE_K=[64]))
            return protocol.Discovered(
                protocol.PinnedCase(case), (protocol.KernelInfo(key, "1:0", space, default=None),), found.basis
            )

    simulate(None, 3, pool_class=Pool, configs=1)
    said = cli("export --format vllm -o out").out
    for part in ("Wrote 2 winners", "Left out 1 winner", "--moe-backend triton", "--linear-backend triton", "cp -b"):
        assert part in said
    assert len(tunefleet.export("out", format="vllm").files) == 2
    with pytest.raises(tunefleet.BadInput, match="goes with"):
        tunefleet.export("tuned.json", engine_path="out")
