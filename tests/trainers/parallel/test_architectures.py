"""Unchanged models give one process's numbers under mixtures of every dimension."""

import functools
import random

import pytest
from architectures import Training, train_together

pytestmark = pytest.mark.slow

_DIMENSIONS = {
    **dict.fromkeys(("llama", "gpt2", "bert", "vit"), ("data", "layer", "tensor")),
    **dict.fromkeys(("resnet", "unet"), ("data", "layer", "spatial")),
}


def mixture(name):
    """Return a layout of eight ranks with every dimension that applies, and seeded options."""
    generator = random.Random(name)
    parallel = dict.fromkeys(_DIMENSIONS[name], 2) | {
        # BatchNorm would normalize each micro-batch by itself.
        "microbatches": 1 if name == "resnet" else generator.randint(1, 2),
        "schedule": generator.choice(["gpipe", "1f1b", "interleaved"]),
        "recompute": generator.random() < 0.4,
        generator.choice(["shard_weights", "shard_optimizer"]): True,
    }
    return Training(name, parallel)


TRAININGS = list(map(mixture, _DIMENSIONS))


@functools.cache
def results():
    return train_together(TRAININGS)


@pytest.mark.parametrize(
    "at", range(len(TRAININGS)), ids=[f"{t.architecture} {t.parallel}" for t in TRAININGS]
)
def test_a_model_is_exact(at):
    TRAININGS[at].assert_exact(results()[at])
