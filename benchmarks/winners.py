"""How good the leaderboard's winner really is when results are noisy, with and without `finals`.

docs/design/performance.md has the method.

Usage: python benchmarks/winners.py FOLDER [--seeds 20] [--keep FILE]
"""

import random
from functools import partial
from typing import Any

from comparison import Method, gather, parse_options, report
from curves import Task

from rungway.search.ranking.finalists import holdout_estimate
from rungway.search.simulation.simulator import Conditions, Simulation, simulated_spec
from rungway.search.simulation.summary import finalists_of, leaders

# Each has a budget in full trainings, its `finals`, and the noise as a share of the median less the
# reference. Half of the noise's variance is drawn once for a trial, and half at every step.
CASES = ((25, 4, 0.1), (25, 4, 0.3), (75, 8, 0.3))


def noisy_curve(
    task: Task, noise: float, params: dict[str, Any], seed: int
) -> list[tuple[float, float]]:
    spread = noise * (task.median - task.reference) / 2**0.5
    draw = partial(random.Random(seed).gauss, 0, spread)
    offset = draw()
    return [(loss + offset + draw(), seconds) for loss, seconds in task.curve(params)]


def measure(task: Task, seed: int, has_finals: bool) -> dict[str, float]:
    scale, found = task.median - task.reference, {}
    for budget, finals, noise in CASES:
        curve = partial(noisy_curve, task, noise)
        spec = {"metric": "loss", "max_steps": task.steps, "space": task.space, "seed": seed}
        spec |= {"limits": {"steps": budget * task.steps}, "finals": finals if has_finals else None}
        run = Simulation(simulated_spec(spec, Conditions()), curve, Conditions()).run()
        winner = leaders(run)[0]
        truth, estimate = task.final_loss(winner.params), holdout_estimate(finalists_of(run))
        found[f"regret {budget} {noise}"] = task.regret(truth)
        shown = estimate[0] if estimate else winner.value
        found[f"bias {budget} {noise}"] = (shown - truth) / scale
    return found


METHODS = {
    "finals": Method(partial(measure, has_finals=True), is_slow=True),
    "no finals": Method(partial(measure, has_finals=False), is_slow=True),
}


def main() -> None:
    rows = gather(METHODS, parse_options(__doc__, METHODS, ["lcbench"]))
    columns = {f"regret {b} {noise}": f"{b}, noise {noise}" for b, _, noise in CASES}
    report("The winner's true regret x 1000", rows, columns, [("finals", "no finals")])
    columns = {f"bias {b} {noise}": f"{b}, noise {noise}" for b, _, noise in CASES}
    report("The estimate, or else the winner's value, less the truth, x 1000", rows, columns)


if __name__ == "__main__":
    main()
