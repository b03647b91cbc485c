"""What people see: lines that fit the terminal, labels that tell rows apart, and errors in place of tracebacks."""

import contextlib
import fcntl
import gzip
import os
import pty
import sqlite3
import struct
import subprocess
import termios

import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

import tunefleet
from tunefleet.api.queries import kernel_among
from tunefleet.cli import terminal
from tunefleet.labels import key_labels, short_names
from tunefleet.model import Config, Key
from tunefleet.scheduler.progress import Progress
from tunefleet.wording import compared, short_config, short_key


def load_model_store():
    """What `record --tune` stored of `benchmarks/race_model.py` on an H100: 16 kernels with long names and keys."""
    with contextlib.closing(sqlite3.connect("store.db")) as store:
        store.executescript(gzip.decompress((ROOT / "tests/gla_model_h100.sql.gz").read_bytes()).decode())


def test_no_command_prints_past_the_edge_on_a_real_models_store(cli):
    load_model_store()
    wide = "chunk_gla_fwd_A_kernel_intra_sub_inter"
    lines = [
        "export -o old.json",
        *(f"{command} chunk_fwd_kernel_h" for command in ("best", "explain", "history")),
        "ban chunk_bwd_kernel_dh",
        f"best {wide} BC=32 --explain",
        f"explain {wide}",
        *("trials", "kernels", "jobs", "ban --list", "export -o new.json", "diff old.json new.json"),
    ]
    for line in lines:
        ran = cli(line, env={"COLUMNS": "120"})
        assert ran.out and max(map(len, (ran.out + ran.err).splitlines())) <= 120, line
        assert "=None" not in ran.out and "bfloat16,bfloat16,bfloat16" not in ran.out
    assert "BK=32 BV=32 num_stages=4 num_warps=1   28.7 µs" in cli("best chunk_fwd_kernel_h --table old.json").out


def in_a_terminal(command, columns):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    subprocess.run(command, stdout=theirs, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    return shown


def test_markdown_fits_a_terminal_and_is_whole_in_a_file(cli):
    load_model_store()
    assert max(map(len, in_a_terminal(cli.command("report"), 50).splitlines())) <= 50
    piped = cli("report", env={"COLUMNS": "50"}).out
    assert piped.rstrip() == tunefleet.report().markdown.rstrip() and max(map(len, piped.splitlines())) > 50


def test_a_terminal_is_measured_and_a_pipe_is_not_wrapped(cli):
    load_model_store()
    shown = in_a_terminal(cli.command("best chunk_fwd_kernel_h"), 60)
    piped = cli("best chunk_fwd_kernel_h").out
    assert max(map(len, shown.splitlines())) <= 60 and len(piped.splitlines()) == 4
    assert sorted(shown.split()) == sorted(piped.split())


@given(st.lists(st.lists(st.text("ab =,", max_size=90), min_size=4, max_size=4), min_size=1, max_size=3))
def test_any_table_fits_and_loses_nothing(rows):
    printed = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(terminal, "width_of", lambda stream: 50)
        patch.setattr(terminal, "print", printed.append, raising=False)
        terminal.table("WXYZ", rows, right=["Z"])
    assert all(len(line) <= 50 for line in printed)
    assert all("".join(printed).count(each) == "".join(map("".join, rows)).count(each) for each in "ab=,")


def test_a_short_name_is_unique_and_commands_take_it():
    kernels = ["a.ops:f", "a.other:f", "b.other:f", "m:make.<locals>.k@1", "m:make.<locals>.k@2", "m:Layer.g", "named"]
    names = short_names(kernels)
    assert list(names.values()) == ["ops:f", "a.other:f", "b.other:f", "k@1", "k@2", "g", "named"]
    assert [kernel_among(kernels, name, holder="") for name in names.values()] == kernels


def test_keys_show_only_what_tells_them_apart():
    def labels(*keys):
        return list(key_labels(map(Key, keys)).values())

    twelve = ["bfloat16"] * 11 + ["float32"]
    other = [*twelve[:2], "float32", *twelve[3:]]
    assert labels(dict(M=1, N=8, x=None), dict(M=2, N=8, x=None)) == ["M=1", "M=2"]
    assert labels(dict(M=1, dtype="a"), dict(M=2, dtype="b")) == ["M=1 dtype=a", "M=2 dtype=b"]
    assert labels(dict(BIAS=True, dtypes="a,b"), dict(BIAS=False, dtypes="a,c")) == ["BIAS=True", "BIAS=False"]
    assert labels(*(dict(dtypes=",".join(each)) for each in (twelve, other))) == [
        "dtypes[2]=bfloat16",
        "dtypes[2]=float32",
    ]
    assert short_key(Key(x=None, dtypes=",".join(twelve), M=1)) == "M=1 dtypes=bfloat16/float32"
    assert short_config(Config(BM=8, maxnreg=None, num_ctas=1)) == "BM=8"
    assert (compared(1, 2), compared(2, 1), compared(1, None)) == ("2.00× faster", "2.00× slower", "")


def test_progress_says_what_is_happening():
    assert str(Progress(1, devices=1)) == "importing the workload"
    assert str(Progress(1, devices=1, cases=19, discovered=3, compiling=40)).endswith("3/19 cases, 40 to compile")
    assert "9/9 trials, 2 finals to time" in str(Progress(1, devices=1, studies=3, done=9, total=9, finals=2))


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [
        ("winners", "config", "{oops"),
        ("trials", "time_us", "soon"),
        ("jobs", "started_at", "x"),
        ("searches", "key", "7"),
    ],
)
def test_a_damaged_row_is_named(cli, table, column, value):
    load_model_store()
    with contextlib.closing(sqlite3.connect("store.db")) as store, store:
        store.execute(f"UPDATE {table} SET {column} = ? WHERE id = 1", [value])
    said = cli("jobs" if table == "jobs" else "trials", code=2).err
    assert f"damaged: in the row of {table} with id = 1, {column} is" in said and "Traceback" not in said


