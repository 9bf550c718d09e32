"""The checks that every sampler and scheduler must pass, built in or not."""

import json
import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rungway.search.events import Opened, Promoted, Result, Stopped
from rungway.search.factory import make_search
from rungway.search.search import Open
from rungway.search.simulation.simulator import (
    Conditions,
    Simulation,
    SimulationError,
    simulated_spec,
)
from rungway.wire import Params

_MAX_STEPS = 10
_MIXED = {
    "x": {"type": "float", "low": 1e-4, "high": 1, "log": True},
    "units": {"type": "int", "low": 1, "high": 1000, "log": True},
    "width": {"type": "int", "low": 1, "high": 10, "step": 3},
    "optimizer": {"type": "choice", "values": ["sgd", "adam", None]},
    "momentum": {"type": "float", "low": 0, "high": 0.9, "step": 0.3, "when": {"optimizer": "sgd"}},
    "nesterov": {"type": "choice", "values": [True, False], "when": {"momentum": [0.3, 0.6]}},
    "layers": [8, 8],
}
_SMALL = {name: _MIXED[name] for name in ("optimizer", "momentum", "nesterov", "layers")}
_FORBIDDEN = "optimizer == 'adam' and width > 4"


class NonConformance(AssertionError):
    pass


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise NonConformance(fault)


def _curve(params: Params, seed: int) -> Iterator[tuple[float, float]]:
    """Noisy, of uneven cost, with ties. Now and then a trial fails, diverges or ends early."""
    luck = random.Random(seed)
    quality, seconds = params.get("x", 0) + luck.random(), luck.uniform(1, 2)
    mishap, at = luck.random(), luck.randint(1, _MAX_STEPS)
    for step in range(1, _MAX_STEPS + 1):
        if step == at and mishap < 0.05:
            raise MemoryError
        if step == at and mishap < 0.1:
            yield math.nan, seconds
        if step > at and mishap < 0.15:
            return
        yield round(quality + 1 / step, 1), seconds


@contextmanager
def _scenario(what: str) -> Iterator[None]:
    try:
        yield
    except (NonConformance, SimulationError) as error:
        raise NonConformance(f"{error}\nin: {what}") from error


def _simulate(changes: Mapping[str, Any], conditions: Conditions) -> Simulation:
    document = {"metric": "loss", "max_steps": _MAX_STEPS, "space": _MIXED, **changes}
    return Simulation(simulated_spec(document, conditions), _curve, conditions).run()


def _block(name: str | Mapping[str, Any]) -> dict[str, Any]:
    return {"name": name} if isinstance(name, str) else dict(name)


def check_sampler(sampler: str | Mapping[str, Any]) -> None:
    """Raises `NonConformance` unless the sampler, given as in a spec, behaves under any scheduler.

    It must propose only configurations of the space, bear failures, divergence, ties and running
    trials, and propose the same again when it is rebuilt from the events.
    """
    block = _block(sampler)
    space = {n: _MIXED[n] for n in _MIXED if block["name"] != "grid" or n != "x"}
    for scheduler, workers, mode in (("asha", 3, "min"), ("hyperband", 1, "max")):
        changes = {"sampler": block, "scheduler": scheduler, "mode": mode, "space": space}
        changes |= {"limits": {"trials": 30}, "forbid": [_FORBIDDEN]}
        with _scenario(f"{scheduler} on {workers} workers"):
            run = _simulate(changes, Conditions(workers))
            _check_configurations(run, 30)
            _check_rebuilt_proposals(run)
    with _scenario("a space of 8 configurations"):
        small = {"sampler": block, "space": _SMALL, "limits": {"trials": 30}}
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
            "Draw from the seed and the number, and change state only in observe",
        )


def check_scheduler(scheduler: str | Mapping[str, Any], rounds: int = 25) -> None:
    """Raises `NonConformance` unless the scheduler, given as in a spec, behaves in random searches.

    It must end, keep to the limits, train a winner fully, and decide the same again when it is
    rebuilt from the events at any point. The searches have 10 steps, and a parameter `x`.
    """
    block = _block(scheduler)
    for seed in range(rounds):
        luck = random.Random(seed)
        limits = {"steps": luck.randint(40, 200)} if luck.random() < 0.6 else {}
        if "population" not in block:
            limits["trials"] = luck.randint(8, 40)
        changes = {"scheduler": block, "sampler": "random", "seed": seed, "limits": limits}
        changes["mode"] = luck.choice(["min", "max"])
        conditions = Conditions(luck.randint(1, 9), stragglers=1, losses=luck.choice([0, 0.03]))
        with _scenario(f"{changes} under {conditions}"):
            run = _simulate(changes, conditions)
            _check_limits(run)
            check_rebuilt_decisions(run)


def _check_limits(run: Simulation) -> None:
    limits = run.spec.limits
    _require(run.search.opened <= (limits.trials or math.inf), "it passed limits.trials")
    _require(len(run.reports) <= (limits.steps or math.inf), "it passed limits.steps")
    outcomes = [event.outcome for event in run.events if isinstance(event, Result)]
    # A last hope that dies may leave too few steps for another.
    may_lack_one = limits.steps and outcomes[-3:] != ["reached"] * 3
    _require("completed" in outcomes or may_lack_one, "it trained no trial to max_steps")


def check_rebuilt_decisions(run: Simulation) -> None:
    """A search that is only told the events is asked, before each decision, what it would do."""
    for at, event in enumerate(run.events):
        if at % 10 == 0:  # In between, it has been asked before, as after a failed transaction.
            rebuilt = make_search(run.spec)
            for earlier in run.events[:at]:
                rebuilt.observe(earlier)
        previous = run.events[at - 1] if at else None
        if isinstance(event, Opened | Promoted | Stopped):
            decided: object = rebuilt.verdict(previous) if isinstance(previous, Result) else None
            decided = decided or rebuilt.decide()
            if isinstance(decided, Open) and not decided.needs_proposal:
                decided = rebuilt.open(decided, None)
            elif isinstance(decided, Open) and isinstance(event, Opened):
                decided = Opened(decided.trial, event.params, decided.stop_step, event.origin)
            _require(
                decided == event,
                f"it decided {event}, but {decided} after a restart. Change state only in observe",
            )
        rebuilt.observe(event)
