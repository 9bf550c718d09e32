import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rungway.common.settings import read_settings
from rungway.service.cluster.cluster import driver_environment
from rungway.service.cluster.gangs import RankPlacement, assign_ranks
from rungway.service.cluster.resources import FreeResources, Size
from rungway.service.cluster.sharing import ResourceRequest, plan
from rungway.service.cluster.turns import Turns

CPU = Size(1, 0)


def settled(requests, nodes):
    """Follows the plan until it asks for nothing more. Returns the requests with their workers."""
    sizes, names = tuple((f"n{n}", Size(*node)) for n, node in enumerate(nodes)), itertools.count()
    for _ in range(20):
        made = plan(tuple(requests), sizes)
        held = [[(w, spot) for w, spot in r.held if w in made.kept] for r in requests]
        for index, spot in made.launches:
            held[index].append((f"new{next(names)}", spot))
        following = [r._replace(held=tuple(own)) for r, own in zip(requests, held, strict=True)]
        room = FreeResources(dict(sizes))
        assert all(room.take(r.size, spot) for r in following for _, spot in r.held), "overbooked"
        if following == requests:
            return requests
        requests = following
    raise AssertionError("it never settles")


def counts(requests, *nodes):
    return [len(request.held) for request in settled(requests, nodes)]


def on(*nodes):
    return tuple((f"old{n}{node}", (node,)) for n, node in enumerate(nodes))


@pytest.mark.parametrize(
    ("size", "nodes", "workers"),
    [
        (Size(1, 0.15), [(64, 8)], 48),
        (Size(0.1, 0), [(2, 0)], 20),
        (Size(1, 2), [(8, 3), (8, 3)], 2),
        (Size(3, 0), [(2, 0), (2, 0)], 0),
    ],
)
def test_how_many_workers_fit(size, nodes, workers):
    assert counts([ResourceRequest(size, 1000)], *nodes) == [workers]


def test_a_gang_gets_all_its_ranks_or_none_and_small_trials_fill_the_gaps():
    assert counts([ResourceRequest(CPU, 9, ranks=3)], (3, 0), (4, 0)) == [2]
    assert counts(
        [ResourceRequest(Size(2, 0), 9, ranks=4), ResourceRequest(CPU, 9)], (3, 0), (4, 0)
    ) == [0, 7]
    assert counts([ResourceRequest(CPU, 9, ranks=5), ResourceRequest(CPU, 9)], (3, 0), (4, 0)) == [
        1,
        2,
    ]


def test_priority_comes_first_and_then_weight():
    busy = ResourceRequest(CPU, 99, held=on(*["n0"] * 8))
    assert counts([busy, ResourceRequest(CPU, 99)], (8, 0)) == [4, 4]
    assert counts([busy, ResourceRequest(CPU, 99, weight=3)], (8, 0)) == [2, 6]
    assert counts([busy._replace(weight=100), ResourceRequest(CPU, 7, priority=1)], (8, 0)) == [
        1,
        7,
    ]
    assert counts([ResourceRequest(Size(1, 2), 9), ResourceRequest(Size(1, 0.5), 9)], (64, 4)) == [
        1,
        4,
    ]


def test_idle_workers_stay_warm_until_others_need_the_room():
    idle = ResourceRequest(CPU, 1, held=on(*["n0"] * 4))
    assert counts([idle], (4, 0)) == [4]
    assert counts([idle, ResourceRequest(CPU, 9)], (4, 0)) == [1, 3]


def test_scattered_workers_are_moved_to_make_room_for_a_large_one():
    scattered = ResourceRequest(CPU, 2, held=on("n0", "n1"))
    assert counts([scattered, ResourceRequest(Size(2, 0), 1)], (2, 0), (2, 0)) == [2, 1]


def test_nothing_starts_on_room_that_a_leaving_worker_still_holds():
    made = plan((ResourceRequest(CPU, 1),), (("n0", CPU),), leaving=((CPU, ("n0",)),))
    assert (made.launches, made.served) == ((), {0})


