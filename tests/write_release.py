"""Writes the files that a release keeps for test_released.py.

Run `PYTHONPATH=benchmarks python tests/write_release.py` once, on the release's code. It tunes the first
release's workload, and a recorded program.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from test_released import QUERIES

import tunefleet
from tunefleet.model import jsonable

TESTS = Path(__file__).resolve().parent
INPUTS = ["work.py", "nightly.toml", "shapes.csv"]
OUTPUTS = ["store.db", "tuned.json", "answers.json", "misses.jsonl", "program.py"]

PROGRAM = """\
import time

import torch

import tunefleet


@tunefleet.tunable(space=tunefleet.grid(block=[8, 16, 32]), key=lambda x, rows: dict(N=len(x)), default=dict(block=8))
def gather(x, rows, *, config):
    time.sleep(0.064 / config["block"])
    blocks.append(config["block"])
    return x[rows] * (2 if config["block"] == 32 else 1)


blocks = []
if __name__ == "__main__":
    for N in (10, 10, 50):
        gather(torch.linspace(-1, 1, N), torch.tensor([9, 0, 3]))
    print(blocks)
"""
A_MISS = (
    "import tunefleet, work; tunefleet.use('tuned.json', device='Model A', misses='misses.jsonl'); work.total([0] * 9)"
)


def write_files():
    Path("program.py").write_text(PROGRAM)
    Path("misses.jsonl").touch()
    tunefleet.sweep("nightly.toml")
    tunefleet.export("tuned.json")
    subprocess.run([sys.executable, "-c", A_MISS], check=True)
    tunefleet.ban("total", dict(M=64), config=dict(tile=1))
    tunefleet.sweep("nightly.toml")
    record = [sys.executable, "-m", "tunefleet", "record", "-o", "program.rec", "--", sys.executable, "program.py"]
    subprocess.run(record, check=True)
    tunefleet.tune("program.rec")
    tunefleet.export("tuned.json")
    answers = {name: jsonable(query()) for name, query in QUERIES.items()}
    Path("answers.json").write_text(json.dumps(answers, indent=1) + "\n")


if __name__ == "__main__":
    release = TESTS / "released" / tunefleet.__version__
    release.mkdir()
    os.environ.update(TUNEFLEET_STORE="store.db", PYTHONDONTWRITEBYTECODE="1")
    os.environ.update(TUNEFLEET_DEVICE="simulated_device:Simulated", SIMULATED_MODEL="Model A")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in INPUTS:
            shutil.copy(TESTS / "released/0.1.0" / name, name)
        shutil.copy(TESTS / "simulated_device.py", folder)
        # A job stores its import path, which must not show where the checkout is.
        sys.path[:] = [folder, *(path for path in sys.path if Path(path).parent != TESTS.parent)]
        os.environ["PYTHONPATH"] = folder
        write_files()
        for name in INPUTS + OUTPUTS:
            shutil.copy(name, release)
        shutil.copytree("program.rec", release / "program.rec")
