"""Which GPUs the plan gives to workers, and how Ray is brought to agree."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rungway.service.cluster.mig import expose_slices
from rungway.service.cluster.resources import UNIT, FreeResources, Holding, Size
from rungway.service.cluster.sharing import ResourceRequest, plan, worth_moving
from rungway.service.cluster.steering import reservations

QUARTER, WHOLE = Size(1, 0.25), Size(1, 1)


class Cluster:
    """Follows the plan. A worker that is to leave holds its room for one more round."""

    def __init__(self, *gpus):
        self.nodes = {f"n{at}": Size(64, count) for at, count in enumerate(gpus)}
        self.held, self.retired = {}, 0
        self._names = itertools.count()

    def settle(self, *requests, avoided=frozenset()):
        leaving = ()
        for _ in range(20):
            asked = tuple(
                request._replace(held=tuple((w, h.nodes) for w, h in self._of(index).items()))
                for index, request in enumerate(requests)
            )
            devices = tuple((worker, each.devices) for worker, each in self.held.items())
            made = plan(asked, tuple(self.nodes.items()), leaving, devices, avoided)
            for (index, nodes), own in zip(made.launches, made.devices, strict=True):
                self.held[f"{index}-{next(self._names)}"] = Holding(asked[index].size, nodes, own)
            room = FreeResources(self.nodes)
            assert all(room.take(*each) for each in (*leaving, *self.held.values())), "overbooked"
            gone = [worker for worker, _ in devices if worker not in made.kept]
            if not (gone or leaving or made.launches):
                return self
            leaving = tuple(map(self.held.pop, gone))
            self.retired += len(gone)
        raise AssertionError("it never settles")

    def _of(self, index):
        return {w: each for w, each in self.held.items() if w.startswith(f"{index}-")}

    def loads(self, index=0):
        """How many of a request's ranks each of its GPUs has."""
        used = Counter(device for each in self._of(index).values() for device in each.all_devices)
        return sorted(used.values())


@pytest.mark.parametrize(
    ("gpus", "workers", "ranks", "loads"),
    [
        ([4], 4, 1, [1, 1, 1, 1]),
        ([4], 6, 1, [1, 1, 2, 2]),
        ([1, 2, 1], 4, 1, [1, 1, 1, 1]),
        ([4], 1, 4, [1, 1, 1, 1]),
        ([2, 2], 1, 4, [1, 1, 1, 1]),
        ([0, 2], 99, 1, [4, 4]),
    ],
)
def test_fractions_are_spread(gpus, workers, ranks, loads):
    assert Cluster(*gpus).settle(ResourceRequest(QUARTER, workers, ranks)).loads() == loads


def test_a_gang_stays_on_one_node_if_that_has_a_gpu_for_each_rank():
    (gang,) = Cluster(1, 2).settle(ResourceRequest(QUARTER, 1, 2)).held.values()
    assert gang.all_devices == [("n1", 0), ("n1", 1)]


@pytest.mark.parametrize("priority", [0, 1])
@pytest.mark.parametrize(
    ("gpus", "other", "loads"),
    [
        ([4], ResourceRequest(WHOLE, 3), [4]),
        ([4], ResourceRequest(WHOLE, 1), [1, 1, 2]),
        ([4], ResourceRequest(Size(1, 0.9), 3), [4]),
        ([2, 2], ResourceRequest(WHOLE, 1, ranks=3), [4]),
        ([2, 2], ResourceRequest(Size(1, 2), 1), [2, 2]),
    ],
)
def test_running_fractions_are_packed_for_larger_workers(gpus, other, loads, priority):
    fractions = ResourceRequest(QUARTER, 4, priority=priority)
    cluster = Cluster(*gpus).settle(fractions).settle(fractions, other)
    assert sum(cluster.loads(1)) == other.demand * other.ranks * max(other.size.gpus, 1)
    assert cluster.loads() == loads
    assert cluster.retired == 4 - len(loads)


def test_nobody_leaves_when_ray_gives_a_worker_the_gpu_planned_for_another():
    requests = tuple(ResourceRequest(WHOLE, 1, held=((w, ("n0",)),)) for w in ("planned", "placed"))
    devices = (("placed", ((1,),)), ("planned", ((1,),)))
    assert plan(requests, (("n0", Size(4, 2)),), (), devices).kept == {"planned", "placed"}


def test_packed_fractions_move_to_gpus_that_come_free():
    held = {f"w{n}": Holding(QUARTER, ("n0",), ((0,),)) for n in range(4)}
    assert worth_moving(held, {"n0": Size(4, 3)}, frozenset()) == ["w3", "w2"]
    assert worth_moving(held, {"n0": Size(4, 2)}, frozenset({("n0", 1)})) == []
    assert worth_moving({"w0": held["w0"]}, {"n0": Size(4, 3)}, frozenset()) == []


