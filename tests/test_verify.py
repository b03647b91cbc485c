"""`verify`: whether a table fits the code, with no device, and without running the user's scripts."""

import shutil
import sys
from pathlib import Path

from conftest import ROOT

import tunefleet

KERNELS = """
    import functools, tunefleet
    SPACE = tunefleet.grid(tile=[1, 2])

    @tunefleet.tunable(SPACE)
    def plain(n, *, config):
        return n + 0

    @tunefleet.tunable(SPACE, name="given")
    def named(n, *, config):
        return n * 1

    def make(offset):
        @tunefleet.tunable(SPACE)
        def made(n, *, config):
            return n + offset - offset
        return made

    @functools.cache
    def make_later(power):
        @tunefleet.tunable(SPACE)
        def lazy(n, *, config):
            return n ** power
        return lazy
"""
WORK = """
    import tunefleet, kernels
    MADE = [kernels.make(1), kernels.make(2)]

    def every(n):
        return [each(n) for each in (kernels.plain, kernels.named, *MADE, kernels.make_later(1))]

    @tunefleet.workload(every, reference=lambda n: [n] * 5)
    def work():
        return (3,)
"""


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def stale(**options):
    """The short names of the stale kernels."""
    found = tunefleet.verify("tuned.json", **options)
    return sorted(fit.kernel.partition("@")[0].rpartition(":")[2].rpartition(".")[2] for fit in found.stale)


def tune():
    tunefleet.tune("src/work.py:work", compile_workers=0)
    tunefleet.export("tuned.json")


def test_each_kind_of_tunable_is_found_and_judged_in_a_child(cli, write):
    write(KERNELS, "src/kernels.py")
    write(WORK, "src/work.py")
    tune()
    found = cli.json("verify tuned.json")
    assert (len(found["fresh"]), found["stale"]) == (5, [])
    edit("src/kernels.py", "n + 0", "0 + n")
    edit("src/kernels.py", "n ** power", "pow(n, power)")
    edit("src/work.py", "make(2)", "make(3)")
    assert stale() == ["lazy", "made", "plain"] and "kernels" not in sys.modules
    assert "stale: kernels:plain: the kernel has changed" in cli("verify tuned.json", code=4).out
    tune()
    assert stale() == []
    edit("src/kernels.py", "0 + n", "n + 0")  # The table still has this version.
    edit("src/kernels.py", "n * 1", "1 * n")
    assert stale() == ["given"] and stale(skip=["given"]) == []

    write("import time; time.sleep(100)", "src/work.py")
    found = tunefleet.verify("tuned.json", timeout=0.2)
    assert not found.fresh and all("ran past 0.2 s" in fit.reason and not fit.checked for fit in found.stale)


def test_a_scripts_kernel_is_verified_and_the_script_is_not_run(cli, write):
    script = """
        import sys, tunefleet
        from pathlib import Path
        SHIFTS = []
        for shift in (1, 2):
            SHIFTS.append(shift)
        log = Path("ran").write_text("yes")

        @tunefleet.tunable(tunefleet.grid(tile=[1, 2]), default=dict(tile=1))
        def shifted(n, *, config):
            return n + SHIFTS[0]

        result = shifted(3)
        sys.exit(0)
    """
    write(script, "train.py")
    cli(["record", "--tune", "-o", "train.rec", "--", sys.executable, "train.py"])
    tunefleet.export("tuned.json")
    Path("ran").unlink()
    assert stale() == []
    edit("train.py", "(1, 2):", "(2, 1):")
    assert stale() == ["shifted"] and not Path("ran").exists()


def test_a_table_of_the_first_release(tmp_path):
    shutil.copytree(ROOT / "tests/released/0.1.0", "release")
    assert [fit.keys for fit in tunefleet.verify("release/tuned.json").fresh] == [5]
    Path("release/work.py").unlink()
    assert "there is no module work" in tunefleet.verify("release/tuned.json").stale[0].reason


def test_an_override_of_something_else_with_the_same_name_does_not_excuse_a_stale_kernel(write):
    kernels = write(KERNELS, "kernels.py")
    write(WORK)
    tunefleet.tune("work.py:work")
    tunefleet.export("tuned.json")
    write("def later(): tunefleet.override('library:plain', [])", "other.py")
    kernels.write_text(kernels.read_text().replace("n + 0", "0 + n"))
    assert [(each.kernel, each.checked) for each in tunefleet.verify("tuned.json").stale] == [("kernels:plain", True)]
