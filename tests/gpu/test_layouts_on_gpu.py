"""Layouts on a device: their numbers, their waits, and their calls under NCCL's rules of order."""

import functools

import pytest
from nccl_model import DeadlockError, MismatchError, replay
from pretend_gangs import record_one_batch, train_in_turn
from splitting import Case, assert_same, plain, split

pytestmark = pytest.mark.slow

TILES = {"ranks": 2, "split": "image"}
# Each has the number of process groups that a rank may hold, with the default one.
LAYOUTS = [
    ("mlp", {"layer": 4, "microbatches": 8, "cuts": [2, 4, 6]}, 3),
    ("mlp", {"layer": 4, "microbatches": 4, "schedule": "gpipe", "recompute": True}, 3),
    ("mlp", {"layer": 2, "data": 2, "microbatches": 3, "schedule": "interleaved"}, 4),
    ("mlp", {"layer": 2, "tensor": 2, "microbatches": 2, "schedule": "pipedream"}, 4),
    # Its unused layer is summed in a group of its own, after the backward pass.
    ("fancy with momentum", {"data": 4, "shard_optimizer": True}, 4),
    ("fancy with momentum", {"spatial": 2, "tensor": 2, "halo": "fused"}, 5),
    ("convnet", {"spatial": 4}, 3),
    ("convnet", {"layer": 4, "microbatches": 2, "bidirectional": True, "cuts": [2, 5, 8]}, 5),
    ("convnet", {"stages": [TILES, {"ranks": 2}], "microbatches": 2, "cuts": [5]}, 5),
    ("tied", {"layer": 2, "tensor": 2, "microbatches": 2}, 5),
]
EIGHT = {"data": 2, "layer": 2, "spatial": 2, "microbatches": 2, "bidirectional": True}


def case_of(model, parallel):
    """An epoch has two batches, and the second leaves some ranks without a sample."""
    clip_norm = None if parallel.get("schedule") == "pipedream" else 0.01
    return Case(model, parallel, samples=11, clip_norm=clip_norm)


def assert_right(case, ranks):
    expected = plain(case, epochs=1)
    if case.layout.schedule == "pipedream":  # test_exactness.py checks its stale weights.
        expected = split(case, epochs=1)[0]
    assert_same(ranks[0], expected)
    assert {wait for rank in ranks for wait in rank["waits"]} == set()
    for blocking in (False, True):
        replay([rank["calls"] for rank in ranks], blocking)


@functools.cache
def warm_gang():
    return train_in_turn([case_of(model, parallel) for model, parallel, _ in LAYOUTS])


@pytest.mark.parametrize("at", range(len(LAYOUTS)), ids=lambda at: str(LAYOUTS[at][:2]))
def test_a_layout_is_exact_never_waits_and_keeps_only_its_own_groups(at):
    model, parallel, groups = LAYOUTS[at]
    assert_right(case_of(model, parallel), warm_gang()[at])
    assert max(rank["groups"] for rank in warm_gang()[at]) == groups


def test_five_dimensions_on_eight_ranks():
    case = case_of("convnet", EIGHT | {"cuts": [5]})
    assert_right(case, *train_in_turn([case]))


@pytest.mark.real_gpu
@pytest.mark.parametrize(
    "parallel", [{"data": 2}, EIGHT | {"microbatches": 4, "tensor": 2}], ids=str
)
def test_ranks_that_share_one_gpu(parallel):
    case = Case("convnet", parallel, clip_norm=0.1)
    assert_same(split(Case("convnet", parallel, clip_norm=0.1, device="cuda"))[0], plain(case))


ONE_F_ONE_B = {"layer": 4, "microbatches": 8}
WITH_TILES = {"layer": 2, "spatial": 2, "microbatches": 8}
INTERLEAVED = ONE_F_ONE_B | {"schedule": "interleaved"}


def test_every_schedule_idles_no_more_than_its_bubble():
    ideals = [
        (ONE_F_ONE_B, 3 / 11),
        (ONE_F_ONE_B | {"microbatches": 16}, 3 / 19),
        (ONE_F_ONE_B | {"schedule": "gpipe"}, 3 / 11),
        (ONE_F_ONE_B | {"schedule": "pipedream"}, 3 / 11),
        (ONE_F_ONE_B | {"bidirectional": True}, 1 / 9),
        (INTERLEAVED, 3 / 19),
        (WITH_TILES, 1 / 9),
    ]
    recordings = record_one_batch(4, [(parallel, None) for parallel, _ in ideals])
    for (parallel, ideal), ranks in zip(ideals, recordings, strict=True):
        print(f"{parallel} idles {replay(ranks):.3f}, and ideally {ideal:.3f}")
        assert replay(ranks) == pytest.approx(ideal, abs=0.02), parallel
        replay(ranks, blocking=True)


def test_planted_faults_are_found():
    runs = [
        (ONE_F_ONE_B, "shared communicator"),
        (WITH_TILES, "shared communicator"),
        (INTERLEAVED, "receives first"),
        (ONE_F_ONE_B, "receives first"),
        (ONE_F_ONE_B, "unconnected groups"),
        ({"data": 4}, None),
    ]
    shared, shared_by_tiles, interleaved, early, unconnected, sound = record_one_batch(4, runs)
    print(f"On one group, 1F1B idles {replay(shared):.3f}, and tiles {replay(shared_by_tiles):.3f}")
    assert replay(shared) > 3 / 11 + 0.05
    assert replay(shared_by_tiles) > 1 / 9 + 0.05
    with pytest.raises(DeadlockError):
        replay(interleaved)
    with pytest.raises(DeadlockError):
        replay(early, blocking=True)
    with pytest.raises(MismatchError, match="without its other ranks"):
        replay(unconnected)
    first, *rest = sound[0]
    other = first._replace(collective=("broadcast", *first.collective[1:]))
    with pytest.raises(MismatchError, match="disagree on a collective"):
        replay([[other, *rest], *sound[1:]])
