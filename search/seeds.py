"""Seeds that depend on the spec's seed and a purpose, and on nothing else."""

import hashlib
import random


def derive_seed(seed: int, purpose: str, number: int = 0) -> int:
    """31 bits, which every library accepts."""
    digest = hashlib.sha256(f"{seed}/{purpose}/{number}".encode()).digest()
    return int.from_bytes(digest[:4]) >> 1


def derive_generator(seed: int, purpose: str, number: int = 0) -> random.Random:
    return random.Random(derive_seed(seed, purpose, number))
