"""Several tables, versions and toolchains at once; `strict`, `exact_only` and `stats`; and loading lazily."""

import itertools
import json
import os
import re
import warnings
from pathlib import Path

import pytest

import tunefleet
from tunefleet import production
from tunefleet.backends import interception
from tunefleet.model import Config, Fields, Key, Target, key_family, key_position
from tunefleet.runtime import hardware, table
from tunefleet.runtime.families import sorted_families
from tunefleet.runtime.fingerprint import fingerprint
from tunefleet.runtime.lookup import FAILED, Entry, Rule, Section
from tunefleet.runtime.misses import read_misses

HERE = hardware.cpu_model()


@pytest.fixture(autouse=True)
def serving_off():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield
    tunefleet.use(None)


@tunefleet.tunable(tunefleet.grid(tile=[1, 2, 3, 4, 5]), default=dict(tile=1), name="kernel")
def kernel(N, mode="a", *, config):
    return config["tile"]


def section(winners, version=None, device=HERE, arch="cpu", **toolchain):
    entries = [Entry.of(Key(N=N, mode="a"), Config(tile=tile), 1.0, True, {}) for N, tile in winners.items()]
    version = version or fingerprint(kernel.function, kernel.key)
    return Section.of("kernel", version, Target(device, arch, Fields(toolchain)), kernel.default, entries, {})


def save(*sections):
    path = f"table{len(os.listdir())}.json"
    Path(path).write_text(table.dumps(sections))
    return path


def answers(sections, sizes, **options):
    """What is served, which must be the same in every order, from one file and from several."""
    found = set()
    for order in itertools.permutations(sections):
        for paths in ([save(*order)], [save(each) for each in order]):
            tunefleet.use(*paths, **options)
            found.add(tuple(map(kernel, sizes)))
    (only,) = found
    return only


def counts():
    return {match: count for match, count in tunefleet.stats().items() if count}


def test_the_version_that_fits_is_served_with_no_warning_and_tables_of_it_are_merged():
    sections = [section({8: 2}), section({800: 3}), section({8: 4, 80: 5, 800: 4}, "1:other")]
    assert answers(sections, [8, 800, 9, 700], strict=True) == (2, 3, 2, 3)
    assert counts() == dict(exact=2, nearest=2)
    assert answers(sections, [8, 80, 800], allow_stale=True) == (2, 5, 3)  # Stale entries only fill gaps.
    assert answers(sections, [80, 81], exact_only=True) == (1, 1) and counts() == dict(stale=1, default=1)


def test_the_toolchain_that_is_installed_wins_and_else_the_newest():
    installed = section({8: 2}, numpy=hardware.installed_version("numpy"))
    assert answers([installed, section({8: 3, 80: 3}, numpy="999.0"), section({80: 4}, numpy="99.0")], [8, 80]) == (
        2,
        3,
    )


def test_a_later_table_wins_only_for_the_same_version_target_and_key():
    one, other = save(section({8: 2, 80: 2})), save(section({8: 3}))
    for paths, expected in [((one, other), [3, 2]), ((other, one), [2, 2])]:
        tunefleet.use(*paths)
        assert [kernel(8), kernel(80)] == expected


def test_bans_and_rules_hold_in_any_order_and_those_of_another_version_do_not():
    banning, stale = section({800: 3}), section({}, "1:other")
    banning.bans = [(Key(N=8), Config(tile=2))]
    stale.bans, stale.default_is_wrong = [(Key(), Config(tile=3))], True
    assert answers([section({8: 2}), banning, stale], [8, 800]) == (3, 3)
    many, few = section({8: 2, 16: 3, 17: 3, 18: 3}), section({800: 4})
    many.rules, few.rules = {"N mode='a'": Rule(neighbours=1)}, {"N mode='a'": Rule(neighbours=4, power=0)}
    assert answers([many, few], [9]) == (2,)


