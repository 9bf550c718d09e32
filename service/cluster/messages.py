"""The JSON lines between the service and the process that drives Ray."""

from typing import Literal, TypedDict

from rungway.protocol import Launch, Shape


class Start(TypedDict):
    kind: Literal["start"]
    launch: Launch
    shape: Shape
    ranks: int


class Stop(TypedDict):
    kind: Literal["stop"]
    worker: str


class Nodes(TypedDict):
    kind: Literal["nodes"]
    nodes: list[Shape]


class Placed(TypedDict):
    kind: Literal["placed"]
    worker: str


class Exited(TypedDict):
    kind: Literal["exited"]
    worker: str
    cause: str


class Down(TypedDict):
    """Ray is gone, and every worker with it."""

    kind: Literal["down"]
    cause: str


Command = Start | Stop
Notice = Nodes | Placed | Exited | Down
