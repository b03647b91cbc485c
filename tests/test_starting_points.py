"""``--start-from``: which configs are taken from other tools' files, and what jobs and tables make of them."""

import gzip
import json
import pickle
import sys
from pathlib import Path

import pytest
import warm_start

import tunefleet
from tunefleet.api import submitting
from tunefleet.api.queries import trials
from tunefleet.model import Config, Fields, Key, Target
from tunefleet.runtime import table
from tunefleet.runtime.lookup import Entry, Section
from tunefleet.search_spaces.fitting import Misfit, fit
from tunefleet.search_spaces.space import Listed
from tunefleet.starting_points.matching import StartingPoints
from tunefleet.workers import protocol as p

H100 = Target("NVIDIA H100 80GB HBM3", "sm_90", Fields())
TILES = tunefleet.grid(BM=[16, 32], num_warps=[4, 8])
MOE_FILE = "E=8,N=64,device_name=NVIDIA_H100_80GB_HBM3.json"


def save(name, data):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps(data))
    return name


def rows(**sizes):
    return {tokens.lstrip("_"): dict(BLOCK_SIZE_M=size, GROUP_SIZE_M=1) for tokens, size in sizes.items()}


def triton_config(**kwargs):
    return dict(kwargs=kwargs, num_warps=8, num_ctas=1, num_stages=3, maxnreg=None, pre_hook=None, ir_override=None)


def taken(path, key, *, space=TILES, kernel="ops:matmul", target=H100, **about):
    """The first parameter and the match of each starting point, and the reason for each file that gave none."""
    offered = StartingPoints([path])
    info = p.KernelInfo(p.KernelKey(kernel, Key(key)), "", space, default=None, **about)
    starts = offered.for_kernel(info, target, space, [path])
    reasons = {Path(each.file).name: each.reason for each in offered.unused()}
    return [(next(iter(start.config.values())), start.match) for start in starts], reasons


def test_an_engines_folder_gives_the_row_that_the_engine_would_run():
    device = "device_name=NVIDIA_H100_80GB_HBM3"
    names = [
        f"E=8,N=64,{device}",
        f"E=8,N=64,{device},dtype=fp8_w8a8,block_shape=[128, 128]",
        f"E=8,N=64,{device},dtype=fp8_w8a8,block_shape=[128, 128]_down",
        f"E=8,N=128,{device},dtype=int4_w4a16",
        "E=8,N=64,device_name=NVIDIA_H200",
        f"N=64,K=256,{device},dtype=fp8_w8a8,block_shape=[128,128]",
    ]
    for number, name in enumerate(names, 1):
        save(
            f"configs/{name}.json",
            {"triton_version": "3.6.0", "512": None, **rows(_1=number, _16=10 * number, _64=100 * number)},
        )

    def chosen(target=H100, **key):
        return taken("configs", key, space=tunefleet.grid(BLOCK_SIZE_M=[16]), target=target)

    moe = dict(E=8, N=64, K=256, dtype="bfloat16")
    fp8 = {**moe, "dtype": "float8_e4m3fn", "block_shape": [128, 128]}
    starts, reasons = chosen(M=16, **moe)
    assert starts == [(10, "exact")] and len(reasons) == 5
    assert "another file is nearer" in reasons[f"{names[4]}.json"]
    assert "a GEMM with N=64 K=256" in reasons[f"{names[5]}.json"]
    assert chosen(M=39, **moe)[0] == [(10, "nearest")]  # By ratio, 64 would be nearer.
    assert chosen(M=64, **fp8)[0] == [(200, "exact")]
    assert chosen(M=64, down=True, **fp8)[0] == [(300, "exact")]
    assert chosen(M=1, quant="int4_w4a16", **moe)[0] == [(4, "exact")]
    assert chosen(Target("NVIDIA H200 NVL", "sm_90", Fields()), M=1, **moe)[0] == [(5, "exact")]
    assert chosen(Target("cpu", "cpu", Fields()), M=1, **moe)[0] == [(1, "other-device"), (5, "other-device")]
    del fp8["E"]
    assert chosen(M=1, **fp8)[0] == [(6, "exact")]
    assert chosen(M=1, **{**moe, "E": 16})[0] == []


