"""Exported tables, the lookup, and the runtime that serves from them."""

import concurrent.futures
import csv
import importlib
import json
import math
import random
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import replay
from conftest import ROOT
from simulation import simulate

import tunefleet
from tunefleet.api.queries import trials
from tunefleet.model import Config, Fields, Key, Target, geomean
from tunefleet.reports import formats, trimming
from tunefleet.runtime import hardware, server, table
from tunefleet.runtime.fingerprint import fingerprint
from tunefleet.runtime.lookup import FAILED, Entry, Section
from tunefleet.runtime.misses import read_misses
from tunefleet.runtime.nearest import PointIndex
from tunefleet.scheduler.options import Options

CPU = Target(hardware.cpu_model(), "cpu", Fields())
H100 = Target("NVIDIA H100 80GB HBM3", "sm_90", Fields(triton="3.6.0+git"))


@pytest.fixture(autouse=True)
def serving_off():
    yield
    tunefleet.use(None)


@tunefleet.tunable(
    space=tunefleet.grid(tile=[1, 2, 4, 8], kind=[np.float32]),
    key=lambda x: dict(N=len(x)),
    where=lambda config, N: N % config["tile"] == 0 and N != 99,
    default=dict(tile=1, kind=None),
    name="kernel",
)
def kernel(x, *, config):
    return config


def entry(key, **slowdowns):
    by_text = {Config(tile=int(name[1:]), kind="float32").text: slowdown for name, slowdown in slowdowns.items()}
    return Entry.of(Key(key), Config.parse(min(by_text, key=by_text.get)), 5.0, True, by_text)


def section(target=CPU, version=None):
    usual = dict(dtype="float64", layout="contiguous")
    entries = [
        entry(dict(N=16, **usual), t2=1, t4=1.05, t8=3),
        entry(dict(N=64, **usual), t8=1, t4=1.05, t2=3, t1=FAILED),
    ]
    return Section.of("kernel", version or fingerprint(kernel.function, kernel.key), target, None, entries, {})


def save(*sections):
    Path("tuned.json").write_text(table.dumps(sections))
    return "tuned.json"


def tile(size, dtype="float64", step=1):
    return kernel(np.zeros(size * step, dtype)[::step])["tile"]


def test_exact_then_least_expected_slowdown_then_default_and_never_what_where_refuses():
    tunefleet.use(save(section()))
    assert [tile(16), tile(64), tile(32), tile(30), tile(31)] == [2, 8, 4, 2, 1]
    assert tile(64, "float32") == tile(64, step=2) == 1  # Neither dtype nor layout is crossed.
    assert kernel(np.zeros(16))["kind"] is np.float32  # The space's own object, not its name.
    with pytest.raises(tunefleet.NoAnswer, match="`where` refuses its default"):
        tile(99)


@pytest.mark.parametrize(
    ("device", "served", "match"), [("h100", 8, "exact"), ("H200", 8, "other-device"), ("a100", 1, "default")]
)
def test_another_model_of_the_architecture_stands_in_and_each_choice_is_logged_once(
    monkeypatch, capsys, device, served, match
):
    monkeypatch.setenv("TUNEFLEET_LOG", "1")
    tunefleet.use(save(section(H100)), device=device)
    assert tile(64) == tile(64) == served
    (line,) = capsys.readouterr().err.splitlines()
    assert f"({match}:" in line


def test_entries_for_a_changed_kernel_are_skipped_with_one_warning_unless_wanted():
    path = save(section(version="1:older"))
    tunefleet.use(path)
    with pytest.warns(UserWarning, match="the kernel has changed") as warned:
        assert [tile(16), tile(64)] == [1, 1]
    assert len(warned) == 1
    tunefleet.use(path, allow_stale=True)
    assert tile(64) == 8


