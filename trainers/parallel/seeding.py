"""Seeds derived from the position in the training, so that no rank has random state to save."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.cuda.default_generators[index]
    return torch.default_generator


def seed_at(device: torch.device, *place: int) -> None:
    """Seed all global generators from a position, such as the step, batch and block."""
    seed = hash(place) % 2**32  # The hash of integers is the same in every process.
    torch.default_generator.manual_seed(seed)
    generator_of(device).manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@contextlib.contextmanager
def rank_local_rng(device: torch.device, index: int) -> Iterator[None]:
    """Give this rank a random stream of its own, for dropout on its shard or tile.

    The stream that the ranks share advances equally in all of them.
    """
    shared = int(torch.randint(2**31, (), device="cpu"))
    generator = generator_of(device)
    state = generator.get_state()
    generator.manual_seed(hash((shared, index)) % 2**32)
    try:
        yield
    finally:
        generator.set_state(state)
