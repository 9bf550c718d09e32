"""`shard_weights` trains as one process does, whatever path each rank takes through the model."""

import nccl_model
import pytest
from architectures import train_together
from ranks import on_ranks
from sharded_weights import (
    IMAGE_MODEL,
    WORD_MODEL,
    Awkward,
    Checkpointed,
    Routed,
    in_one_gang,
    on_the_pretend_device,
    sharded,
)

pytestmark = pytest.mark.slow


TRAININGS = {
    "llama": sharded("llama", microbatches=2),
    "resnet": sharded("resnet"),
    "t5, recomputed": sharded("t5", recompute=True),
    "awkward": sharded(Awkward, 4),
    "routed": sharded(Routed, 4),
    "routed, recomputed": sharded(Routed, microbatches=2, recompute=True),
    "checkpointed": sharded(Checkpointed),
    "1f1b": sharded("gpt2", layer=2, microbatches=3),
    "gpipe": sharded(WORD_MODEL, layer=2, microbatches=2, schedule="gpipe", recompute=True),
    "interleaved": sharded(WORD_MODEL, layer=2, microbatches=2, schedule="interleaved"),
    "bidirectional": sharded(WORD_MODEL, layer=2, microbatches=2, bidirectional=True),
    "tensor": sharded("gpt2", tensor=2),
    "tiles": sharded(IMAGE_MODEL, spatial=2),
    "tiles, with shard_optimizer": sharded(IMAGE_MODEL, spatial=2, shard_optimizer=True),
}


@pytest.fixture(scope="module")
def results():
    return dict(zip(TRAININGS, train_together(list(TRAININGS.values())), strict=True))


@pytest.mark.parametrize("name", TRAININGS)
def test_training_equals_one_process(name, results):
    TRAININGS[name].assert_exact(results[name])


def test_ragged_batches_wait_for_no_device_and_keep_nccls_order():
    trainings = [
        sharded(WORD_MODEL, layer=2, microbatches=2),
        sharded(WORD_MODEL, layer=2, microbatches=2, bidirectional=True, recompute=True),
    ]
    by_rank = on_ranks(4, on_the_pretend_device, trainings)
    for training, ranks in zip(trainings, zip(*by_rank, strict=True), strict=True):
        losses, waits, calls = zip(*ranks, strict=True)
        assert losses[0] == pytest.approx(training.plain()["losses"][:-1], abs=1e-10)
        assert not any(waits)
        nccl_model.replay(calls, blocking=True)


@pytest.fixture(scope="module")
def gang():
    return on_ranks(2, in_one_gang)


def test_mixed_precision_trains_as_it_does_without_shards(gang):
    for unsharded, ours in gang[0]["mixed"]:
        assert ours == pytest.approx(unsharded, rel=1e-2)


def test_a_rank_keeps_its_rows_and_gathers_one_block_at_a_time(gang):
    block = 64 * 64 * 4
    for rank in gang:
        assert rank["bytes"] == ([block] * 16, 8 * block)


def test_trials_on_a_warm_gang_leave_nothing_behind(gang):
    trials = gang[0]["trials"]
    assert trials == trials[:2] * 3
    assert [models for _, models, _ in trials] == [0] * 6