def test_a_banned_winner_gives_way_to_the_one_that_replaced_it_in_any_order():
    old, new = section({8: 2, 80: 4}), section({8: 3})
    new.bans = [(Key(), Config(tile=2))]
    assert answers([old, new], [8, 9, 80]) == (3, 3, 4) and counts() == dict(exact=2, nearest=1)
    old.bans = [(Key(), Config(tile=3))]
    assert answers([old, new], [8], exact_only=True) == (1,)


@pytest.mark.parametrize("fields", [dict(a=1, config={"x": 1}), dict(a={"b": 1}, config={}), dict(a='}, "config": {')])
def test_a_key_or_a_config_may_have_the_tables_own_field_names(fields):
    key, config = Key(fields), Config(a={}, candidates={"x": None}, config={"y": 2})
    entry = Entry.of(key, config, 1.0, True, {})
    text = table.dumps([section({}).with_entries([entry])])
    (loaded,) = table.loads(text.encode(), "t")
    assert key in loaded.keys and loaded.entries([key]) == [entry] and not loaded.failed_configs(key)


def test_strict_with_no_table_runs_no_default(monkeypatch):
    with pytest.raises(tunefleet.BadInput, match="no table"):
        tunefleet.use(None, strict=True)
    monkeypatch.setenv("TUNEFLEET_STRICT", "1")
    production.use_environment()
    with pytest.raises(tunefleet.NoAnswer, match="TUNEFLEET_TABLE"):
        kernel(8)


def test_the_log_can_be_turned_off_by_a_word(monkeypatch, capsys):
    monkeypatch.setenv("TUNEFLEET_LOG", "False")
    tunefleet.use(save(section({8: 2})))
    assert kernel(8) == 2 and capsys.readouterr().err == ""


def test_an_architecture_stands_for_a_model_whose_entries_fit():
    sections = [section({8: 2}, "1:other", "H100", "sm_90"), section({8: 3}, None, "H200", "sm_90")]
    assert answers(sections, [8], device="sm_90", exact_only=True) == (3,)


def test_a_stale_entry_is_logged_and_counted_as_stale(monkeypatch, capsys):
    monkeypatch.setenv("TUNEFLEET_LOG", "1")
    path = save(section({8: 2}, "1:other"))
    tunefleet.use(path)
    with pytest.warns(UserWarning, match="the kernel has changed"):
        assert kernel(8) == kernel(8) == 1
    assert "(stale: " in capsys.readouterr().err and counts() == dict(stale=1)
    tunefleet.use(path, strict=True)
    for _ in range(2):
        with pytest.raises(tunefleet.NoAnswer, match="stale, as the kernel has changed"):
            kernel(8)


def test_strict_exact_only_and_stats():
    assert tunefleet.stats() == {"exact": 0, "nearest": 0, "other-device": 0, "default": 0, "stale": 0}
    sibling = section({}, device="Sibling").with_entries([Entry.of(Key(N=8, mode="b"), Config(tile=3), 1.0, True, {})])
    path = save(section({8: 2}), sibling)
    calls = [(8, "a"), (9, "a"), (8, "b"), (8, "c")]
    tunefleet.use(path)
    assert [kernel(*call) for call in calls] == [kernel(N=N, mode=mode) for N, mode in calls] == [2, 2, 3, 1]
    assert counts() == {"exact": 1, "nearest": 1, "other-device": 1, "default": 1}
    tunefleet.use(path, exact_only=True)
    assert [kernel(*call) for call in calls] == [2, 1, 1, 1] and counts() == dict(exact=1, default=3)
    for exact_only, served in [(False, 3), (True, 1)]:
        tunefleet.use(path, strict=True, exact_only=exact_only, misses=f"misses{served}")
        assert [kernel(*call) for call in calls[:served]] == [2, 2, 3][:served]
        for call in calls[served:]:
            with pytest.raises(tunefleet.NoAnswer, match="kernel has no config"):
                kernel(*call)
        interception.server.misses.flush()
        assert len(read_misses(f"misses{served}")) == 3