def test_entries_for_a_changed_compiler_are_skipped_only_for_kernels_that_use_it():
    import triton

    uses = tunefleet.tunable([dict(tile=2, kind="float32")], default=dict(tile=1), key=kernel.key, name="uses")(
        lambda x, *, config: triton.cdiv(1, 1) and config
    )
    old = Target(CPU.device, "cpu", Fields(triton="2.0"))
    other = section(old, fingerprint(uses.function, uses.key))
    other.kernel = "uses"
    tunefleet.use(save(section(old), other))
    with pytest.warns(UserWarning, match=r"tuned with triton 2\.0"):
        assert (uses(np.zeros(16))["tile"], tile(16)) == (1, 2)


def test_a_stored_config_can_be_pinned_and_typos_are_refused():
    assert kernel(np.zeros(4), config=dict(tile=2, kind="float32"))["kind"] is np.float32
    simulate(None, 1, configs=3)
    for options in (dict(tag="typo"), dict(device="nope")):
        with pytest.raises(tunefleet.BadInput, match=next(iter(options.values()))):
            tunefleet.use("store.db", **options)


def test_threads_agree_and_the_memo_is_bounded(monkeypatch):
    monkeypatch.setattr(server, "MEMO_SIZE", 20)
    tunefleet.use(save(section()))
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        first, *others = threads.map(lambda _: [tile(size) for size in range(1, 99)], range(8))
    assert all(other == first for other in others) and len(tunefleet.backends.interception.server.memo) <= 28


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-40], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: text.replace('"tile": 8', '"tile": 16'), "was edited"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer tunefleet"),
        (
            lambda text: text.replace('"checksum"', '"was"').replace('"verified": true', '"verified": 1'),
            "damaged: 1 is not a bool",
        ),
        (lambda text: text.replace('"kernels"', "kernels"), "not valid JSON"),
        (lambda text: "[]", "not a tunefleet table"),
    ],
)
def test_a_damaged_table_is_refused_with_the_cause(damage, cause):
    path = Path(save(section()))
    path.write_text(damage(path.read_text()))
    with pytest.raises(tunefleet.BadInput, match=cause):
        tunefleet.use(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_saved_on_windows_loads(encoding):
    path = Path(save(section()))
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    tunefleet.use(path)
    assert tile(64) == 8


def test_a_host_with_only_the_standard_library_serves_and_counts_misses(cli, workloads, tmp_path):
    cli("tune plain.py:sums N=8,64")
    assert cli("export").out == cli("export").out and "Wrote 2 winners" in cli("export -o tuned.json").out
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    source = tmp_path / "source"
    shutil.copytree(ROOT / "tunefleet", source / "tunefleet")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", "bare/bin/python", "install", "-q", "--no-deps", source], check=True
    )
    code = """if 1:
        import sys, tunefleet, plain
        if len(sys.argv) > 1:
            tunefleet.use("tuned.json", misses="misses.jsonl")
        for size in [8] + [20] * 50:
            plain.total([1] * size)
    """
    served = subprocess.run(
        ["bare/bin/python", "-c", code],
        env=dict(TUNEFLEET_TABLE="tuned.json", TUNEFLEET_LOG="1"),
        capture_output=True,
        text=True,
    )
    assert [served.stderr.count(word) for word in ("wait_ms=1", "(exact:", "(nearest:")] == [2, 1, 1], served.stderr
    processes = [subprocess.Popen(["bare/bin/python", "-c", code, "count"], env={}) for _ in range(6)]
    assert [process.wait() for process in processes] == [0] * 6
    assert [(miss["kernel"], miss["key"], miss["count"]) for miss in read_misses("misses.jsonl")] == [
        ("plain:total", {"N": 20}, 300)
    ]


def test_the_log_of_misses_is_bounded(monkeypatch):
    monkeypatch.setattr("tunefleet.runtime.misses.MAX_KEYS", 5)
    tunefleet.use(misses="misses.jsonl")
    for size in (50, 50, *range(1, 20)):
        tile(size)
        tunefleet.backends.interception.server.misses.flush()
    misses = read_misses("misses.jsonl")
    assert len(misses) == 5 and (misses[0]["key"]["N"], misses[0]["count"]) == (50, 2)


