"""What keeps a busy CPU from raising a false alarm, or from hiding a real one."""

import pytest

from tunefleet.model import CaseTime, Timing
from tunefleet.nights import usual_time
from tunefleet.workers.protocol import Round
from tunefleet.workers.timing.core_use import CoreUse, own_time_s
from tunefleet.workers.timing.rounds import repeat_if_slow


@pytest.mark.parametrize(
    ("after", "own_s"),
    [
        pytest.param(CoreUse(waiting_s=6, running_s=4, other_threads_s=0), 4, id="another program had the core"),
        pytest.param(CoreUse(waiting_s=0, running_s=1, other_threads_s=0), 10, id="it slept"),
        pytest.param(CoreUse(waiting_s=6, running_s=4, other_threads_s=6), 10, id="its own thread had the core"),
        pytest.param(CoreUse(waiting_s=50, running_s=10, other_threads_s=0), 10, id="it waited outside the span"),
    ],
)
def test_only_time_lost_to_other_programs_is_left_out(after, own_s):
    assert own_time_s(10, CoreUse(0, 0, 0), after) == own_s


@pytest.mark.parametrize(
    ("timer", "spread_us", "times_us", "rounds", "best_us"),
    [
        ("wall", 9, [100, 90], 1, 100),
        ("wall", 9, [130, 140, 125, 101, 90], 4, 101),
        ("wall", 9, [130, 140, 125, 135, 131, 90], 5, 125),
        ("wall", 0, [130, 140, 125, 90], 3, 125),
        ("events", 9, [130, 140, 125, 90], 3, 125),
    ],
)
def test_a_slow_time_is_taken_again(monkeypatch, timer, spread_us, times_us, rounds, best_us):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    left = [Round({"winner": Timing(time_us, spread_us, 20, timer)}) for time_us in times_us]
    best = repeat_if_slow(left.pop(0), "winner", alarm_us=105, again=lambda: left.pop(0))
    assert (len(times_us) - len(left), best.timings["winner"].time_us) == (rounds, best_us)


def night(time_us, control_us, timer="wall", spread_us=0.0):
    return CaseTime(search=1, timing=Timing(time_us, spread_us, 20, timer), controls_us=(control_us,))


def test_nights_on_a_slow_cpu_do_not_set_the_time_to_beat():
    times = [(150, 15), (140, 14), (100, 10)]
    assert usual_time([night(*each) for each in times], 0.05) == (2, 1.05)
    assert usual_time([night(*each, "events") for each in times], 0.05)[0] == 1


def test_unsteady_samples_raise_a_cpus_threshold_up_to_a_limit():
    assert usual_time([night(100, 10, spread_us=0.4)], 0.05)[1] == pytest.approx(1.08)
    assert usual_time([night(100, 10, spread_us=30)], 0.05)[1] == pytest.approx(1.10)
    assert usual_time([night(100, 10, spread_us=30)], 0.05, has_changed=False)[1] == pytest.approx(1.15)
    assert usual_time([night(100, 10, "events", spread_us=30)], 0.05)[1] == pytest.approx(1.05)