@pytest.mark.parametrize("size", [QUARTER, WHOLE])
def test_a_crowded_gpu_is_used_last(size):
    crowded = frozenset({("n0", 0)})
    (first,) = Cluster(2).settle(ResourceRequest(size, 1), avoided=crowded).held.values()
    assert first.all_devices == [("n0", 1)]
    assert len(Cluster(2).settle(ResourceRequest(size, 9), avoided=crowded).loads()) == 2


def test_ranks_take_the_given_nodes_in_turn():
    nodes = {"a": Size(2, 0), "b": Size(1, 0), "c": Size(9, 0)}
    pinned = Size(1, 0, nodes=("a", "b"))
    assert FreeResources(nodes).find(pinned, 3).nodes == ("a", "b", "a")
    assert FreeResources(nodes).find(pinned, 4) is None


_REQUESTS = st.builds(
    lambda gpus, *rest: ResourceRequest(Size(1, gpus), *rest),
    st.sampled_from([0.25, 0.4, 0.5, 0.9, 1, 2]),
    st.integers(1, 6),
    st.sampled_from([1, 1, 2]),
    st.integers(0, 1),
)


@settings(max_examples=100)
@given(
    st.lists(_REQUESTS, max_size=3), _REQUESTS, st.lists(st.integers(1, 4), min_size=1, max_size=3)
)
def test_any_mix_settles_and_the_most_urgent_always_runs(running, newcomer, gpus):
    urgent = newcomer._replace(priority=2, demand=1)
    cluster = Cluster(*gpus).settle(*running).settle(*running, urgent)
    assert sum(cluster.loads(len(running))) == sum(Cluster(*gpus).settle(urgent).loads())


@pytest.mark.parametrize(
    ("free", "wanted", "share", "steps"),
    [
        ([1, 1], {0: 0}, 0.25, [(0, 0.25)]),
        ([0.75, 1], {0: 1}, 0.25, [(None, 0.75), (0, 0.25)]),
        ([1, 0.5, 1], {0: 2, 1: 0}, 0.5, [(None, 0.5), (1, 0.5), (None, 0.5), (0, 0.5)]),
        ([1, 0.5, 1], {0: 2}, 1, [(None, 1), (0, 1)]),
        ([0.5, 1], {0: 0}, 1, []),
    ],
)
def test_placeholders_take_what_ray_would_prefer(free, wanted, share, steps):
    found = reservations([int(each * UNIT) for each in free], wanted, int(share * UNIT))
    assert [(rank, amount / UNIT) for rank, amount in found] == steps


def _nvml(cards):
    """A stand-in for NVML, whose handles are UUIDs. A card without MIG has None for its slices."""

    def known(found):
        if found is None:
            raise LookupError
        return found

    return SimpleNamespace(
        NVMLError=LookupError,
        NVML_DEVICE_MIG_ENABLE=1,
        nvmlInit=lambda: known(cards),
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: len(cards),
        nvmlDeviceGetHandleByIndex=lambda at: list(cards)[at],
        nvmlDeviceGetUUID=str,
        nvmlDeviceGetMigMode=lambda card: [int(bool(known(cards[card]))), 0],
        nvmlDeviceGetMaxMigDeviceCount=lambda card: 7,
        nvmlDeviceGetMigDeviceHandleByIndex=lambda card, at: known(cards[card][at]),
    )


_CARDS = {"GPU-aa": ["MIG-1", None, "MIG-3"], "GPU-bb": None}


@pytest.mark.parametrize(
    ("cards", "given", "count", "visible"),
    [
        (_CARDS, None, 3, "MIG-1,MIG-3,GPU-bb"),
        (_CARDS, "0", 2, "MIG-1,MIG-3"),
        (_CARDS, "GPU-a", 2, "MIG-1,MIG-3"),
        (_CARDS, "MIG-3", 1, "MIG-3"),
        (_CARDS, "1", None, "1"),
        (_CARDS, "", None, ""),
        ({"GPU-aa": None}, None, None, None),
        (None, "MIG-1, MIG-2", 2, "MIG-1,MIG-2"),
        (None, None, None, None),
    ],
)
def test_each_mig_slice_counts_as_a_gpu(cards, given, count, visible):
    env = {} if given is None else {"CUDA_VISIBLE_DEVICES": given}
    assert expose_slices(env, _nvml(cards)) == count
    assert env.get("CUDA_VISIBLE_DEVICES") == visible
