"""The workers that the engine knows of: their credentials, their leases and what holds them up."""

import hashlib
from dataclasses import dataclass, field

from rungway.common.protocol import Address
from rungway.service.store.rows import WorkerRow

_LOADING_SECONDS = 1800
_HINDRANCE_SECONDS = 3  # A worker that waits says so every second.


def hash_token(token: str) -> str:
    """Tokens are long and random, so a plain hash cannot be reversed."""
    return hashlib.sha256(token.encode()).hexdigest()


@dataclass(eq=False)
class Worker:
    """What is known of a worker and need not outlast the service."""

    id: str
    experiment: str
    token_hash: str
    placed: bool = False  # its process has started
    ready: bool = False  # it has loaded the code, and asked for a job
    retiring: bool = False
    can_outlive_service: bool = False
    false_starts: int = 0  # of its experiment, when it was enlisted
    silences: list[float] = field(default_factory=lambda: [0])  # of each rank
    address: Address | None = None
    hindrance: str | None = None
    """What it waits for, such as room on a disk."""
    _age: float = 0
    _hindrance_age: float = 0

    @classmethod
    def of(cls, row: WorkerRow, has_started: bool) -> "Worker":
        return cls(
            row.id,
            row.experiment,
            row.token_hash,
            placed=has_started,
            ready=has_started,
            # One that never had a job may be half a gang, whose meeting place is forgotten.
            can_outlive_service=row.is_detached and (row.sequence > 0 or not has_started),
            silences=[0] * row.ranks,
        )

    @property
    def ranks(self) -> int:
        return len(self.silences)

    def hear(self, rank: int, hindrance: str | None) -> None:
        if rank < self.ranks:
            self.silences[rank] = 0
        if hindrance:
            self.hindrance, self._hindrance_age = hindrance, 0

    def tick(self, seconds: float, lease_seconds: float) -> str | None:
        """If it is overdue, returns what completes the sentence "The worker ..."."""
        for rank in range(self.ranks):
            self.silences[rank] += seconds
        self._hindrance_age += seconds
        if self._hindrance_age > _HINDRANCE_SECONDS:
            self.hindrance = None
            self._age += seconds
        if (longest := max(self.silences)) > lease_seconds:
            cause = f"was silent past its lease of {lease_seconds:g} s"
            is_gang = self.ranks > 1
            return f"lost rank {self.silences.index(longest)}, which {cause}" if is_gang else cause
        if not self.ready and self._age > _LOADING_SECONDS:
            return f"was still loading after {_LOADING_SECONDS // 60} minutes"
        return None
