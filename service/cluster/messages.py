"""The JSON lines between the service and the process that drives Ray."""

from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

from rungway.common.protocol import Launch, WorkerResources
from rungway.wire import Node


class Adopt(TypedDict):
    """The first command. With a `deployment`, actors outlive the driver for the next one."""

    kind: Literal["adopt"]
    deployment: str | None


class Start(TypedDict):
    kind: Literal["start"]
    launch: Launch
    shape: WorkerResources
    nodes: list[str]  # where each rank should go
    devices: NotRequired[Sequence[Sequence[int]]]  # and to which GPUs, as Ray numbers them there
    is_pinned: NotRequired[bool]  # whether no other nodes will do


class WarmUp(TypedDict):
    """Have one actor ready, with a process that has imported torch."""

    kind: Literal["warm up"]
    storage_url: str


class Stop(TypedDict):
    kind: Literal["stop"]
    worker: str


class Want(TypedDict):
    """For Ray's autoscaler: how many ranks of each shape could be busy."""

    kind: Literal["want"]
    ranks: list[tuple[WorkerResources, int]]


class Nodes(TypedDict):
    kind: Literal["nodes"]
    nodes: list[Node]


class Placed(TypedDict):
    kind: Literal["placed"]
    worker: str
    experiment: str
    shape: WorkerResources
    placements: list[tuple[str, str]]  # each rank's node and GPUs
    devices: Sequence[Sequence[int]]  # the same GPUs as Ray numbers them, or empty if not known


class Adopted(TypedDict):
    kind: Literal["adopted"]
    workers: list[Placed]


class Exited(TypedDict):
    kind: Literal["exited"]
    worker: str
    cause: str
    blame: bool


class Down(TypedDict):
    """The driver is gone. So is every worker, if Ray was embedded."""

    kind: Literal["down"]
    cause: str


Command = Adopt | Start | WarmUp | Stop | Want
Notice = Nodes | Placed | Adopted | Exited | Down
