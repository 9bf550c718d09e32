"""Random numbers that depend on where they are drawn, so that no rank has state to save."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.cuda.default_generators[index]
    return torch.default_generator


def seed_at(device: torch.device, *place: int) -> None:
    seed = hash(place) % 2**32  # The hash of whole numbers is the same in every process.
    torch.default_generator.manual_seed(seed)
    _generator(device).manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@contextlib.contextmanager
def own_randomness(device: torch.device, member: int) -> Iterator[None]:
    """For dropout on a rank's own part. The stream that the ranks share moves on alike in all."""
    shared = int(torch.randint(2**31, ()))
    generator = _generator(device)
    state = generator.get_state()
    generator.manual_seed(hash((shared, member)) % 2**32)
    try:
        yield
    finally:
        generator.set_state(state)
