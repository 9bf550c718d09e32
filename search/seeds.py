"""Derives independent random streams from the spec's seed.

Changing a `purpose` string changes the trials that an existing spec runs.
"""

import hashlib
import random


def derive_seed(seed: int, purpose: str, number: int = 0) -> int:
    """Return a seed that depends only on the arguments. Every library accepts its 31 bits."""
    digest = hashlib.sha256(f"{seed}/{purpose}/{number}".encode()).digest()
    return int.from_bytes(digest[:4]) >> 1


def derive_generator(seed: int, purpose: str, number: int = 0) -> random.Random:
    """Return a random generator that depends only on the arguments."""
    return random.Random(derive_seed(seed, purpose, number))
