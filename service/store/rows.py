"""Rows as the engine holds them. Each field is a column."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rungway.common.protocol import SyncAnswer
from rungway.wire import (
    CodeVersion,
    EarlyRungs,
    ExperimentState,
    Metrics,
    Params,
    TrialState,
    Usage,
)

ADMIN = "admin"
"""The name of the service's own token."""

_MOST_WARNINGS = 20
_MOST_ALIKE = 3
_OPENING = 24  # characters


def new_version(
    number: int, spec: Mapping[str, Any], commit: str | None, created_at: float
) -> CodeVersion:
    """Describe the code that a spec names."""
    return CodeVersion(
        version=number,
        code=spec.get("code"),
        trial=spec["trial"],
        commit=commit,
        packages={},
        created_at=created_at,
    )


def versions_of(experiment: Any) -> list[CodeVersion]:
    """Return the versions of an experiment's row, also if it was stored without any."""
    return list(
        experiment.versions or [new_version(1, experiment.spec, None, experiment.created_at)]
    )


@dataclass
class ExperimentRow:
    id: str
    idempotency_key: str | None
    fingerprint: str
    spec: dict[str, Any]
    warnings: list[str]
    created_at: float
    owner: str = ADMIN
    state: ExperimentState = "running"
    reason: str | None = None
    seconds: float = 0
    repeated_steps: int = 0  # trained again by trials that had saved nothing
    packing: str | None = None  # how trials are packed, as a worker last described it
    data_seconds: float = 0
    job_seconds: float = 0  # of the jobs that timed their wait for data
    usage: Usage | None = None  # of the attempts that have ended, and the workers' overhead
    early_rungs: EarlyRungs | None = None
    versions: list[CodeVersion] | None = None  # None in experiments from before it was recorded
    tags: list[str] | None = None
    note: str | None = None
    is_unannounced: bool = False  # It has ended, and the webhook is still to be told.

    @property
    def version(self) -> int:
        """The number of the code's latest version."""
        return len(self.versions) if self.versions else 1

    def warn(self, warning: str) -> None:
        """Add a warning. Only a few that start alike are kept, so that others have room."""
        alike = sum(known[:_OPENING] == warning[:_OPENING] for known in self.warnings)
        has_room = alike < _MOST_ALIKE and len(self.warnings) < _MOST_WARNINGS
        if has_room and warning not in self.warnings:
            self.warnings = [*self.warnings, warning]


@dataclass
class TrialRow:
    experiment: str
    number: int
    params: Params
    origin: str
    parent: int | None = None
    start_step: int = 0  # where a clone took over from its parent, or a newcomer joined a league
    state: TrialState = "pending"
    reason: str | None = None
    error: str | None = None
    step: int = 0
    metrics: Metrics = field(default_factory=dict)  # the latest value of each
    rank_step: int = 0  # `step`, or max_steps once completed
    score: float | None = None
    best_step: int | None = None
    best_score: float | None = None
    checkpoint: str | None = None
    checkpoint_step: int | None = None
    checkpoint_size: int = 0
    best_checkpoint: str | None = None
    best_checkpoint_step: int | None = None
    best_checkpoint_size: int = 0
    attempts: int = 0
    losses: int = 0  # worker failures since its last checkpoint or result
    seconds: float = 0
    output_size: int = 0
    is_stripped: bool = False  # Its checkpoint was deleted to save space, or found damaged.
    data_seconds: float | None = None
    usage: Usage | None = None  # of the attempts that have ended
    notes: dict[str, Any] | None = None
    is_resumable: bool = True  # whether training can go on from its checkpoint
    version: int = 1  # of the code that last trained it
    space: dict[str, Any] | None = None  # as its objective has defined it

    @property
    def saved_step(self) -> int:
        """The step at which its next job starts."""
        saved = self.checkpoint_step if self.is_resumable else None
        return saved or (self.start_step if self.parent is None else 0)

    @property
    def checkpoint_bytes(self) -> int:
        return self.checkpoint_size + self.best_checkpoint_size * (len(self.checkpoints) - 1)

    @property
    def checkpoints(self) -> set[str]:
        return {name for name in (self.checkpoint, self.best_checkpoint) if name}


@dataclass
class AttemptRow:
    experiment: str
    trial: int
    number: int
    worker: str
    known_step: int  # results up to here were stored by earlier attempts
    start_step: int
    end_step: int
    started_at: float
    seconds: float = 0
    outcome: str | None = None
    held_seconds: float | None = None  # more than `seconds`, if it shared its worker
    usage: Usage | None = None
    version: int = 1
    max_steps: int | None = None  # as its worker knew it


@dataclass
class DonorRow:
    experiment: str
    trial: int
    step: int
    checkpoint: str


@dataclass
class WorkerRow:
    id: str
    experiment: str
    token_hash: str
    sequence: int = 0
    answer: SyncAnswer | None = None
    ranks: int = 1
    is_detached: bool = False  # on an outside Ray cluster, where it can outlive the service
    setting: Params | None = None  # the values that it has of the parameters in `apply`
    gpus: float = 0  # of all its ranks
    price: float = 0  # of a second
    version: int = 1
    max_steps: int | None = None
    lease_seconds: float | None = None  # only of a client that has asked for an external job


@dataclass
class TokenRow:
    name: str
    token_hash: str
    read_only: bool
    created_at: float
