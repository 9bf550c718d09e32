"""Training each of some members for one step: by turns on a CPU, and all at once on a GPU."""

import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

from rungway.trainers.packs.epochs import Lesson, Outcome, fused_epoch
from rungway.trainers.packs.graphs import Lane
from rungway.trainers.packs.member import Member
from rungway.trainers.packs.stack import Stack
from rungway.trainers.parallel.task import Totals
from rungway.trainers.recipes.supervised.training import scheduled


@dataclass(eq=False)
class Unit:
    """The members of a stack, or one member alone."""

    members: list[Member]
    stack: Stack | None
    lane: Lane
    outcomes: list[Outcome] = field(default_factory=list)
    error: Exception | None = None


def train(units: Sequence[Unit]) -> float:
    """Returns the seconds that it took. An error stops only its own unit."""
    began = time.perf_counter()
    running = {unit: _epoch(unit, takes_turns=len(units) > 1) for unit in units}
    for unit in units:
        unit.lane.catch_up()
    while running:
        for unit, epoch in list(running.items()):
            try:
                with unit.lane.taken():
                    next(epoch)
                    while len(running) == 1:
                        next(epoch)
            except StopIteration as end:
                unit.outcomes = end.value
                del running[unit]
            except Exception as error:
                unit.error = error
                del running[unit]
    return time.perf_counter() - began


def _epoch(unit: Unit, takes_turns: bool) -> Generator[None, None, list[Outcome]]:
    first = unit.members[0]
    if unit.stack is None:
        return (yield from _alone(first, takes_turns))
    lessons = [
        Lesson(m.seed, m.step, m.max_steps, m.params, m.rate, m.fit.dropout_rates)
        for m in unit.members
    ]
    training, validation = first.materials.training, first.materials.validation
    return (yield from fused_epoch(unit.stack, lessons, training, validation))


def _alone(member: Member, takes_turns: bool) -> Generator[None, None, list[Outcome]]:
    solo, training, validation = member.solo, member.materials.training, member.materials.validation
    epoch = scheduled(training, member, member.step, solo, member.rate)
    updates = solo.updates(epoch)
    for _ in epoch.batches[1:] if takes_turns else ():
        with member.own_generators():
            next(updates)
        yield
    with member.own_generators():
        *_, total = updates
        tested = solo.validate(validation.in_order())
    waited = training.take_wait() + validation.take_wait()
    return [Outcome(Totals(float(total) / epoch.samples), tested, waited)]