def test_a_bug_is_not_blamed_on_a_sound_store(monkeypatch):
    load_model_store()
    monkeypatch.setattr("tunefleet.db.jobs.list_jobs", lambda connection: {}["bug"])
    with pytest.raises(KeyError):
        tunefleet.jobs()


@pytest.mark.parametrize("closing", [">&-", "2>&-"])
def test_a_closed_stream_is_no_error(cli, closing):
    load_model_store()
    done = subprocess.run(["sh", "-c", f'"$@" {closing}', "sh", *cli.command("export")], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_full_disk_and_a_huge_number_get_one_line(cli, write):
    load_model_store()
    with open("/dev/full", "w") as full:
        done = subprocess.run(cli.command("jobs"), stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (3, "error: No space left on device\n")
    huge = "9" * 5000
    write(f"seed = {huge}", "nightly.toml")
    for line in (
        f"best swiglu_fwd_kernel D={huge}",
        f"rollback swiglu_fwd_kernel --job {huge[:30]}",
        "sweep nightly.toml",
    ):
        assert len(cli(line, code=2).err.splitlines()) == 1


def test_a_failure_names_the_users_line_and_not_the_librarys(cli, write):
    write("""
        import json, tunefleet
        @tunefleet.tunable(space=tunefleet.grid(text=["1", "{"]))
        def parse(x, *, config):
            return json.loads(config["text"])
        @tunefleet.workload(parse, reference=lambda x: x)
        def work(): return (1,)
    """)
    (line,) = (line for line in cli("tune work.py:work").out.splitlines() if "1 × error" in line)
    assert "JSONDecodeError" in line and "(work.py:5)" in line


def test_results_show_in_a_notebook_and_load_into_pandas(cli):
    load_model_store()
    frame = tunefleet.trials("swiglu_fwd_kernel").to_pandas()
    assert len(frame) == 30 and frame.loc[frame.winner, "config.B"].tolist() == [1024]
    tunefleet.export("old.json")
    tunefleet.ban("swiglu_fwd_kernel", reason="<b>")
    tunefleet.export("new.json")
    difference = tunefleet.diff("old.json", "new.json")
    assert difference.to_pandas().what.tolist() == ["changed"]
    for result in (difference, tunefleet.jobs(), tunefleet.jobs(1), tunefleet.explain("swiglu_fwd_kernel")):
        assert result._repr_html_().startswith("<table>") and len(result.to_pandas())
    with contextlib.closing(sqlite3.connect("store.db")) as store, store:
        store.execute("UPDATE jobs SET subject = '<script>'")
    assert "&lt;script&gt;" in tunefleet.jobs()._repr_html_() and "<script>" not in tunefleet.jobs()._repr_html_()
