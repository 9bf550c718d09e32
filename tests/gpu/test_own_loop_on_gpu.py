"""`trial.parallelize` on a GPU."""

import functools

import own_loops
import pytest
import torch
from own_loops import cross_entropy, network, rows, sgd, train
from pausing import Run

import rungway

LAYOUTS = pytest.mark.parametrize("parallel", ["auto", {"microbatches": 2}])


@LAYOUTS
def test_a_pause_changes_nothing(gpu, tmp_path, parallel):
    function = functools.partial(train, kind="cycle", dropout=0.2)
    on_gpu = {"resources": {"gpus": 1}, "parallel": parallel}
    own_loops.assert_same_with_pauses(lambda: Run(tmp_path, function, **on_gpu))


@LAYOUTS
def test_batches_may_be_on_either_side_and_give_the_numbers_of_a_cpu(gpu, parallel):
    def results(device, place):
        torch.manual_seed(0)
        trainer = rungway.parallelize(
            network(), optimizer=sgd, loss=cross_entropy, parallel=parallel, device=device
        )
        batch = [tensor.to(place) for tensor in rows()[:]]
        losses = [float(trainer.step(batch)) for _ in range(2)]
        outputs = trainer.predict(batch)
        assert outputs.device.type == (device or "cuda")
        return losses, trainer.evaluate([batch]), outputs.cpu(), trainer.state_dict()["model"]

    expected = results("cpu", "cpu")
    for place in ("cpu", "cuda"):
        torch.testing.assert_close(results(None, place), expected, rtol=0, atol=1e-10)


def test_a_plain_step_never_waits_for_the_device(gpu):
    trainer = rungway.parallelize(network(0.2), optimizer=sgd, loss=cross_entropy, clip_norm=1)
    first = float(trainer.step(rows()[:]))
    with gpu.no_waits():
        losses = [trainer.step(rows()[:]) for _ in range(20)]
    assert float(losses[-1]) < first
