"""The manual's snippets and the examples, run as written."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
from conftest import ROOT

import tunefleet
from tunefleet.cli import app

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]

# Takes the place of the manual's Triton GEMM wherever a snippet would time it.
STAND_IN = """
    import time, tunefleet
    @tunefleet.tunable(space=[dict(BM=BM, BK=32) for BM in {}], key=lambda M, N, K: dict(M=M, N=N, K=K))
    def matmul(M, N, K, *, config):
        time.sleep(0.25 / config["BM"])
        return M
    @tunefleet.workload(matmul, reference=lambda M, N, K: M)
    def gemm(M, N=4096, K=4096): return M, N, K
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    return [shlex.split(line.partition(" >")[0], comments=True)[1:] for line in lines if line.startswith("tunefleet ")]


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_even_snippets_for_a_cluster_parse(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub("(?s)```.*?```", "", page.read_text())):
        target = page.parent / link if link else page
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert target.exists() and anchor in [
            "",
            *(re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles),
        ]
    for block in blocks(page, "python"):
        compile(block, page.name, "exec")
    for name, *words in commands(page):
        typer.main.get_command(app).commands[name].make_context(name, words)


@pytest.mark.cold_start
def test_the_readme(cli, write):
    write(blocks("README.md", "python")[0])
    write("import work, torch; print(work.softmax(torch.ones(8, 4))[0, 0].item())", "train.py")
    printed = [cli([sys.executable if word == "python" else word for word in words]) for words in commands("README.md")]
    assert (len(printed), printed[3].out) == (8, "0.25\n")
    served = "import torch, tunefleet, work; tunefleet.use('tuned.json'); print(work.softmax(torch.ones(300, 4))[0, 0].item())"
    assert python(served) == "0.25\n"


def test_your_kernel_and_production(cli, write):
    kernel, from_python = blocks("docs/your-kernel.md", "python")
    check, *others = commands("docs/your-kernel.md")
    write(kernel)
    assert [line["status"] for line in cli([*check, "--json"]).json] == ["ok", "compiled"]
    write(STAND_IN.format([64, 128]))
    for words in others + commands("docs/production.md") + commands("docs/releases.md"):
        cli(words)
    assert python(from_python.replace('"h100"', '"cpu"')).startswith("BK=32 BM=128")
    assert python(blocks("docs/production.md", "python")[0] + "import work; print(work.matmul(5, 6, 7))") == "5\n"


def test_the_python_page(write):
    write(blocks("README.md", "python")[0])
    assert "config.rows" in python(blocks("docs/python.md", "python")[0])
    named = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\| [A-Z].*", (ROOT / "docs/python.md").read_text())))
    assert len(named) > 15 and set(named) <= set(tunefleet.__all__)


@pytest.mark.backend
def test_how_to_tune_a_kernel_shows_what_check_prints(cli, write):
    page = "docs/how-to/kernel.md"
    kernel, (shown, mended), check = blocks(page, "python")[0], blocks(page, "text"), commands(page)[0]
    write(kernel)
    assert cli(check, code=1).out.split() == shown.split()
    write(re.sub(r"    space=.*\n", mended, kernel))
    assert "4 right" in cli(check).out


def test_how_to_set_up_ci(cli, write):
    page = "docs/how-to/ci.md"
    write(blocks("README.md", "python")[0])
    python(blocks(page, "python")[0] + "test_every_config_is_right()")
    write(blocks(page, "toml")[0], "nightly.toml")
    *_, gate, verify = [cli(words).out for words in commands(page)]
    assert "passed" in gate and "fits 1 of 1" in verify
    write(blocks("README.md", "python")[0].replace("chunk.softmax(-1)", "chunk.double().softmax(-1).float()"))
    assert cli(commands(page)[-1], code=4).out == blocks(page, "text")[-1]


def test_nightly(cli, write):
    def here(text):
        return re.sub(r"h100|Ascend910B3", "cpu", text)

    write(here(blocks("docs/nightly.md", "toml")[0]), "nightly.toml")
    for space in ([32, 64], [32, 64, 128]):
        write(STAND_IN.format(space))
        assert len(tunefleet.sweep("nightly.toml").winners) == 8
    for words in commands("docs/nightly.md"):
        has_nothing_to_accept = words[0] == "accept" and "--list" not in words
        cli(map(here, words), code=int(has_nothing_to_accept))
    assert [answer.config["BM"] for answer in tunefleet.best("matmul", dict(N=6144))] == [64, 64, 32, 64]
    assert Path("report.html").exists()


def test_the_nightly_example_as_a_scheduler_runs_it(tmp_path):
    shutil.copytree(ROOT / "examples/nightly", "nightly")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(["nightly/run", tmp_path], capture_output=True, text=True, env={**os.environ, "PATH": path})
    assert done.returncode == 0 and "Wrote 2 winners" in done.stdout, done.stderr
    assert "Nothing needs attention" in Path("report.md").read_text()
