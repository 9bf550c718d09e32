"""Tracks the live workers in memory: their credentials, their leases and what blocks them."""

import contextlib
import hashlib
import hmac
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rungway.common.protocol import Address, WorkerResources
from rungway.service.errors import Unauthorized
from rungway.service.store.rows import WorkerRow
from rungway.spec.resources import Resources
from rungway.wire import Params

DISMISSED = "this worker was dismissed, or its lease ran out"
_LOADING_SECONDS = 1800
_CROWDED_SECONDS = 300
_BLOCKED_SECONDS = 3  # A blocked worker repeats its reason every second.


def hash_token(token: str) -> str:
    """Hash a token for storage. Tokens are long and random, so a plain hash is enough."""
    return hashlib.sha256(token.encode()).hexdigest()


def shape_of(resources: Resources) -> WorkerResources:
    """Return what each rank of a worker holds, in the protocol's form."""
    shape = WorkerResources(cpus=resources.cpus, gpus=resources.gpus)
    if resources.has_cpu_actors:
        shape["has_cpu_actors"] = True
    return shape | {"accelerator": resources.accelerator} if resources.accelerator else shape


@dataclass(eq=False)
class WorkerState:
    """The facts about a worker that need not outlast the service."""

    id: str
    experiment: str
    token_hash: str
    placed: bool = False  # Its process has started.
    ready: bool = False  # It has loaded the code, and asked for a job.
    retiring: bool = False
    can_outlive_service: bool = False
    earlier_failed_starts: int = 0  # of its experiment's workers, when it was registered
    silent_seconds: list[float] = field(default_factory=lambda: [0])  # of each rank
    address: Address | None = None  # of the gang's rendezvous
    blocked_reason: str | None = None
    """What it waits for, such as room on a disk."""
    setting: Params | None = None
    lease_seconds: float | None = None
    """The lease that an external client has asked for. No other worker has one of its own."""
    devices: frozenset[tuple[str, int]] = frozenset()
    """Its GPUs, each as a node and a number there. They are known once the allocator has told."""
    _is_kept_waiting: bool = False
    _age: float = 0
    _blocked_reason_age: float = 0

    @classmethod
    def of(cls, row: WorkerRow, has_started: bool) -> "WorkerState":
        return cls(
            row.id,
            row.experiment,
            row.token_hash,
            placed=has_started,
            ready=has_started,
            # One that never had a job may be half a gang, whose rendezvous address is forgotten.
            can_outlive_service=row.is_detached and (row.sequence > 0 or not has_started),
            silent_seconds=[0] * row.ranks,
            setting=row.setting,
            lease_seconds=row.lease_seconds,
        )

    @property
    def ranks(self) -> int:
        return len(self.silent_seconds)

    def renew_lease(self, rank: int = 0, blocked_reason: str | None = None) -> None:
        if rank < self.ranks:
            self.silent_seconds[rank] = 0
        if blocked_reason:
            self.blocked_reason, self._blocked_reason_age = blocked_reason, 0

    @contextlib.contextmanager
    def kept_waiting(self) -> Iterator[None]:
        """Hold its lease while the service takes long over its call."""
        self._is_kept_waiting = True
        try:
            yield
        finally:
            self._is_kept_waiting = False

    def tick(self, seconds: float, lease_seconds: float) -> str | None:
        """Advance its clocks. If it is overdue, return the rest of a sentence "The worker ..."."""
        lease_seconds = self.lease_seconds or lease_seconds
        for rank in range(self.ranks):
            self.silent_seconds[rank] += 0 if self._is_kept_waiting else seconds
        self._blocked_reason_age += seconds
        if self._blocked_reason_age > _BLOCKED_SECONDS:
            self.blocked_reason = None
            self._age += seconds
        if (longest := max(self.silent_seconds)) > lease_seconds:
            cause = f"was silent past its lease of {lease_seconds:g} s"
            rank = self.silent_seconds.index(longest)
            return f"lost rank {rank}, which {cause}" if self.ranks > 1 else cause
        if not self.ready and self._age > _LOADING_SECONDS:
            return f"was still loading after {_LOADING_SECONDS // 60} minutes"
        return None


class WorkerRegistry:
    """The workers of all experiments. Any thread may read it; changes need the engine's lock."""

    def __init__(self, stored: Iterable[WorkerRow]) -> None:
        self._workers = {row.id: WorkerState.of(row, has_started=True) for row in stored}
        self._failed_starts: dict[str, int] = {}  # in a row, by experiment
        self._crowded: dict[tuple[str, int], float] = {}  # the seconds that each stays so

    def __len__(self) -> int:
        return len(self._workers)

    def all(self) -> list[WorkerState]:
        return list(self._workers.values())

    def of_experiment(self, experiment: str) -> list[WorkerState]:
        return [worker for worker in self.all() if worker.experiment == experiment]

    def by_experiment(self) -> dict[str, list[WorkerState]]:
        found: dict[str, list[WorkerState]] = {}
        for worker in self.all():
            found.setdefault(worker.experiment, []).append(worker)
        return found

    def find(self, id: str) -> WorkerState | None:
        return self._workers.get(id)

    def require(self, id: str) -> WorkerState:
        """Return a worker, or refuse its call if it is no longer known."""
        if worker := self._workers.get(id):
            return worker
        raise Unauthorized(DISMISSED)

    def authenticate(self, id: str, token: str) -> bool:
        worker = self._workers.get(id)
        return worker is not None and hmac.compare_digest(worker.token_hash, hash_token(token))

    def add(self, row: WorkerRow, has_started: bool = False) -> None:
        worker = self._workers[row.id] = WorkerState.of(row, has_started)
        worker.earlier_failed_starts = self._failed_starts.get(row.experiment, 0)

    def discard(self, id: str) -> None:
        self._workers.pop(id, None)

    def mark_placed(self, id: str) -> None:
        if worker := self._workers.get(id):
            worker.placed = True

    def mark_crowded(self, devices: Iterable[tuple[str, int]]) -> None:
        """Note that a trial found no room on these GPUs, so that new workers prefer others."""
        self._crowded = self._crowded | dict.fromkeys(devices, _CROWDED_SECONDS)

    def crowded_devices(self) -> frozenset[tuple[str, int]]:
        return frozenset(self._crowded)

    def tick(self, seconds: float) -> None:
        self._crowded = {
            device: left - seconds for device, left in self._crowded.items() if left > seconds
        }

    def count_failed_start(self, worker: WorkerState) -> int | None:
        """Count a worker that died before it was ready, and return its experiment's count.

        Workers that start together and die together, as with their node, count once. For all but
        the first of them, the result is None.
        """
        if worker.earlier_failed_starts != self._failed_starts.get(worker.experiment, 0):
            return None
        count = self._failed_starts[worker.experiment] = worker.earlier_failed_starts + 1
        return count

    def reset_failed_starts(self, experiment: str) -> None:
        self._failed_starts.pop(experiment, None)