def test_best_and_a_table_answer_alike_and_neighbours_have_timed_each_others_winners():
    _, _, studies = simulate(None, 8, options=Options(strategy="guided"), configs=500)
    tried = {(trial.key["N"], trial.config) for trial in trials()}
    assert len(tried) < 8 * 250 and all(
        (study.plan.kernel_key.key["N"] + 16, study.winner.config) in tried for study in studies[:-1]
    )
    (loaded,) = table.loads(tunefleet.export().text.encode(), "exported")
    for size in (5, 40, 100, 999):
        assert tunefleet.best("kernel", dict(N=size))[0].config == next(loaded.choices(Key(N=size))).config


def test_tune_gives_each_case_its_trials_and_a_pinned_function(workloads, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    small, large = tunefleet.tune("plain.py:sums", [dict(N=4), dict(N=8)]).cases
    assert (len(small.trials), len(large.trials), small.config["wait_ms"]) == (
        3,
        6,
        1,
    ) and small.baseline_us < small.time_us
    assert small.function([1, 2, 3, 4]) == 10
    slept = []
    monkeypatch.setattr(importlib.import_module("time"), "sleep", slept.append)
    small.function([1, 2, 3, 4])
    assert slept == [0.001]
    del sys.modules["plain"]


def test_the_index_finds_the_nearest_points():
    rng = random.Random(0)
    points = [(float(rng.randrange(12)), rng.random(), 3.0) for _ in range(500)]
    index = PointIndex(points)
    for point in [(rng.uniform(-2, 14), rng.random(), 0.0) for _ in range(50)]:
        assert index.nearest(point, 5) == sorted((math.dist(point, other), i) for i, other in enumerate(points))[:5]


def test_a_few_configs_cover_all_shapes(cli):
    landscape = replay.read(ROOT / "benchmarks/landscapes/gemm_h100.csv.gz")
    whole = replay.section_of(landscape, list(landscape.times))
    for count, limit in ((1, 1.28), (6, 1.01)):
        few, cover = trimming.limit_configs(whole, count)
        entries = few.entries(few.sorted_keys())
        assert len({text for entry in entries for text in entry.slowdowns}) == len(cover.configs) == count
        assert cover.mean_slowdown == pytest.approx(
            geomean(landscape.slowdown(e.key, e.config) for e in entries), abs=1e-3
        )
        assert cover.mean_slowdown < limit
    simulate(None, 4, configs=30)
    assert "1 config, " in cli("export -o one.json --max-configs 1").out


def moe(target=H100, name="moe", tiles=(16, 64), **fields):
    def one(tokens, tile):
        config = Config(BLOCK_SIZE_M=tile, BLOCK_SIZE_N=64, BLOCK_SIZE_K=64, GROUP_SIZE_M=1, num_warps=4, num_stages=3)
        return Entry.of(Key({"M": tokens, "E": 8, "N": 7168, "dtype": "bfloat16", **fields}), config, 5.0, True, {})

    return Section.of(name, "", target, None, [one(128, tiles[1]), one(16, tiles[0])], {})


def test_users_text_stays_text_in_code_and_in_a_spreadsheet():
    hostile = moe(name='=cmd()\nraise SystemExit("', act="@SUM(A1)", offset=-3)
    Path("tuned.py").write_text(formats.python([hostile]))
    _, by_key, configs = (value for name, value in runpy.run_path("tuned.py").items() if name.isupper())
    assert (
        [config.all_kwargs()["BLOCK_SIZE_M"] for config in configs]
        == [c["BLOCK_SIZE_M"] for c in by_key.values()]
        == [16, 64]
    )
    row = next(csv.DictReader(formats.csv([hostile]).splitlines(keepends=True)))
    assert (row["kernel"][:3], row["key.act"], row["key.offset"]) == ("'=c", "'@SUM(A1)", "-3")


def test_t4_holds_every_trial(cli):
    simulate(None, 2, configs=30)
    documents = [json.loads(Path(path).read_text()) for path in cli.json("export --format t4 -o out")["files"]]
    results = [result for document in documents for result in document["results"]]
    assert len(results) == 60 and {(r["invalidity"], r["correctness"]) for r in results} == {
        ("correct", 1),
        ("correctness", 0),
    }
    assert "store itself" in cli("export -o store.db", code=2).err and "-o" in cli("export --format t4", code=2).err
