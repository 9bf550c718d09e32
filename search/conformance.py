"""The conformance checks that every sampler and scheduler must pass, built in or not."""

import json
import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rungway.search.events import Opened, Promoted, Result, Stopped
from rungway.search.factory import make_search
from rungway.search.search import OpenTrial
from rungway.search.simulation.simulator import (
    Conditions,
    Simulation,
    SimulationError,
    simulated_spec,
)
from rungway.wire import Params

_MAX_STEPS = 10
_MIXED_SPACE = {
    "x": {"type": "float", "low": 1e-4, "high": 1, "log": True},
    "units": {"type": "int", "low": 1, "high": 1000, "log": True},
    "width": {"type": "int", "low": 1, "high": 10, "step": 3},
    "optimizer": {"type": "choice", "values": ["sgd", "adam", None]},
    "momentum": {"type": "float", "low": 0, "high": 0.9, "step": 0.3, "when": {"optimizer": "sgd"}},
    "nesterov": {"type": "choice", "values": [True, False], "when": {"momentum": [0.3, 0.6]}},
    "layers": [8, 8],
}
_SMALL_SPACE = {
    name: _MIXED_SPACE[name] for name in ("optimizer", "momentum", "nesterov", "layers")
}
_FORBIDDEN = "optimizer == 'adam' and width > 4"


class NonConformance(AssertionError):
    """A sampler or a scheduler failed a conformance check."""


def _require(condition: object, message: str) -> None:
    if not condition:
        raise NonConformance(message)


def _curve(params: Params, seed: int) -> Iterator[tuple[float, float]]:
    """Yield a noisy learning curve with ties. Some trials fail, diverge or end early."""
    generator = random.Random(seed)
    quality, seconds = params.get("x", 0) + generator.random(), generator.uniform(1, 2)
    draw, at = generator.random(), generator.randint(1, _MAX_STEPS)
    for step in range(1, _MAX_STEPS + 1):
        if step == at and draw < 0.05:
            raise MemoryError
        if step == at and draw < 0.1:
            yield math.nan, seconds
        if step > at and draw < 0.15:
            return
        yield round(quality + 1 / step, 1), seconds


@contextmanager
def _scenario(what: str) -> Iterator[None]:
    """Add the scenario's description to any failure inside the block."""
    try:
        yield
    except (NonConformance, SimulationError) as error:
        raise NonConformance(f"{error}\nin: {what}") from error


def _simulate(changes: Mapping[str, Any], conditions: Conditions) -> Simulation:
    document = {"metric": "loss", "max_steps": _MAX_STEPS, "space": _MIXED_SPACE, **changes}
    return Simulation(simulated_spec(document, conditions), _curve, conditions).run()


def _block(name: str | Mapping[str, Any]) -> dict[str, Any]:
    return {"name": name} if isinstance(name, str) else dict(name)


def check_sampler(sampler: str | Mapping[str, Any]) -> None:
    """Run a sampler under several schedulers, and raise `NonConformance` if it misbehaves.

    `sampler` is a name or a block, as in a spec. The sampler must propose only configurations of
    the space, cope with failures, divergence, ties and running trials, and make the same proposals
    after it is rebuilt from the events.
    """
    block = _block(sampler)
    space = {n: _MIXED_SPACE[n] for n in _MIXED_SPACE if block["name"] != "grid" or n != "x"}
    for scheduler, workers, mode in (("asha", 3, "min"), ("hyperband", 1, "max")):
        changes = {"sampler": block, "scheduler": scheduler, "mode": mode, "space": space}
        changes |= {"limits": {"trials": 30}, "forbid": [_FORBIDDEN]}
        with _scenario(f"{scheduler} on {workers} workers"):
            run = _simulate(changes, Conditions(workers))
            _check_configurations(run, 30)
            _check_rebuilt_proposals(run)
    with _scenario("a space of 8 configurations"):
        small = {"sampler": block, "space": _SMALL_SPACE, "limits": {"trials": 30}}
        _check_configurations(_simulate(small, Conditions(2)), 8)


def _check_configurations(run: Simulation, expected: int) -> None:
    tried = [json.dumps(event.params) for event in run.events if isinstance(event, Opened)]
    _require(len(tried) == len(set(tried)) == expected, f"it did not try {expected} configurations")


def _check_rebuilt_proposals(run: Simulation) -> None:
    openings = [at for at, event in enumerate(run.events) if isinstance(event, Opened)]
    for at in openings[1::7]:
        rebuilt, opened = make_search(run.spec), run.events[at]
        for event in run.events[:at]:
            rebuilt.observe(event)
        proposal = rebuilt.proposer.task()()
        assert proposal and isinstance(opened, Opened)
        _require(
            proposal.params == opened.params,
            f"trial {opened.trial} got {opened.params}, but {proposal.params} after a restart. "
            "Seed random draws from setup.seed and the trial's number, "
            "and change state only in observe",
        )


def check_scheduler(scheduler: str | Mapping[str, Any], rounds: int = 25) -> None:
    """Run a scheduler in `rounds` random searches, and raise `NonConformance` if it misbehaves.

    `scheduler` is a name or a block, as in a spec. The scheduler must terminate, keep to the
    limits, train one trial fully, and make the same decisions after it is rebuilt from the events
    at any point. The searches have 10 steps and a parameter `x`.
    """
    block = _block(scheduler)
    for seed in range(rounds):
        generator = random.Random(seed)
        limits = {"steps": generator.randint(40, 200)} if generator.random() < 0.6 else {}
        if "population" not in block:
            limits["trials"] = generator.randint(8, 40)
        changes = {"scheduler": block, "sampler": "random", "seed": seed, "limits": limits}
        changes["mode"] = generator.choice(["min", "max"])
        conditions = Conditions(
            generator.randint(1, 9), stragglers=1, losses=generator.choice([0, 0.03])
        )
        with _scenario(f"{changes} under {conditions}"):
            run = _simulate(changes, conditions)
            _check_limits(run)
            check_rebuilt_decisions(run)


def _check_limits(run: Simulation) -> None:
    limits = run.spec.limits
    _require(run.search.opened <= (limits.trials or math.inf), "it exceeded limits.trials")
    _require(len(run.reports) <= (limits.steps or math.inf), "it exceeded limits.steps")
    outcomes = [event.outcome for event in run.events if isinstance(event, Result)]
    # If the trial that got the last steps fails, too few may be left to finish another.
    may_lack_winner = limits.steps and outcomes[-3:] != ["reached"] * 3
    _require("completed" in outcomes or may_lack_winner, "it trained no trial to max_steps")


def check_rebuilt_decisions(run: Simulation) -> None:
    """Check that a search rebuilt from the events makes each decision that the original made."""
    for at, event in enumerate(run.events):
        # Between rebuilds the search is reused, so that side effects of asking it show up too.
        if at % 10 == 0:
            rebuilt = make_search(run.spec)
            for earlier in run.events[:at]:
                rebuilt.observe(earlier)
        previous = run.events[at - 1] if at else None
        if isinstance(event, Opened | Promoted | Stopped):
            decided: object = rebuilt.verdict(previous) if isinstance(previous, Result) else None
            decided = decided or rebuilt.decide()
            if isinstance(decided, OpenTrial) and not decided.needs_proposal:
                decided = rebuilt.open(decided, None)
            elif isinstance(decided, OpenTrial) and isinstance(event, Opened):
                decided = Opened(decided.trial, event.params, decided.stop_step, event.origin)
            _require(
                decided == event,
                f"it decided {event}, but {decided} after a restart. Change state only in observe",
            )
        rebuilt.observe(event)