def test_an_engines_file_keeps_its_sizes_in_another_letter_case():
    save(f"lower/{MOE_FILE.lower()}", rows(_1=16))
    space = tunefleet.grid(BLOCK_SIZE_M=[16], GROUP_SIZE_M=[1])
    assert [size for size, _ in taken("lower", dict(M=1, E=8, N=64), space=space)[0]] == [16]
    assert taken("lower", dict(M=1, E=8, N=99), space=space)[0] == []


def test_tritons_cache_and_flas_files_are_matched_by_function_and_key():
    failed = [triton_config(BM=1), [float("inf")] * 3]
    for folder, key, size in [("A", [256, True, "torch.float16"], 16), ("B", ["4096", "True", "torch.float16"], 64)]:
        timings = [failed, [triton_config(BM=2), [0.9, 0.1, 1.0]], [triton_config(BM=size), [0.5, 0.4, 0.6]]]
        save(f"cache/{folder}/matmul.autotune.json", dict(key=key, configs_timings=timings))
    save("cache/C/softmax.autotune.json", dict(key=[1], configs_timings=timings))
    save("cache/C/hopeless.autotune.json", dict(key=[1], configs_timings=[failed]))
    for name in ("__grp__matmul", "matmul"):
        save(f"cache/D/{name}.json", dict(hash="1f"))
    starts, reasons = taken("cache", {}, call_key=("4096", "True", "torch.float16", "torch.float16"))
    assert starts == [(64, "exact")]
    assert reasons == {
        "matmul.autotune.json": "another file is nearer to the job's keys and devices",
        "softmax.autotune.json": "it is for softmax, which the job does not tune",
        "hopeless.autotune.json": "it has no valid config",
    }
    assert taken("cache", {}, call_key=("512", "True", "torch.float16"))[0] == [(16, "nearest")]
    wrapper = dict(kernel="ops:wrapper", is_tunable=True, call_key=("1",))
    assert taken("cache", {}, **wrapper)[0] == []
    assert taken("cache", {}, **wrapper, function_names=("wrapper", "softmax"))[0] == [(64, "exact")]
    assert taken("cache/C/softmax.autotune.json", {}, **wrapper)[0] == [(64, "exact")]

    entries = {"5d41": dict(autotune_key=[64, "torch.bfloat16"], config=triton_config(BM=32))}
    fla = dict(kernel_name="matmul", default_config=triton_config(BM=16), autotune_entries=entries)
    save("fla/NVIDIA_H100_80GB_HBM3/matmul.json", fla)
    save("fla/NVIDIA_H20/3.6.0/matmul.json", triton_config(BM=8))
    assert taken("fla", {}, call_key=("64", "torch.bfloat16"))[0] == [(32, "exact")]
    assert taken("fla", {}, call_key=("64", "torch.float32"))[0] == [(16, "unknown")]
    assert taken("fla/NVIDIA_H20", {})[0] == [(8, "other-device")]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_tilelangs_cache_t4_and_tables():
    save("tl/a/best_config.json", dict(BM=64, num_warps=4))
    save("tl/a/latency.json", dict(latency=0.1, ref_latency=None))
    save("tl/b/best_config.json", dict(BM=128, threads=256))
    Path("tl/a/function.pkl").write_bytes(pickle.dumps(Trap()))
    Path("tl/a/renamed.json").write_bytes(pickle.dumps(Trap()))
    starts, reasons = taken("tl", dict(M=1))
    assert starts == [(64, "unknown")] and "has no parameter threads" in reasons["best_config.json"]
    assert "pickle" in reasons["renamed.json"] and not Path("unpickled").exists()

    def result(size, invalidity, time):
        measured = [dict(name="time", value=time, unit="")]
        config = dict(BM=size, num_warps=4.0)
        return dict(configuration=config, times={}, invalidity=invalidity, correctness=1, measurements=measured)

    results = [result(1, "correctness", 0.1), result(2, "runtime", "Failed"), result(3, "correct", 2)]
    t4 = save("results.json", dict(schema_version="1.0.0", results=[*results, result(4, "correct", 1.5)]))
    Path("results.json.gz").write_bytes(gzip.compress(Path(t4).read_bytes()))
    assert taken(t4, dict(M=1))[0] == taken("results.json.gz", dict(M=1))[0] == [(4, "unknown")]

    entries = [Entry.of(Key(M=M, dtype="float16"), Config(BM=M, num_warps=4), 1.0, True, {}) for M in (16, 256)]
    sections = [Section.of(name, "f", H100, None, entries, {}) for name in ("ops:matmul", "ops:softmax")]
    Path("tuned.json").write_text(table.dumps(sections))
    left = {"tuned.json": "it is for ops:softmax, which the job does not tune"}
    assert taken("tuned.json", dict(M=256, dtype="float16")) == ([(256, "exact")], left)
    assert taken("tuned.json", dict(M=100, dtype="float16"))[0] == [(256, "nearest")]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (dict(BM="64", mode="a", fast=1, num_ctas=1), (dict(BM=64, mode="a", fast=True, num_warps=4), ())),
        (dict(BM=16.0, mode="fp16", kpack=2), (dict(BM=16, mode="float16", fast=True, num_warps=4), ("kpack", "fast"))),
        (dict(BM=16, mode="c"), "its mode is one of a, float16, and not 'c'"),
        (dict(BM=16, mode="a", fast=False), "its fast is one of True"),
        (dict(BM=16.5, mode="a"), "not 16.5"),
        (dict(mode="a"), "needs a value for BM"),
        (dict(BM=16, mode="a", BN=2), "no parameter BN"),
        (dict(num_stages=2), "its parameters are BM, mode"),
    ],
)
def test_only_numbers_may_leave_the_space(given, expected):
    space = tunefleet.grid(BM=[16, 32], mode=["a", "float16"], fast=[True], num_warps=[4, 8])
    if isinstance(expected, str):
        with pytest.raises(Misfit, match=expected):
            fit(given, space)
        return
    config, changes = fit(given, space)
    assert config == Config(expected[0])
    assert tuple(change.split()[1].partition("=")[0] for change in changes) == expected[1]


