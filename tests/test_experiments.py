"""A job that is run by hand on edited code, under the team's tag, misleads no later gate, night, ban or rollback."""

import pytest
from simulated_sweeps import FILE, open_now

import tunefleet
from tunefleet.model import Key
from tunefleet.runtime import table
from tunefleet.runtime.merging import MergedSection


def exported():
    sections = table.loads(tunefleet.export().text.encode(), "exported")
    return [section for section in sections if section.kernel == "work:edited"]


def winners_of(edit):
    (section,) = (each for each in exported() if each.fingerprint == f"1:{edit}")
    return {entry.key["N"]: entry.config["x"] for entry in section.entries(section.sorted_keys())}


@pytest.mark.parametrize(
    ("main", "experiment", "pull_request", "exit_code"),
    [
        pytest.param({}, dict(space=(3, 4)), dict(wrong=(2,), slowdown=2 / 3), 4, id="main's winner is now wrong"),
        pytest.param(dict(wrong=(2,)), {}, dict(wrong=(2,)), 0, id="the experiment's winner was always wrong"),
        pytest.param({}, dict(space=(1,)), dict(slowdown=2), 4, id="the experiment's winner is banned"),
    ],
)
def test_a_gate_and_a_night_judge_against_the_last_night(sweep, gate, main, experiment, pull_request, exit_code):
    sweep(**main)
    sweep(by_hand=True, edit="experiment", **experiment)
    tunefleet.ban("edited", config=dict(x=1))
    assert gate(edit="new", **pull_request).exit_code == sweep(edit="new", **pull_request).exit_code == exit_code


def test_a_ban_gives_every_version_a_stand_in(sweep, write):
    write(FILE.format([1, 2, 3, 4]), "nightly.toml")
    sweep()
    sweep(by_hand=True, edit="experiment")
    tunefleet.ban("edited", dict(N=4))
    assert winners_of("main") == {2: 2, 3: 2, 4: 3}
    changes = tunefleet.ban("edited", config=dict(x=2)).changes
    assert sorted(change.key["N"] for change in changes) == [2, 3]
    assert (winners_of("main"), winners_of("experiment")) == ({2: 3, 3: 3, 4: 3}, {2: 3})
    assert sweep().exit_code == 0


def test_an_earlier_versions_stand_in_is_not_the_time_to_beat(sweep):
    sweep(edit="old", space=(3, 4), slowdown=2)
    sweep(space=(2, 3, 4))
    tunefleet.ban("edited", config=dict(x=3))
    assert winners_of("old") == {2: 4}
    slower = sweep(edit="new", slowdown=1.3)
    sweep(edit="new", slowdown=1.3)
    assert open_now() == [(2, slower.job)]


def test_a_rollback_reaches_the_swept_version(sweep):
    wider = dict(space=(1, 2, 3, 4))
    sweep(space=(3, 4))
    sweep(**wider)
    sweep(by_hand=True, edit="experiment", **wider)
    tunefleet.rollback("edited", dict(N=2))
    assert winners_of("main") == {2: 3}
    assert sweep(**wider).exit_code == 0 and winners_of("main") == {2: 3}


def test_a_winner_is_not_served_with_a_toolchain_on_which_it_has_failed(sweep):
    sweep()
    sweep(triton="2", wrong=(2, 3, 4))
    old, new = exported()
    for best_fit_first, matches in [([old, new], ["exact"]), ([new, old], [])]:
        choices = MergedSection(best_fit_first, judges=best_fit_first).choices(Key(N=2))
        assert [choice.match for choice in choices if choice.match == "exact"] == matches
