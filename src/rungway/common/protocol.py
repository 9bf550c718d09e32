"""The messages between a worker and the service. docs/design/architecture.md explains them."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from rungway.wire import Metrics, Params, Usage

TUNING_REPORT = "report.json"
"""What the trial behind `rungway tune-collectives` leaves in its checkpoint."""


class WorkerResources(TypedDict):
    cpus: float
    gpus: float
    accelerator: NotRequired[str]
    has_cpu_actors: NotRequired[bool]
    """Whether only rank 0 holds the GPUs."""


def resources_of_rank(resources: WorkerResources, rank: int) -> WorkerResources:
    if rank and resources.get("has_cpu_actors"):
        return WorkerResources(cpus=resources["cpus"], gpus=0)
    return resources


class GangPlacement(TypedDict):
    """One rank of a gang. A gang is one worker, and only its rank 0 takes jobs."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    node_rank: int
    devices: str


class Address(TypedDict):
    """Where rank 0 waits for the others."""

    host: str
    port: int


class Launch(TypedDict):
    """Everything that a new worker process needs."""

    worker: str
    token: str
    url: str
    experiment: str
    spec: dict[str, Any]
    storage_url: str
    scratch: str | None
    lease_seconds: float
    checkpoint_seconds: float
    data_cache_bytes: NotRequired[float]
    powercap_dir: NotRequired[str]
    place: NotRequired[GangPlacement]
    devices: NotRequired[str]
    """This rank's own GPUs."""
    shared: NotRequired[str]
    """The folder that the experiment's workers on this node share."""
    variables: NotRequired[dict[str, str]]
    """The spec's environment variables, for a process that was started before they were known."""


class Checkpoint(TypedDict):
    name: str
    size: int
    is_resumable: NotRequired[bool]
    """False if it holds files or weights to hand over, but training cannot go on from it."""
    free_bytes: NotRequired[int]
    """What was left of the storage's disk once it was written."""


class OpponentSnapshot(TypedDict):
    """A frozen trial that a job may play. It stays in the storage until the job has a result."""

    trial: int
    step: int
    params: Params
    checkpoint: str
    share: float


class Match(TypedDict):
    """Games against the trial `opponent`, as it was at `opponent_step`."""

    opponent: int
    opponent_step: int
    wins: int
    draws: int
    losses: int


class Job(TypedDict):
    """Train `trial` from `checkpoint`, which holds `start_step` steps, up to `stop_step`.

    A newcomer to a league has a `start_step`, and no checkpoint.
    """

    trial: int
    attempt: int
    params: Params
    seed: int
    data_seed: int
    checkpoint: str | None
    start_step: int
    stop_step: int
    best_value: float | None
    lease_seconds: float
    resources: WorkerResources
    checkpoint_size: NotRequired[int]
    inherited: NotRequired[bool]
    """Whether the checkpoint is a parent's, which had other parameters."""
    is_revised: NotRequired[bool]
    """Whether the checkpoint may be from other code, or from a shorter `max_steps`."""
    is_given: NotRequired[bool]
    """Whether a user chose an objective's parameters, which then hold even outside their ranges."""
    room: NotRequired[int]
    """The pack quota: how many jobs this worker could hold now, if it packed them."""
    losses: NotRequired[int]
    """The worker failures on this trial since its checkpoint, perhaps for lack of memory."""
    opponents: NotRequired[list[OpponentSnapshot]]
    is_reached: NotRequired[bool]
    """The value at `start_step` is already the first one at or past `stop_step`."""


class Suggestions(TypedDict):
    """The parameters that an objective has asked for so far, and the range of each."""

    params: Params
    space: dict[str, dict[str, Any]]


class Report(TypedDict):
    step: int
    metrics: Metrics
    checkpoint: NotRequired[Checkpoint]
    usage: NotRequired[Usage]
    """The job's usage up to this step, if the spec asks for it."""
    matches: NotRequired[list[Match]]
    suggested: NotRequired[Suggestions]
    notes: NotRequired[dict[str, Any]]
    warnings: NotRequired[list[str]]
    """For the whole experiment. They are shown without waiting for the job's end."""


