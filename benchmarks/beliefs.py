"""What a good `default` for every parameter gains, and what a wrong one costs.

docs/design/performance.md has the method.

Usage: python benchmarks/beliefs.py FOLDER [--seeds 20] [--keep FILE]
"""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import full_trainings
import quality
from comparison import Method, gather, parse_options, report
from curves import Task

from rungway.search.simulation.simulator import Conditions, simulated_spec

SAMPLE = 25  # A belief is the best or the worst of so many random configurations.


def believed(task: Task, seed: int, choose: Callable[..., dict[str, Any]]) -> dict[str, Any]:
    spec = {"metric": "loss", "max_steps": 1, "space": task.space, "limits": {"trials": 1}}
    space, generator = simulated_spec(spec, Conditions()).configurations, random.Random(seed)
    chosen = choose((space.draw(generator) for _ in range(SAMPLE)), key=task.final_loss)
    return {name: entry | {"default": chosen.get(name)} for name, entry in task.space.items()}


def measure(task: Task, seed: int, choose: Callable[..., Any] | None = None) -> dict[str, float]:
    space = believed(task, seed, choose) if choose else task.space
    losses = full_trainings.run_rungway(task, seed, 1, 30, space=space)
    halving = quality.ours(task, seed, budgets=(2, 10), space=space)
    return halving | {f"full {count}": task.regret(min(losses[:count])) for count in (10, 30)}


METHODS = {
    "none": Method(measure, is_slow=True),
    "good": Method(partial(measure, choose=min), is_slow=True),
    "wrong": Method(partial(measure, choose=max), is_slow=True),
}


def main() -> None:
    rows = gather(METHODS, parse_options(__doc__, METHODS, ["lcbench"]))
    columns = {"full 10": "10 trials", "full 30": "30 trials"}
    columns |= {"best 2": "ASHA, 2", "best 10": "ASHA, 10"}
    report("Regret x 1000, by the belief", rows, columns, [("good", "none"), ("wrong", "none")])


if __name__ == "__main__":
    main()
