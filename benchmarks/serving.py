"""What the serving runtime and the queries cost. Needs no GPU."""

import compileall
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

ROOT = str(Path(__file__).resolve().parents[1])
sys.path.insert(0, ROOT)

import torch  # noqa: E402
from simulation import simulate  # noqa: E402

import tunefleet  # noqa: E402
from tunefleet.model import Config, Fields, Key, Target  # noqa: E402
from tunefleet.runtime import hardware, table  # noqa: E402
from tunefleet.runtime.fingerprint import fingerprint  # noqa: E402
from tunefleet.runtime.lookup import Entry, Section  # noqa: E402

SPACE = tunefleet.grid(BM=[16, 32, 64, 128], BN=[32, 64, 128, 256], BK=[32, 64], num_warps=[4, 8])


@tunefleet.tunable(
    SPACE, key=lambda a, b: dict(M=a.shape[0], N=b.shape[1], K=a.shape[1]), where=lambda c, K: c["BK"] <= K
)
def matmul(a, b, *, config):
    return config


counted = tunefleet.tunable(SPACE, key=matmul.key, default=SPACE[0], name="counted")(matmul.function)


def write_table(path: str) -> None:
    rng, entries = random.Random(0), []
    for M, N, K in itertools.product(range(16, 1616, 16), range(256, 2816, 256), range(256, 2816, 256)):
        slowdowns = {config.text: 1 + rng.random() for config in SPACE}
        key = Key(M=M, N=N, K=K, dtype="float32", layout="contiguous")
        entries.append(Entry.of(key, Config.parse(min(slowdowns, key=slowdowns.get)), 10.0, True, slowdowns))
    target = Target(hardware.cpu_model(), "cpu", Fields())
    Path(path).write_text(
        table.dumps([Section.of(matmul.name, fingerprint(matmul.function, matmul.key), target, None, entries, {})])
    )


def per_call_us(call) -> float:
    return min(timeit.repeat(call, number=20_000, repeat=15)) / 20_000 * 1e6


def process_ms(arguments: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, *arguments], check=True, capture_output=True, env={**os.environ, "PYTHONPATH": ROOT}
    )
    return 1e3 * (time.perf_counter() - started)


def start_up(store: str) -> None:
    compileall.compile_dir(f"{ROOT}/tunefleet", quiet=1)  # as installing does
    simulate(store, 8, configs=100)
    commands = {
        "python": ["-c", "pass"],
        "import tunefleet": ["-c", "import tunefleet"],
        "tunefleet --help": ["-m", "tunefleet", "--help"],
        "tunefleet best": ["-m", "tunefleet", "best", "kernel", "N=20", "--store", store],
    }
    laps = [[process_ms(command) for command in commands.values()] for _ in range(21)]
    for name, times in zip(commands, zip(*laps, strict=True), strict=True):
        print(f"{name}, as a whole process: median {statistics.median(times):.0f} ms")


def as_released(path: str, released_path: str) -> None:
    """Writes the table as release 0.1.0 did: without the CRC and the summary of failures."""
    data = json.loads(Path(path).read_text())
    del data["text_crc"], data["kernels"][0]["shape_failures"]
    Path(released_path).write_text(table._indented_json({**data, "checksum": table._checksum(data["kernels"])}) + "\n")


def first_call_s(path: str, M: int) -> float:
    a, b = torch.empty(M, 256), torch.empty(256, 256)
    laps = []
    for _ in range(5):
        tunefleet.use(None)
        started = time.perf_counter()
        tunefleet.use(path)
        matmul(a, b)
        laps.append(time.perf_counter() - started)
    return statistics.median(laps)


def cycling_us(count: int) -> float:
    """The time of a whole call, in a program that cycles over this many keys."""
    b = torch.empty(256, 256)
    inputs = [torch.empty(M, 256, device="meta") for M in range(1, count + 1)]
    laps = timeit.repeat(lambda: [counted(a, b) for a in inputs], number=1, repeat=4)
    return min(laps[1:]) / count * 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        start_up(f"{folder}/store.db")
        write_table(f"{folder}/tuned.json")
        as_released(f"{folder}/tuned.json", f"{folder}/released.json")
        for name, title in [("released", "of release 0.1.0"), ("tuned", "of this release")]:
            exact_s, nearest_s = (first_call_s(f"{folder}/{name}.json", M) for M in (16, 17))
            print(f"from `use` of a table {title} to the first call: {exact_s:.3f} s exact, {nearest_s:.3f} s nearest")
        a, b = torch.empty(16, 256), torch.empty(256, 256)
        config = matmul(a, b)
        bare_us = per_call_us(lambda: (matmul.key(a, b), matmul.function(a, b, config=config)))
        print(
            f"a repeated call adds {per_call_us(lambda: matmul(a, b)) - bare_us:.2f} µs to the key and the function ({bare_us:.2f} µs)"
        )
        firsts = []
        for M in range(17, 1600, 8):
            a, b = torch.empty(M, 300 + M), torch.empty(300 + M, 2000 - M)
            firsts.append(timeit.timeit(lambda a=a, b=b: matmul(a, b), number=1) * 1e3)
        print(
            f"first sight of a shape: median {statistics.median(firsts):.2f} ms, 95th percentile {statistics.quantiles(firsts, n=20)[-1]:.2f} ms"
        )
        for count in (16_000, 17_000, 100_000, 140_000):
            tunefleet.use(f"{folder}/tuned.json", device="cpu")
            print(f"cycling over {count:,} keys: {cycling_us(count):.1f} µs a call")


if __name__ == "__main__":
    main()
