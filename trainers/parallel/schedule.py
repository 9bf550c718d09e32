"""The order of a pipeline's work. All ranks derive the same table, and each runs its own part."""

import functools
from collections import deque
from typing import Literal, NamedTuple

from rungway.trainers.parallel.layout import Layout

Kind = Literal["forward", "backward"]


class Action(NamedTuple):
    kind: Kind
    micro: int
    piece: int
    direction: int


class Slot(NamedTuple):
    start: float
    end: float
    action: Action


def follower(action: Action, pieces: int) -> Action | None:
    """The action on another piece that takes this one's output."""
    piece = action.piece + (1 if action.kind == "forward" else -1)
    return action._replace(piece=piece) if 0 <= piece < pieces else None


def prerequisite(action: Action, pieces: int) -> Action | None:
    if action.kind == "forward":
        return action._replace(piece=action.piece - 1) if action.piece else None
    if action.piece == pieces - 1:
        return action._replace(kind="forward")
    return action._replace(piece=action.piece + 1)


def _queue(layout: Layout, stage: int, micros: range, direction: int, trains: bool) -> list[Action]:
    """One stage's actions in one direction, in their order."""
    stages, chunks = len(layout.stages), layout.chunks
    # Megatron's order takes micro-batches in rounds of one for each stage. A short last round is
    # filled up, and the fillers are then dropped.
    padded = -(-len(micros) // stages) * stages if chunks > 1 else len(micros)
    forwards, backwards = [], []
    for turn in range(padded * chunks):
        round, offset = divmod(turn, stages * chunks)
        chunk, micro = offset // stages, micros.start + round * stages + offset % stages
        forwards.append(Action("forward", micro, chunk * stages + stage, direction))
        backwards.append(
            Action("backward", micro, (chunks - 1 - chunk) * stages + stage, direction)
        )
    ahead = {
        "gpipe": len(forwards),
        "interleaved": 2 * (stages - 1 - stage) + (chunks - 1) * stages,
    }.get(layout.schedule, stages - 1 - stage)
    order = forwards[:ahead]
    for turn, backward in enumerate(backwards):
        order += [*forwards[ahead + turn : ahead + turn + 1], backward]
    return [a for a in order if a.micro in micros and (trains or a.kind == "forward")]


@functools.lru_cache(maxsize=16)
def timetable(
    layout: Layout, microbatches: int, trains: bool = True, backward_cost: float = 2
) -> tuple[Slot, ...]:
    """Every action, timed as if a forward pass took 1, in one order that all ranks keep to.

    Messages are posted in this order too, so not even blocking sends can deadlock.
    """
    half = -(-microbatches // 2) if layout.bidirectional and trains else microbatches
    queues = [
        deque(_queue(layout, stage, micros, direction, trains))
        for direction, micros in enumerate((range(half), range(half, microbatches)))
        for stage in range(len(layout.stages))
    ]
    free_at = [0.0] * layout.width
    ended: dict[Action | None, float] = {None: 0}
    slots = []

    def start_of(action: Action) -> float:
        ready_at = ended.get(prerequisite(action, layout.pieces), float("inf"))
        return max(
            ready_at, *(free_at[at] for at in layout.positions(action.piece, action.direction))
        )

    def urgency(queue: deque[Action]) -> tuple[float, int, int]:
        # Where two directions want one rank, the one that is further along the model goes first.
        return start_of(queue[0]), -queue[0].piece, queue[0].direction

    while queues := [queue for queue in queues if queue]:
        action = min(queues, key=urgency).popleft()
        start = start_of(action)
        ended[action] = start + (1 if action.kind == "forward" else backward_cost)
        for position in layout.positions(action.piece, action.direction):
            free_at[position] = ended[action]
        slots.append(Slot(start, ended[action], action))
    return tuple(slots)