def test_settings_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("TUNEFLEET_TABLE", save(section({8: 2, 80: 2})))
    monkeypatch.setenv("TUNEFLEET_TABLES", json.dumps([save(section({80: 3})), save(section({800: 4}))]))
    monkeypatch.setenv("TUNEFLEET_EXACT_ONLY", "1")
    production.use_environment()
    assert list(map(kernel, [8, 80, 800, 9])) == [2, 3, 4, 1]
    monkeypatch.setenv("TUNEFLEET_STRICT", "1")
    production.use_environment()
    with pytest.raises(tunefleet.NoAnswer):
        kernel(9)
    monkeypatch.setenv("TUNEFLEET_STRICT", "0")
    monkeypatch.setenv("TUNEFLEET_TABLES", "one.json,other.json")
    production.use_environment()
    with pytest.raises(tunefleet.BadInput, match="JSON list of paths"):
        kernel(8)


def as_released(text):
    """The table as release 0.1.0 would have written it."""
    data = json.loads(text)
    del data["text_crc"]
    for each in data["kernels"]:
        del each["shape_failures"]
    return table._indented_json({**data, "checksum": table._checksum(data["kernels"])}) + "\n"


def awkward_table(mode):
    slowdowns = {Config(tile=3).text: 1.25, Config(tile=4).text: FAILED, Config(tile=5, shape=[1, 2]).text: 2.0}
    entries = [Entry.of(Key(N=N, mode=mode), Config(tile=2), 1.5, True, slowdowns) for N in range(1, 40)]
    return table.dumps([section({}, "1:other"), section({}).with_entries(entries), section({8: 2}, "1:third")])


@pytest.mark.parametrize("layout", [str, as_released])
@pytest.mark.parametrize("mode", ["a", "(4, 8)", '"},{", "candidates": {"a": null}\né'])
def test_only_the_entries_that_a_call_needs_are_parsed(layout, mode, monkeypatch):
    text = layout(awkward_table(mode))
    Path("tuned.json").write_text(text)
    parsed, read_entry = [], table._read_entry
    monkeypatch.setattr(table, "_read_entry", lambda *args: parsed.append(args) or read_entry(*args))
    tunefleet.use("tuned.json")
    assert (kernel(8, mode), len(parsed)) == (2, 1)
    assert (kernel(99, mode), len(parsed)) == (2, 7)
    lazily, whole = (table.loads(each.encode(), "t") for each in (text, json.dumps(json.loads(text))))
    assert table.dumps(lazily) == table.dumps(whole) == awkward_table(mode)


@pytest.mark.parametrize("layout", [str, as_released])
def test_no_change_of_a_digit_or_loss_of_a_line_goes_unnoticed(layout):
    text = layout(table.dumps([section({8: 2, 80: 3}), section({8: 4}, "1:other")]))
    start = text.index('"kernels"')
    edits = [
        text[:at] + str((int(text[at]) + 1) % 10) + text[at + 1 :]
        for at in range(start, len(text))
        if text[at].isdigit()
    ]
    edits += [text.replace(line, "", 1) for line in text[start:].splitlines(keepends=True)]
    edits.append(re.sub('"checksum": ".', '"checksum": "x', text))
    for edited in edits:
        with pytest.raises(tunefleet.BadInput, match=r"was edited|truncated|not valid JSON"):
            table.loads(edited.encode(), "t")
    Path("kept.json").write_text(re.sub(' "checksum".*\n', "", text.replace('"tile": 2', '"tile": 5')))
    tunefleet.use("kept.json")
    assert kernel(8) == 5


def test_families_are_those_that_each_key_has_alone():
    values = [1, 2.5, -3, 0, True, None, "1", "None", [1], [1.0]]
    keys = [
        Key(zip(names, pair, strict=True)) for names in ("ab", "ca") for pair in itertools.product(values, repeat=2)
    ]
    keys += [Key(), Key(b=7, a=7)]
    expected = sorted(keys, key=lambda key: (key_family(key), key_position(key), key.text))
    families = sorted_families(keys)
    assert [family.keys for family in families] == [list(group) for _, group in itertools.groupby(expected, key_family)]
    assert [position for family in families for position in family.positions] == list(map(key_position, expected))
