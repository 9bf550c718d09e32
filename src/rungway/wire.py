"""The bodies of the REST API. They are typed dictionaries, which are quick to import."""

import math
from typing import Any, Generic, Literal, NotRequired, TypeVar

from typing_extensions import TypedDict

API = "/api/v1"

ExperimentState = Literal["running", "paused", "finished", "cancelled", "failed"]
TrialState = Literal["pending", "running", "paused", "completed", "stopped", "diverged", "failed"]
ENDED: tuple[ExperimentState, ...] = ("finished", "cancelled", "failed")
UNFINISHED: tuple[TrialState, ...] = ("pending", "running", "paused")

Value = float | Literal["NaN", "Infinity", "-Infinity"]
Metrics = dict[str, Value]
Params = dict[str, Any]
Usage = dict[str, float]
"""Amounts by name, such as `cpu_seconds` and `cost`. What was not measured is absent."""

_Item = TypeVar("_Item")


def to_value(number: float) -> Value:
    """Encode a number for strict JSON: NaN and the infinities become text that `float` reads."""
    if math.isfinite(number):
        return number
    if math.isnan(number):
        return "NaN"
    return "Infinity" if number > 0 else "-Infinity"


class Page(TypedDict, Generic[_Item]):
    items: list[_Item]
    next: str | None


class RungCorrelation(TypedDict):
    """The rank correlation of the values at two rungs, among the `trials` that reached both."""

    step: int
    next_step: int
    correlation: float
    trials: int


class EarlyRungs(TypedDict):
    """How well ASHA's early rungs predict the next ones, and how hard it cuts as a result."""

    correlations: list[RungCorrelation]
    trust: float
    """1 if the rungs predict well, and 0 if they predict poorly."""
    eta: int
    """One trial in this many now goes on from each rung."""


class CodeVersion(TypedDict):
    """One version of an experiment's code. The first has the number 1."""

    version: int
    code: str | None
    trial: dict[str, Any]
    commit: str | None
    """The git commit of the uploaded folder. It ends in `-dirty` if files differed from it."""
    packages: dict[str, str]
    """The versions of Python and the main packages, on the first worker that ran it."""
    created_at: float


class Experiment(TypedDict):
    id: str
    name: str
    state: ExperimentState
    reason: str | None
    warnings: list[str]
    spec: dict[str, Any]
    counts: dict[TrialState, int]
    trials: int
    steps: int
    seconds: float
    created_at: float
    owner: str
    packing: str | None
    data_wait: float | None
    usage: Usage
    tags: list[str]
    note: str | None
    versions: list[CodeVersion]
    early_rungs: NotRequired[EarlyRungs]


class Spending(TypedDict):
    owner: str
    experiments: int
    usage: Usage


class TrialSummary(TypedDict):
    id: str
    experiment_id: str
    number: int
    state: TrialState
    params: Params
    step: int
    value: Value | None
    origin: str
    parent: str | None
    start_step: int
    reason: str | None


class Attempt(TypedDict):
    number: int
    worker: str
    start_step: int
    end_step: int
    started_at: float
    seconds: float
    outcome: str | None
    usage: Usage | None
    version: int
    max_steps: int | None


class TrialDetail(TrialSummary):
    seed: int
    space: NotRequired[dict[str, dict[str, Any]]]
    """Of an objective's trial: the range that it gave each of its parameters."""
    metrics: Metrics
    notes: dict[str, Any]
    error: str | None
    checkpoint_step: int | None
    checkpoint_url: str | None
    checkpoint_bytes: int
    best_checkpoint_bytes: int
    best_checkpoint_step: int | None
    best_checkpoint_url: str | None
    attempts: list[Attempt]
    data_wait: float | None
    usage: Usage


class Ancestor(TypedDict):
    """A link in a lineage. Its `params` trained the steps after `start_step`, up to `end_step`."""

    trial_id: str
    number: int
    origin: str
    params: Params
    start_step: int
    end_step: int
    value: Value | None


class Repeat(TypedDict):
    """One seed's result, among the repeats of a configuration."""

    trial_id: str
    value: float


class Standing(TypedDict):
    """One row of a leaderboard."""

    rank: int
    trial_id: str
    number: int
    state: TrialState
    params: Params
    step: int
    value: float
    metrics: Metrics
    checkpoint_step: int | None
    usage: NotRequired[Usage]
    """Present with several objectives, or when the request filters or reorders the trials."""
    repeats: NotRequired[list[Repeat]]
    versions: NotRequired[list[int]]
    """Once the code has changed: the versions that trained it."""
    front: NotRequired[int]
    """With several objectives: 1 if no result at its step dominates it, 2 for the next front."""


class Pareto(TypedDict):
    """The Pareto front: the results that none dominates, among those that trained furthest."""

    front: list[Standing]
    knee: str
    hypervolume: float
    reference: dict[str, float]


class Estimate(TypedDict):
    """The winner's mean in the trials that did not choose it, and its standard error."""

    value: float
    error: float
    trial_ids: list[str]


class Leaderboard(TypedDict):
    items: list[Standing]
    next: str | None
    pareto: NotRequired[Pareto]
    note: NotRequired[str]
    """Why the leaderboard is empty although there are results."""
    estimate: NotRequired[Estimate]
    warning: NotRequired[str]
    """Why the first entry may not be the best, such as a lead that is within the noise."""


class Edge(TypedDict):
    """`trials` of the best `of` lie at this end of a parameter's range."""

    parameter: str
    side: Literal["low", "high"]
    bound: int | float
    wider: int | float | None
    """A bound to try in its place, if there is room for one."""
    trials: int
    of: int