Outcome = Literal["reached", "completed", "diverged", "failed", "interrupted", "stopped"]
"""A trial that is "stopped" has pruned itself."""


class OutOfMemory(TypedDict):
    """The facts about a job that ran out of a GPU's memory. An unknown one is left out."""

    is_over_share: NotRequired[bool]
    """What the worker held and asked for is more than its share, so an empty device is no help."""
    has_neighbour: NotRequired[bool]
    """Another worker or program held memory on the device."""
    share_bytes: NotRequired[int]


class Ending(TypedDict):
    outcome: Outcome
    seconds: NotRequired[float]
    step_seconds: NotRequired[float]
    data_seconds: NotRequired[float]
    """The part of `seconds` that it waited for data."""
    error: NotRequired[str]
    reason: NotRequired[str]
    """The `error` in one line."""
    warning: NotRequired[str]
    """For the whole experiment, so it names no trial."""
    warnings: NotRequired[list[str]]
    notes: NotRequired[dict[str, Any]]
    suggested: NotRequired[Suggestions]
    """`warnings`, `notes` and `suggested` hold what no report has carried yet."""
    starts_over: NotRequired[bool]
    """Its checkpoint turned out to be of no use, so the trial is to train again from step 1."""
    damage: NotRequired[str]
    """With "interrupted": how its checkpoint differs from what was written."""
    is_unloaded: NotRequired[bool]
    """The worker has gone on to another job, so this trial cannot continue in place."""
    has_begun: NotRequired[bool]
    """With "failed": its set-up was over, so the checkpoint had been loaded."""
    out_of_memory: NotRequired[OutOfMemory]
    """With "failed". The service decides whether the trial is tried again."""


class Update(TypedDict):
    """What has happened in one job since the last call."""

    trial: int
    attempt: int
    reports: list[Report]
    output: str
    usage: NotRequired[Usage]
    """The job's usage so far. The service adds what follows from `seconds`."""
    ending: NotRequired[Ending]


class LateNotes(TypedDict):
    """What an objective noted after it was told that it is pruned."""

    trial: int
    notes: dict[str, Any]


class SyncRequest(TypedDict):
    """A worker's call, with an update for every job that it holds.

    Repeating a `sequence` repeats the answer and changes nothing.
    """

    sequence: int
    updates: list[Update]
    wanted: int
    broken: NotRequired[str]
    warning: NotRequired[str]
    """Why this worker has to be replaced."""
    late_notes: NotRequired[LateNotes]
    is_pack: NotRequired[bool]
    """Whether it trains the `wanted` jobs at once, beside those that it holds."""
    is_saving: NotRequired[bool]
    """Whether its job is over but for writing a checkpoint, so that it could begin another."""
    packing: NotRequired[str]
    """How it packs its trials, or why it does not."""
    packages: NotRequired[dict[str, str]]
    """The versions of Python and the main packages. Only a worker's first call has them."""
    overhead: NotRequired[float]
    """The CPU seconds outside any job, such as for imports, that have not been sent yet."""


Action = Literal["pause", "yield", "drop"]


class Order(TypedDict):
    """`pause`: save and end the job after this step. `yield`: the same, unless work would be lost.

    `drop`: the job is no longer yours.
    """

    trial: int
    attempt: int
    action: Action


class SyncAnswer(TypedDict):
    jobs: list[Job]
    orders: list[Order]
    retire: bool
    quiet_seconds: NotRequired[float]
    """How long to wait before the next call, if there is nothing to report."""
    has_more: NotRequired[bool]
    """A pack or a saving worker got fewer jobs than it wanted only as the sampler is at work."""
    seconds_left: NotRequired[float]
    """What remains of `limits.time`. Only a pack is told."""
