"""Seeds that depend on the spec's seed and a purpose, and on nothing else."""

import hashlib


def derive_seed(seed: int, purpose: str, number: int = 0) -> int:
    """31 bits, which every library accepts."""
    digest = hashlib.sha256(f"{seed}/{purpose}/{number}".encode()).digest()
    return int.from_bytes(digest[:4]) >> 1
