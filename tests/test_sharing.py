"""How a cluster is divided, with no cluster."""

import collections
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from tunefleet.model import Key, Target
from tunefleet.scheduler.pools.cluster import board
from tunefleet.scheduler.pools.cluster.inventory import Inventory
from tunefleet.scheduler.pools.cluster.sharing import Shares
from tunefleet.scheduler.pools.cluster.view import MODEL, Bundle, Claim, Node, Place, Posting, Request, Rule

TUNE, SWEEP = 0, 1
ONE_GPU = Bundle((("GPU", 1),))


def divide(gpus, jobs, requests=None, taken=None):
    """``jobs`` gives each one's rank, count and holdings by node, and any more fields of its claim."""
    nodes, postings = {}, {}
    for node, total in gpus.items():
        groups = {name: {"GPU": held[node]} for name, (_, _, held, *_) in jobs.items() if node in held}
        free = total - sum(each["GPU"] for each in groups.values()) - (taken or {}).get(node, 0)
        nodes[node] = Node(node, node, {"GPU": total}, {"GPU": free}, {MODEL: node.upper()}, groups)
    for name, (rank, count, held, *more) in jobs.items():
        limits = {Place(node, "GPU"): total for node, total in gpus.items()}
        claim = Claim(count, limits, {Place(node, "GPU"): n for node, n in held.items()}, **(more[0] if more else {}))
        postings[name] = Posting(rank, [name], [claim])
    shares = Shares(nodes, requests or {}, postings)
    return {name: {place.node: n for place, n in (+shares.devices(name)[0]).items()} for name in jobs}


def test_equals_split_the_devices_and_an_odd_one_stays_where_it_is():
    assert divide({"a": 5}, {"x": (TUNE, 9, {}), "y": (TUNE, 9, {"a": 5})}) == {"x": {"a": 2}, "y": {"a": 3}}
    assert divide({"a": 5}, {"x": (TUNE, 1, {}), "y": (TUNE, 9, {"a": 5})}) == {"x": {"a": 1}, "y": {"a": 4}}


def test_a_tune_takes_what_it_can_use_from_a_sweep_but_free_devices_first():
    assert divide({"a": 4}, {"night": (SWEEP, 9, {"a": 4}), "x": (TUNE, 3, {})}) == {"night": {"a": 1}, "x": {"a": 3}}
    jobs = {"night": (SWEEP, 4, {"a": 4}), "x": (TUNE, 1, {})}
    assert divide({"a": 4, "b": 1}, jobs) == {"night": {"a": 4}, "x": {"b": 1}}


def test_one_device_goes_to_the_longest_waiting_when_its_holder_has_had_a_turn():
    waiting = {"late": (TUNE, 1, {}, dict(waiting_since=9)), "prompt": (TUNE, 1, {}, dict(waiting_since=5))}
    for has_had_turn, winner in ((False, "holder"), (True, "prompt")):
        due = divide({"a": 1}, {"holder": (TUNE, 1, {"a": 1}, dict(has_had_turn=has_had_turn)), **waiting})
        assert [name for name in due if due[name]] == [winner]


def test_another_workload_gets_what_it_asks_for_only_if_it_can_then_run():
    jobs = {"x": (TUNE, 4, {"a": 2, "b": 1})}

    def left(request, count=1):
        return divide({"a": 2, "b": 2}, jobs, {request: count}, taken={"b": 1})["x"]

    assert left(Request((ONE_GPU,)), count=100_000) == {}
    assert left(Request((Bundle((("GPU", 0.25),)),))) == {"a": 1, "b": 1}
    assert left(Request((ONE_GPU._replace(rules=(Rule(MODEL, frozenset("B")),)),))) == {"a": 2}
    assert left(Request((ONE_GPU,) * 2, on_separate_nodes=True)) == {"a": 1}
    for hopeless in ((ONE_GPU,) * 4, (Bundle((("GPU", 3),)),), (Bundle((("GPU", 1), ("TPU", 1))),)):
        assert left(Request(hopeless)) == {"a": 2, "b": 1}


def test_cores_go_to_other_workloads_then_by_rank_and_then_evenly():
    node = {"a": Node("a", "a", {"CPU": 16}, {"CPU": 0}, groups={"night": {"CPU": 16}})}
    jobs = {"night": Posting(SWEEP, ["night"], cores={"a": 16}), "x": Posting(TUNE, cores={"a": 3}), "y": Posting(TUNE)}
    shares = Shares(node, {Request((Bundle((("CPU", 2),)),)): 2}, jobs)
    assert [shares.cores(name, "a") for name in jobs] == [9, 12, 9]


def test_a_killed_jobs_posting_holds_up_no_other_and_is_cleared_away(monkeypatch):
    stored, clock = {}, SimpleNamespace(monotonic=lambda: 0)
    head = SimpleNamespace(
        _internal_kv_put=lambda key, text, namespace: stored.update({key: text}),
        _internal_kv_get=lambda key, namespace: stored.get(key),
        _internal_kv_del=lambda key, namespace: stored.pop(key),
        _internal_kv_list=lambda prefix, namespace: list(stored),
    )
    monkeypatch.setattr(board, "internal_kv", head)
    monkeypatch.setattr(board, "time", clock)
    killed, live, new = map(board.Board, ("killed", "live", "new"))
    killed.post(Posting(TUNE))
    live.post(Posting(SWEEP))
    new.others()
    for now, left in ((1, {b"killed", b"live"}), (11, {b"live"})):
        clock.monotonic = lambda now=now: now
        live.post(Posting(SWEEP))
        assert list(new.others()) == ["live"] and stored.keys() == left


def test_a_label_keeps_its_meaning_when_the_node_that_showed_it_has_gone():
    first, second = ({name: Node(name, name, {"GPU": 1}, {"GPU": 1}, {MODEL: "A"})} for name in ("first", "second"))
    target, inventory = Target("Model A", "sim", Key()), Inventory(lambda target: True)
    inventory.survey(first, ("GPU",))
    inventory.add(Place("first", "GPU"), "0", target)
    inventory.survey(second, ("GPU",))
    assert inventory.limits == {target: {Place("second", "GPU"): 1}}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.dictionaries(st.sampled_from("abc"), st.integers(1, 8), min_size=1),
    st.lists(st.tuples(st.sampled_from([TUNE, SWEEP]), st.integers(0, 12)), min_size=1, max_size=4),
)
def test_no_device_is_dealt_twice_or_left_idle_and_a_division_once_reached_stays(gpus, wishes):
    held = collections.defaultdict(dict)
    for _ in range(2):
        before = held
        held = divide(gpus, {str(job): (*wish, held[str(job)]) for job, wish in enumerate(wishes)})
    assert held == before
    used = sum(map(collections.Counter, held.values()), collections.Counter())
    assert used <= collections.Counter(gpus)
    assert used.total() == min(sum(gpus.values()), sum(count for _, count in wishes))
