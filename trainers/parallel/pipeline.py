"""Runs a timetable: each rank computes its own actions, and passes on what the next one needs."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rungway.trainers.parallel.boxes import Box, extent, shares, within
from rungway.trainers.parallel.layout import Layout, MeshCoordinate
from rungway.trainers.parallel.network import Exchange, Message
from rungway.trainers.parallel.piece import Pass, Piece, Stash, Tape
from rungway.trainers.parallel.placement import Part, links, parts
from rungway.trainers.parallel.planning import PiecePlan
from rungway.trainers.parallel.schedule import Action, Slot, follower, timetable

_SENDS_IN_FLIGHT = 4


class Micro(NamedTuple):
    indices: Tensor  # of its samples, over all data replicas
    seed: tuple[int, ...]


class Span(NamedTuple):
    """When an action computed, without its wait for input. In `time.time` seconds."""

    action: Action
    start: float
    end: float


class Job(Protocol):
    """What a pipeline is run for."""

    def load(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs and targets, on the host."""

    def score(self, micro: int, outputs: Tensor, targets: Tensor) -> Tensor:
        """This rank's share of the loss."""

    def stash(self) -> Stash | None: ...

    def forwarded(self, action: Action) -> None: ...

    def backward(self, action: Action, tape: Tape, run: Callable[[], None]) -> None:
        """Call `run`, with whatever must come before and after."""


class _Arrival(NamedTuple):
    exchange: Exchange
    boxes: list[Box]
    own: list[tuple[Box, Tensor]]


