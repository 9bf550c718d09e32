"""The methods for a collective. A method is an algorithm with a segment size."""

from typing import Literal, NamedTuple

from rungway.common.size_limits import KIB, MIB

Collective = Literal["all_reduce", "broadcast"]
COLLECTIVES: tuple[Collective, ...] = ("all_reduce", "broadcast")


class Method(NamedTuple):
    """An algorithm and a segment size, written in profiles as `ring/128K`."""

    algorithm: str
    segment: int = 0  # in bytes; 0 sends the message whole

    def __str__(self) -> str:
        return f"{self.algorithm}/{self.segment // KIB}K" if self.segment else self.algorithm

    @classmethod
    def named(cls, name: str) -> "Method":
        algorithm, _, segment = name.partition("/")
        return cls(algorithm, int(segment.removesuffix("K") or 0) * KIB)

    @property
    def shares_memory(self) -> bool:
        return self.algorithm.startswith("shared")

    @property
    def sends_messages(self) -> bool:
        return self != GLOO and not self.shares_memory


GLOO = Method("gloo")
LARGEST_SEGMENT = MIB
_TREES = ("linear", "binomial", "binary", "chain")
ALGORITHMS: dict[Collective, tuple[str, ...]] = {
    "all_reduce": (*_TREES, "ring", "doubling", "rabenseifner", "shared", "shared-split"),
    "broadcast": (*_TREES, "ring", "shared"),
}
_WHOLE_ONLY = ("linear", "doubling", "rabenseifner")
_SEGMENTS = (128 * KIB, LARGEST_SEGMENT)


def methods_for(collective: Collective, on_one_host: bool) -> list[Method]:
    """Return the methods worth timing. Shared memory needs all ranks on one host."""
    found = [GLOO]
    for algorithm in ALGORITHMS[collective]:
        if not Method(algorithm).shares_memory:
            segments = () if algorithm in _WHOLE_ONLY else _SEGMENTS
            found += [Method(algorithm, segment) for segment in (0, *segments)]
        elif on_one_host:
            found += [Method(algorithm, segment) for segment in _SEGMENTS]
    return found
