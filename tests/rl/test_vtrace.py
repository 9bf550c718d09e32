import numpy as np
import pytest
import torch
from gymnasium import spaces

from rungway.trainers.recipes.agents.actions import head_for
from rungway.trainers.recipes.impala.vtrace import vtrace


def by_definition(ratios, rewards, discounts, values):
    """The paper's sum for each target, for one stretch of one episode."""
    clipped, steps = np.minimum(ratios, 1), range(len(rewards))
    errors = [clipped[t] * (rewards[t] + discounts[t] * values[t + 1] - values[t]) for t in steps]
    targets = [
        values[s] + sum(np.prod(discounts[s:t] * clipped[s:t]) * errors[t] for t in steps[s:])
        for s in range(len(values))
    ]
    gains = [clipped[s] * (rewards[s] + discounts[s] * targets[s + 1] - values[s]) for s in steps]
    return targets[:-1], gains


@pytest.mark.parametrize("seed", range(10))
def test_it_equals_its_definition_in_each_episode_of_an_unroll(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 7, 4)
    slots = lengths.sum() + 3  # with one between each two episodes
    ratios, discounts = rng.lognormal(size=slots), np.full(slots, rng.uniform(0.5, 1))
    rewards, values = rng.normal(size=slots), rng.normal(size=slots + 1)
    ends = np.cumsum(lengths + 1) - 1
    ratios[ends[:-1]] = 0
    discounts[ends[::2] - 1] = 0  # Two terminate, one is truncated, and the last goes on.
    found = vtrace(*(each[:, None] for each in (ratios, rewards, discounts, values)))
    for start, end in zip(ends - lengths, ends, strict=True):
        own = slice(start, end)
        expected = by_definition(ratios[own], rewards[own], discounts[own], values[start : end + 1])
        np.testing.assert_allclose([each[own, 0] for each in found], expected, atol=1e-12)


def test_on_policy_it_is_the_n_step_return():
    found = vtrace(np.ones(3), np.array([1.0, 2, 4]), np.full(3, 0.5), np.array([9.0, 9, 9, 8]))
    assert found.values.tolist() == [1 + 1 + 1 + 1, 2 + 2 + 2, 4 + 4]


def test_chances_and_entropies_are_torchs():
    rng, kinds = np.random.default_rng(0), torch.distributions
    outputs = torch.from_numpy(rng.uniform(-1, 1, (5, 6)))
    for space, parts in (
        (
            spaces.MultiDiscrete([2, 4]),
            [kinds.Categorical(logits=o) for o in outputs.split([2, 4], 1)],
        ),
        (
            spaces.Box(0, 1, (3,)),
            [kinds.Normal(outputs[:, i], outputs[:, 3 + i].exp()) for i in range(3)],
        ),
    ):
        head = head_for(space)
        draws = torch.from_numpy(head.draw(outputs.numpy(), rng))
        logs = sum(part.log_prob(draws[:, at]) for at, part in enumerate(parts))
        expected = logs, sum(part.entropy() for part in parts)
        torch.testing.assert_close(head.log_prob_and_entropy(outputs, draws), expected)


def test_draws_follow_the_chances():
    logits = np.log(np.tile([0.1, 0.6, 0.3], (20_000, 1)))
    draws = head_for(spaces.Discrete(3)).draw(logits, np.random.default_rng(0))
    assert np.bincount(draws[:, 0]) / 20_000 == pytest.approx([0.1, 0.6, 0.3], abs=0.015)