class Importance(TypedDict):
    shares: dict[str, float]
    """Each parameter's share of the variation, largest first. Empty if too little is known."""
    ranges: dict[str, tuple[float, float]]
    """The lowest and the highest share that parts of the trials give."""
    explained: float
    """The share of the variance that the model behind the shares predicts for an unseen trial."""
    step: int
    """The furthest step whose results were used."""
    trials: int
    edges: list[Edge]
    note: str | None
    """Why there are no shares."""


class Winner(Standing):
    """One row of the leaderboard across experiments: the first entry of one experiment."""

    experiment_id: str
    name: str
    metric: str


class Retried(TypedDict):
    """The numbers of the trials that were queued again, and their experiment."""

    numbers: list[int]
    experiment: Experiment


class ExternalJob(TypedDict):
    """Train a trial from `start_step` up to `stop_step`, and tell the results under `lease`."""

    trial_id: str
    lease: str
    params: Params
    seed: int
    start_step: int
    stop_step: int
    checkpoint: Any
    """What was told as the `checkpoint` of `start_step`, or None."""


class Asked(TypedDict):
    """A job, if one is ready, and the experiment's state."""

    job: ExternalJob | None
    state: ExperimentState


class Told(TypedDict):
    """Whether to go on with the trial, and if so up to which step."""

    action: Literal["continue", "pause", "stop"]
    stop_step: int | None
    state: TrialState
    reason: str | None


class StoredExperiment(TypedDict):
    """What an experiment takes in the storage, in bytes."""

    experiment_id: str
    name: str
    state: ExperimentState
    checkpoint_bytes: int
    code_bytes: int
    spare_checkpoints: int
    """The trials whose checkpoints can be freed: all but the leaders, once it has ended."""
    spare_bytes: int


class StorageUse(TypedDict):
    url: str
    experiments: list[StoredExperiment]
    unused_code: dict[str, int]
    """The size of each uploaded archive that no experiment names, by its id."""
    database_bytes: int


class Freed(TypedDict):
    """What was deleted: each experiment's spare checkpoints, and the unused archives."""

    experiments: list[StoredExperiment]
    unused_code: dict[str, int]


class StepMetrics(TypedDict):
    step: int
    metrics: Metrics


class Record(TrialDetail):
    """A trial in full, with its metrics at every step if the history was asked for."""

    history: list[StepMetrics]


class Event(TypedDict):
    """One of the server-sent events. Those of the kind `experiment` have no id."""

    id: int | None
    kind: str
    data: dict[str, Any]


Role = Literal["main", "exploiter"]


class Snapshot(TypedDict):
    """A member of a league, as it was at the end of an interval."""

    trial_id: str
    number: int
    step: int
    role: Role
    rating: float
    rating_error: float
    is_kept: bool
    """Whether its checkpoint is still stored, so that it can be played against and fetched."""


class Matchup(TypedDict):
    """The total of two snapshots' games. `player` and `opponent` are indices into `snapshots`."""

    player: int
    opponent: int
    wins: int
    draws: int
    losses: int


class League(TypedDict):
    snapshots: list[Snapshot]
    matches: list[Matchup]


class Rung(TypedDict):
    trials: int
    steps: int


class RankedLayout(TypedDict):
    parallel: dict[str, Any]
    seconds: float
    """The predicted time of one update."""
    measured: float | None
    memory: int
    """The predicted peak of the rank that needs the most, in bytes."""
    computing: float
    talking: float
    """The shares of `seconds` spent computing and communicating. A rank waits for the rest."""


class RefusedLayout(TypedDict):
    what: str
    why: str


class LayoutRanking(TypedDict):
    ranks: int
    valid: int
    layouts: list[RankedLayout]
    refusals: list[RefusedLayout]


class Plan(TypedDict):
    brackets: list[list[Rung]]
    total_steps: int
    warnings: list[str]


class Code(TypedDict):
    id: str
    files: int


class Token(TypedDict):
    name: str
    read_only: bool
    created_at: float


class NewToken(Token):
    token: str


class Pass(TypedDict):
    """A temporary credential. It stands for a token until it expires, but cannot manage tokens."""

    token: str
    name: str
    read_only: bool
    expires_at: float


class Node(TypedDict):
    id: str
    address: str
    cpus: float
    gpus: float
    accelerator: NotRequired[str]


class Holder(TypedDict):
    """One rank of a worker, with the resources it holds. `devices` numbers its GPUs on the node."""

    worker: str
    rank: int
    experiment_id: str
    owner: str
    trial_ids: list[str]
    cpus: float
    gpus: float
    devices: list[str]
    is_leaving: bool


class HeldNode(Node):
    """A node, with the ranks that hold its resources."""

    holders: list[Holder]


class Waiter(TypedDict):
    """An experiment that could use more workers than it has."""

    experiment_id: str
    name: str
    owner: str
    priority: int
    weight: float
    workers: int
    wanted: int
    reason: str


class Cluster(TypedDict):
    nodes: list[HeldNode]
    waiting: list[Waiter]
    reason: str | None


class Check(TypedDict):
    """One finding of `rungway doctor`."""

    name: str
    node: str | None
    """A node's id, or None for the service and for checks that span nodes."""
    status: Literal["passed", "failed", "skipped"]
    detail: str
    fix: str | None
    bytes_per_second: NotRequired[float]
    """The bus bandwidth of an all-reduce."""


class Diagnosis(TypedDict):
    state: Literal["running", "passed", "failed", "cancelled"]
    nodes: list[Node]
    checks: list[Check]


class Health(TypedDict):
    status: Literal["ok"]


class FieldError(TypedDict):
    field: str
    message: str


class Problem(TypedDict):
    """RFC 9457 problem details."""

    type: str
    title: str
    status: int
    detail: str
    errors: NotRequired[list[FieldError]]
