"""Training a round of one step for each member: in turn on a CPU, and all at once on a GPU."""

import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

from rungway.trainers.packs.epochs import EpochPlan, EpochResult, fused_epoch
from rungway.trainers.packs.graphs import CudaStream, take_turns
from rungway.trainers.packs.stack import Stack
from rungway.trainers.packs.stack_member import StackMember
from rungway.trainers.parallel.task import Totals
from rungway.trainers.recipes.supervised.training import scheduled


@dataclass(eq=False)
class WorkUnit:
    """The members of a stack, or one member alone."""

    members: list[StackMember]
    stack: Stack | None
    stream: CudaStream
    results: list[EpochResult] = field(default_factory=list)
    error: Exception | None = None


def train(units: Sequence[WorkUnit]) -> float:
    """Train the units for one step, and return the seconds. An error stops only its own unit."""
    began = time.perf_counter()
    epochs = [(unit.stream, _epoch(unit, takes_turns=len(units) > 1)) for unit in units]
    for unit, end in zip(units, take_turns(epochs), strict=True):
        if isinstance(end, Exception):
            unit.error = end
        else:
            unit.results = end
    return time.perf_counter() - began


def _epoch(unit: WorkUnit, takes_turns: bool) -> Generator[None, None, list[EpochResult]]:
    first = unit.members[0]
    if unit.stack is None:
        return (yield from _alone(first, takes_turns))
    plans = [
        EpochPlan(m.seed, m.step, m.max_steps, m.params, m.rate, m.fusability.dropout_rates)
        for m in unit.members
    ]
    training, validation = first.setup.training, first.setup.validation
    return (yield from fused_epoch(unit.stack, plans, training, validation))


def _alone(member: StackMember, takes_turns: bool) -> Generator[None, None, list[EpochResult]]:
    learner, training, validation = member.learner, member.setup.training, member.setup.validation
    epoch = scheduled(training, member, member.step, learner, member.rate)
    updates = learner.updates(epoch)
    for _ in epoch.batches[1:] if takes_turns else ():
        with member.own_generators():
            next(updates)
        yield
    with member.own_generators():
        *_, total = updates
        tested = learner.validate(validation.in_order())
    waited = training.take_wait() + validation.take_wait()
    return [EpochResult(Totals(float(total) / epoch.samples), tested, waited)]