class Pipeline:
    def __init__(
        self,
        layout: Layout,
        seat: MeshCoordinate,
        plans: Sequence[PiecePlan],
        pieces: Mapping[tuple[int, int], Piece],
        device: torch.device,
    ) -> None:
        """`pieces` are this rank's, by number and direction."""
        self.trace: list[Span] | None = None
        """Set it to a list, to have each action timed."""
        self._layout = layout
        self._seat = seat
        self._plans = plans
        self._pieces = pieces
        self._device = device
        self._tapes: dict[Action, tuple[Tape, Tensor]] = {}
        self._inbox: dict[Action, _Arrival] = {}
        self._sending: deque[Exchange] = deque()

    def run(self, job: Job, micros: Sequence[Micro], trains: bool) -> None:
        layout = self._layout
        for action in self._in_own_order(timetable(layout, len(micros), trains)):
            micro, result = micros[action.micro], None
            if (action.piece, action.direction) in self._pieces:
                result = self._compute(job, action, micro, trains)
            if target := follower(action, layout.pieces):
                self._transfer(action, target, micro, result)
        while self._sending:
            self._sending.popleft().wait()

    def _in_own_order(self, slots: Sequence[Slot]) -> Iterator[Action]:
        """Asks for the next input before computing, so that it can arrive meanwhile.

        That keeps the order of messages only where stages have one rank, and NCCL would block.
        """
        is_early = self._layout.width == len(self._layout.stages) and self._device.type == "cpu"
        held: list[Action] = []
        for _, _, action in slots:
            if is_early and (action.piece, action.direction) in self._pieces:
                yield from held
                held = [action]
            else:
                yield action
        yield from held

    def _own_samples(self, micro: Micro) -> range:
        return shares(len(micro.indices), self._layout.data)[self._seat.replica]

    def _parts(self, piece: int, micro: Micro) -> list[Part]:
        samples = max(1, len(self._own_samples(micro)))
        return parts(self._layout, piece, self._plans[piece], samples)

    def _member(self, action: Action) -> int | None:
        positions = self._layout.positions(action.piece, action.direction)
        return positions.index(self._seat.position) if self._seat.position in positions else None

    def _compute(self, job: Job, action: Action, micro: Micro, trains: bool) -> Tensor | None:
        part = self._parts(action.piece, micro)[self._member(action) or 0]
        received = self._receive(action, part)
        began = time.time()
        result: Tensor | None
        if action.kind == "forward":
            result = self._forward(job, action, micro, part, received, trains)
        else:
            result = self._backward(job, action, received)
        if self.trace is not None:
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            self.trace.append(Span(action, began, time.time()))
        return result

    def _forward(
        self, job: Job, action: Action, micro: Micro, part: Part, input: Tensor | None, trains: bool
    ) -> Tensor:
        piece, own = self._pieces[action.piece, action.direction], self._own_samples(micro)
        indices = micro.indices[own.start : own.stop] if own else micro.indices[:1]
        is_last, targets = action.piece == self._layout.pieces - 1, None
        held = part.input[0]
        if input is None:
            inputs, targets = job.load(indices[held.start : held.stop])
            input = self._checked(inputs, piece.plan)[
                within(part.input[1:], self._whole(piece.plan))
            ]
            input = input.to(self._device, copy=piece.plan.is_tiled)
        # Tiles of the same samples draw alike, as they must for dropout on whole channels.
        seed = (*micro.seed, own.start + held.start)
        tape = piece.forward(input, Pass(part, bool(own), seed, job.stash()))
        root = tape.output
        if is_last:
            scored = part.output[0] if own else range(0)
            if targets is None:
                _, targets = job.load(indices[held.start : held.stop])
            targets = targets[scored.start - held.start :][: len(scored)].to(self._device)
            root = job.score(action.micro, tape.output[: len(scored)], targets)
        if trains:
            self._tapes[action._replace(kind="backward")] = (tape, root)
        job.forwarded(action)
        return tape.output

    @staticmethod
    def _whole(plan: PiecePlan) -> Box:
        return tuple(map(range, plan.input.shape))

    @staticmethod
    def _checked(inputs: Tensor, plan: PiecePlan) -> Tensor:
        if inputs.shape[1:] != plan.input.shape:
            raise ValueError(
                f"a split model needs inputs of one shape, but got {tuple(inputs.shape[1:])} "
                f"after {plan.input.shape}"
            )
        return inputs

    def _backward(self, job: Job, action: Action, gradient: Tensor | None) -> Tensor | None:
        tape, root = self._tapes.pop(action)
        piece, results = self._pieces[action.piece, action.direction], []
        job.backward(action, tape, lambda: results.append(piece.backward(tape, root, gradient)))
        return results[0]

    def _transfer(
        self, source: Action, target: Action, micro: Micro, result: Tensor | None
    ) -> None:
        """Post this rank's messages for one action's result, be it a sender, a receiver or both."""
        sender, receiver = self._member(source), self._member(target)
        is_forward = source.kind == "forward"
        lower = min(source.piece, target.piece)
        flow = self._plans[lower].output
        if (sender is None and receiver is None) or not (is_forward or flow.needs_gradient):
            return
        below, above = self._parts(lower, micro), self._parts(lower + 1, micro)
        held: Box = ()
        if sender is not None:
            held = below[sender].output if is_forward else above[sender].input
            if result is None:
                result = torch.zeros(extent(held), dtype=flow.dtype, device=self._device)
        outgoing, incoming, boxes, own = [], [], [], []
        for link in links(below, above):
            start, end = link[:2] if is_forward else (link.receiver, link.sender)
            origin, destination = self._rank(source, start), self._rank(target, end)
            if start == sender and result is not None:
                piece = result[within(link.box, held)].detach().to(flow.dtype)
                if origin == destination:
                    own.append((link.box, piece))
                else:
                    outgoing.append(Message(destination, piece))
            elif end == receiver:
                incoming.append((origin, extent(link.box)))
                boxes.append(link.box)
        exchange = Exchange(outgoing, incoming, flow.dtype, self._device)
        if receiver is not None:
            self._inbox[target] = _Arrival(exchange, boxes, own)
        else:
            self._sending.append(exchange)
            if len(self._sending) > _SENDS_IN_FLIGHT:
                self._sending.popleft().wait()

    def _rank(self, action: Action, member: int) -> int:
        position = self._layout.positions(action.piece, action.direction)[member]
        return self._layout.rank_at(self._seat._replace(position=position))

    def _receive(self, action: Action, part: Part) -> Tensor | None:
        if (arrival := self._inbox.pop(action, None)) is None:
            return None
        plan = self._plans[action.piece]
        box, flow = (
            (part.input, plan.input) if action.kind == "forward" else (part.output, plan.output)
        )
        pieces = [*zip(arrival.boxes, arrival.exchange.wait(), strict=True), *arrival.own]
        if len(pieces) == 1 and pieces[0][0] == box:
            return pieces[0][1]
        assembled = torch.zeros(extent(box), dtype=flow.dtype, device=self._device)
        for place, piece in pieces:  # Gradients add up where two ranks were given one sample.
            assembled[within(place, box)] += piece
        return assembled
