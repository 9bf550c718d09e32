"""A step that a CPU replays changes its state exactly as the step itself does."""

import pytest
import torch
from torch.nn import functional

from rungway.trainers.packs.replay import CpuReplays


def with_autograd(state, inputs):
    weights = state.detach().requires_grad_()
    loss = functional.max_pool1d((inputs @ weights).relu()[None], 2).square().mean()
    state.sub_(torch.autograd.grad(loss, weights)[0], alpha=0.1)


def with_constants_and_changed_shapes(state, inputs):
    count = torch.tensor([1.0, 2.0, 3.0, 4.0]).add_(inputs[0])
    product = (inputs * count).t_().unsqueeze_(0)
    state.add_(product[0] @ inputs).add_(torch.zeros(4).index_add_(0, torch.arange(4), count))


def branching(state, inputs):
    state.add_(1 if inputs.sum() > 0 else -1)


def selecting(state, inputs):
    state.add_(inputs[inputs > 0].sum())


def through_numpy(state, inputs):
    state.add_(torch.from_numpy(inputs.numpy() * 2).sum(0))


@pytest.mark.parametrize(
    ("step", "is_replayed"),
    [
        (with_autograd, True),
        (with_constants_and_changed_shapes, True),
        *((step, False) for step in (branching, selecting, through_numpy)),
    ],
)
def test_it_gives_the_same_numbers_or_is_not_replayed(step, is_replayed):
    generator, calls = torch.Generator().manual_seed(0), []
    plain = torch.randn(4, 4, generator=generator)
    state = plain.clone()
    replays = CpuReplays(lambda: [state])
    for rows in [3, 2] * 8:
        step(plain, inputs := torch.randn(rows, 4, generator=generator))
        replays.run("train", lambda own: calls.append(step(state, own)), [inputs])
        assert state.equal(plain)
    assert len(calls) == (6 if is_replayed else 16)


def test_a_recording_that_was_dropped_is_made_again():
    state = torch.zeros(())
    replays = CpuReplays(lambda: [state])
    sizes = [size for _ in range(2) for size in range(1, 12) for _ in range(5)]
    for size in sizes:
        replays.run("sum", lambda own: state.add_(own.sum()), [torch.ones(size)])
    assert state == sum(sizes)
