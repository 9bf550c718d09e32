"""Pipeline schedules. All ranks build the same schedule, and each runs its own actions."""

import functools
from collections import deque
from typing import Literal, NamedTuple

from rungway.trainers.parallel.layout import Layout

Kind = Literal["forward", "backward"]


class Action(NamedTuple):
    """One forward or backward pass of a micro-batch through a model chunk."""

    kind: Kind
    microbatch: int
    chunk: int
    direction: int


class ScheduledAction(NamedTuple):
    """An action with its nominal start and end, in units of one forward pass."""

    start: float
    end: float
    action: Action


def follower(action: Action, total_chunks: int) -> Action | None:
    """Return the action on another chunk that takes this one's output, if there is one."""
    chunk = action.chunk + (1 if action.kind == "forward" else -1)
    return action._replace(chunk=chunk) if 0 <= chunk < total_chunks else None


def prerequisite(action: Action, total_chunks: int) -> Action | None:
    """Return the action that must end before this one can start, if there is one."""
    if action.kind == "forward":
        return action._replace(chunk=action.chunk - 1) if action.chunk else None
    if action.chunk == total_chunks - 1:
        return action._replace(kind="forward")
    return action._replace(chunk=action.chunk + 1)


def _queue(
    layout: Layout, stage: int, numbers: range, direction: int, trains: bool
) -> list[Action]:
    """Return one stage's actions in one direction, in the order in which it runs them."""
    stages, chunks = len(layout.stages), layout.chunks
    # Megatron's order takes micro-batches in rounds of one for each stage. A short last round is
    # padded, and the padding is dropped afterwards.
    padded = -(-len(numbers) // stages) * stages if chunks > 1 else len(numbers)
    forwards, backwards = [], []
    for turn in range(padded * chunks):
        round, offset = divmod(turn, stages * chunks)
        local_chunk, microbatch = (
            offset // stages,
            numbers.start + round * stages + offset % stages,
        )
        forwards.append(Action("forward", microbatch, local_chunk * stages + stage, direction))
        backwards.append(
            Action("backward", microbatch, (chunks - 1 - local_chunk) * stages + stage, direction)
        )
    ahead = {
        "gpipe": len(forwards),
        "interleaved": 2 * (stages - 1 - stage) + (chunks - 1) * stages,
    }.get(layout.schedule, stages - 1 - stage)
    order = forwards[:ahead]
    for turn, backward in enumerate(backwards):
        order += [*forwards[ahead + turn : ahead + turn + 1], backward]
    return [a for a in order if a.microbatch in numbers and (trains or a.kind == "forward")]


@functools.lru_cache(maxsize=16)
def build_schedule(
    layout: Layout, microbatches: int, trains: bool = True, backward_cost: float = 2
) -> tuple[ScheduledAction, ...]:
    """Return every action of one batch, in an order that all ranks follow.

    Messages are posted in this order too, so even blocking sends cannot deadlock.
    """
    half = -(-microbatches // 2) if layout.bidirectional and trains else microbatches
    queues = [
        deque(_queue(layout, stage, numbers, direction, trains))
        for direction, numbers in enumerate((range(half), range(half, microbatches)))
        for stage in range(len(layout.stages))
    ]
    free_at = [0.0] * layout.pipeline_ranks
    ended: dict[Action | None, float] = {None: 0}
    scheduled = []

    def start_of(action: Action) -> float:
        ready_at = ended.get(prerequisite(action, layout.total_chunks), float("inf"))
        return max(
            ready_at, *(free_at[at] for at in layout.positions(action.chunk, action.direction))
        )

    def urgency(queue: deque[Action]) -> tuple[float, int, int]:
        # Where two directions want one rank, the one that is further along the model goes first.
        return start_of(queue[0]), -queue[0].chunk, queue[0].direction

    while queues := [queue for queue in queues if queue]:
        action = min(queues, key=urgency).popleft()
        start = start_of(action)
        ended[action] = start + (1 if action.kind == "forward" else backward_cost)
        for position in layout.positions(action.chunk, action.direction):
            free_at[position] = ended[action]
        scheduled.append(ScheduledAction(start, ended[action], action))
    return tuple(scheduled)