REQUESTS = st.builds(
    ResourceRequest,
    size=st.builds(
        Size, st.sampled_from([0.5, 1, 3]), st.sampled_from([0, 0, 0.5, 1, 2]), st.none()
    ),
    demand=st.integers(0, 12),
    ranks=st.sampled_from([1, 1, 2, 4]),
    priority=st.integers(0, 1),
    weight=st.sampled_from([1, 3]),
    held=st.just(()),
    sizes=st.just(()),
)


@settings(max_examples=300)
@given(
    st.lists(REQUESTS, max_size=4),
    REQUESTS,
    st.lists(st.tuples(st.integers(1, 8), st.integers(0, 4)), min_size=1, max_size=4),
)
def test_any_cluster_settles_and_the_most_urgent_always_runs(running, newcomer, nodes):
    urgent = newcomer._replace(priority=2, demand=1)
    before = settled(running, nodes)
    before = [r._replace(held=tuple((f"old{w}", s) for w, s in r.held)) for r in before]
    assert counts([*before, urgent], *nodes)[-1] == counts([urgent], *nodes)[0]


def test_a_gang_that_needs_the_whole_cluster_takes_turns_with_endless_small_trials():
    turns, served_for = Turns(600), Counter()
    wishes = {
        "small": ResourceRequest(CPU, 99),
        "gang": ResourceRequest(CPU, 1, ranks=4),
        "other": ResourceRequest(CPU, 9),
    }
    for second in range(6000):
        order = list(turns.order(wishes))
        made = plan(tuple(wishes[id] for id in order), (("n0", Size(4, 0)),))
        served = {order[index] for index in made.served}
        served_for.update(served)
        turns.tick(1, served, (), dict.fromkeys(wishes.keys() - served, (0, 1)))
        assert second < 11 or served_for["gang"]
    assert all(2400 <= seconds <= 3600 for seconds in served_for.values())


def test_a_turn_begins_only_when_the_others_have_left_and_ends_with_its_holder():
    turns, wish = Turns(600), (0, 1)
    turns.order(["small", "gang"])
    turns.tick(10, {"small"}, (), {"gang": wish})
    for _ in range(7200):  # The small search's commands cannot yield.
        assert turns.order(["small", "gang"]) == ["gang", "small"]
        turns.tick(1, set(), {"gang"}, {"small": wish})
    turns.order(["small", "next"])
    turns.tick(10, {"small"}, (), {"next": wish})
    assert turns.order(["small", "next"]) == ["next", "small"]


@pytest.mark.parametrize(
    ("gpus", "local_ranks", "devices"),
    [(1, [0, 0, 1], ["5,7", "6", "5,7"]), (0.5, [0, 0, 0], ["5", "6", "7"])],
)
def test_a_nodes_ranks_are_neighbours_and_local_rank_names_a_gpu(gpus, local_ranks, devices):
    found = assign_ranks(
        [RankPlacement("a", "5"), RankPlacement("b", "6"), RankPlacement("a", "7")], gpus
    )
    assert [(place["rank"], place["node_rank"]) for place in found] == [(0, 0), (2, 1), (1, 0)]
    assert [place["local_rank"] for place in found] == local_ranks
    assert [place["devices"] for place in found] == devices


def test_a_rank_sees_only_its_own_mig_slice():
    found = assign_ranks([RankPlacement("a", "MIG-1"), RankPlacement("a", "MIG-2")], 1)
    assert [(each["devices"], each["local_rank"]) for each in found] == [("MIG-1", 0), ("MIG-2", 0)]


@pytest.mark.parametrize("address", ["", "local"])
def test_embedded_ray_stays_on_loopback_and_calls_nobody(tmp_path, address):
    own = {"RUNGWAY_HOME": str(tmp_path), "HOME": "/home/me", "RUNGWAY_TOKEN": "secret"}
    own["RAY_ADDRESS"] = address
    env = driver_environment(read_settings(own), own)
    assert (tmp_path / "ray/ray_bootstrap_config.yaml").read_text().strip() == "{}"
    assert (env["HOME"], env["RUNGWAY_USER_HOME"]) == (str(tmp_path / "ray"), "/home/me")
    assert env["RAY_USAGE_STATS_ENABLED"] == env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert env["RAY_AUTH_MODE"] == "token"
    assert "RUNGWAY_TOKEN" not in env and "RAY_ADDRESS" not in env