def test_a_parameter_that_only_some_configs_have_stays_out():
    space = Listed([Config(BM=1), Config(BM=2, maxnreg=64)])
    assert fit(dict(BM=1, maxnreg=None), space).config == Config(BM=1)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "no such file"),
        (pickle.dumps(Trap()), "pickle, which is never loaded"),
        (pickle.dumps(Trap(), 0), "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"\n", "it is empty"),
        (b'{"1": {"inputs": {}}}', "no config file of vLLM"),
        (b"[1]", "no config file of vLLM"),
        (b'{"1": {"BM": 1}, "two": {}}', "damaged"),
        (b'{"1": {"BM": NaN}}', "not finite"),
        (b'{"configs_timings": [[{}, [1]]]}', "'kwargs' is missing"),
        (b'{"format": "tunefleet-table", "version": 99}', "newer tunefleet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_before_any_work(workloads, content, said):
    if content is not None:
        Path("bad.json").write_bytes(content)
    with pytest.raises(tunefleet.BadInput, match=f"can't start from bad.json: .*{said}"):
        tunefleet.tune("moe_like.py:layer", dict(M=1), start_from=Path("bad.json"))
    assert not Path("store.db").exists() and not Path("unpickled").exists()


def test_starting_points_go_first_are_checked_and_give_the_gain(cli, workloads):
    save(f"configs/{MOE_FILE}", rows(_1=32, _2=48, _3=24, _4=12))
    save("configs/E=4,N=64,device_name=X.json", rows(_1=16))
    save("best_config.json", dict(threads=128))
    line = "tune moe_like.py:layer M=1,2,3,4 --start-from configs --start-from best_config.json"
    job = cli.json(line)
    assert [winner["config"]["BLOCK_SIZE_M"] for winner in job["winners"]] == [32] * 4
    started = job["starting_points"]
    assert [each["status"] for each in started] == ["ok", "wrong", "refused", "ok"]
    assert [each["in_space"] for each in started] == [True, False, False, False]
    assert started[0]["gain"] == 0 and started[3]["gain"] > 0.5
    assert started[3]["time_us"] / job["winners"][3]["time_us"] == pytest.approx(1 + started[3]["gain"])
    first = min((trial for trial in trials() if trial.key["M"] == 1), key=lambda trial: trial.id)
    assert first.config["BLOCK_SIZE_M"] == 32
    assert [each["file"] for each in job["unused"]] == ["best_config.json", "configs/E=4,N=64,device_name=X.json"]
    assert [finding["kind"] for finding in job["findings"]] == ["skipped"] * 3

    again = cli(line.replace("1,2,3,4", "4"))
    assert "Gain over configs: " in again.out and "0 trials measured" in again.out and "outside the space" in again.out
    assert "no parameter threads" in again.err and "a fused MoE with E=4 N=64" in again.err


@pytest.mark.parametrize("store", ["postgresql"], indirect=True)
def test_a_winner_from_outside_the_space_is_served_and_outlives_the_flag(workloads, store):
    def winner(workload="layer", **options):
        (found,) = tunefleet.tune(f"moe_like.py:{workload}", dict(M=4), **options).winners
        return found.config["BLOCK_SIZE_M"]

    assert winner("other_values") == 32
    job = tunefleet.tune("moe_like.py:layer", dict(M=4), start_from=save(MOE_FILE, rows(_4=192)))
    assert (job.winners[0].config["BLOCK_SIZE_M"], job.measured) == (192, 4)  # It ran on the earlier case too.
    assert job.starting_points[0].gain == 0 and "outside the space" in job.winners[0].flags[-1]
    tunefleet.export("tuned.json")
    code = """if True:
        import time, tunefleet, moe_like
        tunefleet.use("tuned.json")
        time.sleep = lambda seconds: print(round(0.32 / seconds))
        assert moe_like.experts([1] * 4, 8, 64) == 4 and moe_like.experts([1] * 5, 8, 64) == 5
    """
    served = warm_start.python("-c", code, imports=[warm_start.COMMANDS])
    assert served.stdout.split() == ["192", "32"], served.stderr

    assert tunefleet.best("experts", dict(M=5))[0].config["BLOCK_SIZE_M"] == 32

    source = Path("moe_like.py")
    source.write_text(source.read_text().replace("0.32", "0.321"))
    assert winner() == 192
    source.write_text(source.read_text().replace("!= 24", "not in (24, 192)"))
    assert winner(start_from=MOE_FILE) == 32


def test_a_sweep_file_and_a_rollback(workloads, write):
    save("night/all.json", rows(_1=32))
    save("night/own.json", rows(_1=192))
    entry = '[[sweep]]\nworkload = "../moe_like.py:layer"\ncases = [{{ M = {} }}]\n'
    text = f'start_from = "all.json"\n{entry.format(2)}'
    write(text, "night/nightly.toml")
    assert len(tunefleet.sweep("night/nightly.toml").starting_points) == 1
    write(f'{text}start_from = ["own.json"]', "night/nightly.toml")

    def own(**options):
        job = tunefleet.sweep("night/nightly.toml", **options)
        (start,) = [each for each in job.starting_points if each.source.endswith("own.json")]
        sizes = [each.config["BLOCK_SIZE_M"] for each in job.winners if each.key == start.key]
        return start.key["M"], start.status, start.message, sizes

    assert own(dry_run=True)[:2] == (2, "planned")
    assert own() == (2, "ok", "", [192])
    tunefleet.rollback("experts", dict(M=2))
    assert own()[1::2] == ("skipped", [32])


def test_a_rollback_restores_a_winner_from_outside_the_space(workloads):
    for size in (64, 640):
        tunefleet.tune("moe_like.py:layer", dict(M=4), start_from=save(MOE_FILE, rows(_4=size)), trials=1)
    tunefleet.rollback("experts", dict(M=4))
    tunefleet.export("tuned.json")
    (section,) = table.loads(Path("tuned.json").read_bytes(), "tuned.json")
    assert [json.loads(text)["BLOCK_SIZE_M"] for text in section.outside_space] == [64]


@pytest.mark.backend
def test_a_recorded_librarys_pruner_has_the_last_word(cli, workloads, write):
    write("import library, torch\nfor n in (32, 40): library.doubled(torch.ones(n))\nprint(library.launches)", "run.py")
    cli(["record", "-o", "m.rec", "--", sys.executable, "run.py"])
    for n, block in ((32, 32), (40, 48)):
        timings = [[{**triton_config(BLOCK=block), "num_warps": 2, "maxnreg": 64}, [1, 1, 1]]]
        save(f"cache/{n}/scale.autotune.json", dict(key=[n, *["torch.float32"] * 2], configs_timings=timings))
    job = tunefleet.tune("m.rec", start_from="cache")
    assert [(each.match, each.status) for each in job.starting_points] == [("exact", "ok"), ("exact", "refused")]
    assert [winner.config["BLOCK"] for winner in job.winners] == [32, 8]
    tunefleet.export("tuned.json")
    assert "'BLOCK': 32" in cli(["run", "--strict", "--table", "tuned.json", "--", sys.executable, "run.py"]).out


def test_past_tables_stand_ins_and_trimmed_tables_know_what_is_outside_the_space(workloads):
    def tune(M, size):
        return tunefleet.tune("moe_like.py:layer", dict(M=M), start_from=save(MOE_FILE, rows(_4=size))).job

    def exported(**options):
        """The size that wins at each M, and those that the table marks as outside the space."""
        (section,) = table.loads(tunefleet.export(**options).text.encode(), "exported")
        sizes = {entry.key["M"]: entry.config["BLOCK_SIZE_M"] for entry in section.entries(section.sorted_keys())}
        return sizes, sorted(json.loads(text)["BLOCK_SIZE_M"] for text in section.outside_space)

    first = tune(4, 96)
    tune(4, 640)
    tune(8, 26)
    assert exported(job=first) == ({4: 96}, [96])
    assert exported(max_configs=1) == ({4: 32, 8: 32}, [])
    assert tunefleet.best("experts", dict(M=5))[0].config["BLOCK_SIZE_M"] == 32
    tunefleet.ban("experts", dict(M=8))
    assert exported() == ({4: 640, 8: 26}, [26, 640])


def test_a_stores_address_is_refused_without_its_password(workloads, write):
    address = "postgresql://team:secret@db.invalid/tuning"
    write(f'start_from = "{address}"\n[[sweep]]\nworkload = "moe_like.py:layer"', "nightly.toml")
    for attempt in (
        lambda: tunefleet.tune("moe_like.py:layer", dict(M=1), start_from=address),
        lambda: tunefleet.sweep("nightly.toml"),
        lambda: submitting.submit(["tune", "--start-from", address], None, Path(), None, print),
    ):
        with pytest.raises(tunefleet.BadInput, match="not an address") as refusal:
            attempt()
        assert "secret" not in str(refusal.value)


def test_submit_ships_the_configs_and_nothing_else(tmp_path, monkeypatch):
    save("cache/a/best_config.json", dict(BM=64, num_warps=4))
    Path("cache/a/function.pkl").write_bytes(b"")
    Path("project").mkdir()

    def on_the_head(address, words, folder, store, log, variables, packages):
        (package,) = packages
        monkeypatch.syspath_prepend(package.parent)
        assert [file.name for file in package.rglob("*.*")] == ["best_config.json"]
        assert taken(words[2], {})[0] == [(64, "unknown")] and words[4] == "/only/on/the/head"
        return 7

    monkeypatch.setattr(submitting.ray_jobs, "submit", on_the_head)
    words = ["tune", "--start-from=../cache", "--start-from", "/only/on/the/head"]
    assert submitting.submit(words, None, Path("project"), None, print) == 7
