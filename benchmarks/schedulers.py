"""The schedulers on the problems of their papers. docs/design/performance.md has the method.

Usage: python benchmarks/schedulers.py [scaling] [stragglers] [ones] [toy] [cost]
"""

import itertools
import random
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

from figures import differences, figure, print_table

import rungway
from rungway.search.events import Event, Opened
from rungway.search.factory import make_proposer
from rungway.search.simulation.simulator import (
    Conditions,
    Simulation,
    SimulationReport,
    simulated_spec,
)

SEEDS = range(20)
UNIT = {"type": "float", "low": 0, "high": 1}
BIT = {"type": "choice", "values": [0, 1]}
Params = dict[str, Any]
Pairs = Iterator[tuple[float, float]]


def noisy_curve(params: Params, seed: int) -> Pairs:
    """A step takes 40 to 80 seconds, whatever its quality."""
    luck = random.Random(seed)
    seconds = luck.uniform(40, 80)
    for step in itertools.count(1):
        yield params["x"] + luck.gauss(0, 0.1) / step, seconds


def halving(
    scheduler: object, seed: int, workers: int, hours: float, **trouble: float
) -> list[SimulationReport]:
    spec = {"metric": "loss", "max_steps": 27, "space": {"x": UNIT}, "sampler": "random"}
    changes = {"scheduler": scheduler, "seed": seed, "limits": {"retries": 1000}}
    return rungway.simulate(spec | changes, noisy_curve, workers, hours * 3600, **trouble)


def scaling() -> None:
    def rates(workers: int) -> list[float]:
        hours = max(1, 200 / workers)
        runs = (halving("asha", seed, workers, 1 + hours) for seed in SEEDS)
        # The first hour is left out: with nothing to promote yet, many workers look better.
        return [sum(r.step == 1 and r.time > 3600 for r in reports) / hours for reports in runs]

    measured = {workers: rates(workers) for workers in (1, 5, 25, 100, 500)}
    alone = statistics.fmean(measured[1])
    print_table(
        "ASHA",
        ["Workers", "Trials per simulated hour", "Efficiency, %"],
        (
            [workers, figure(values, 1), figure([100 * v / workers / alone for v in values], 1)]
            for workers, values in measured.items()
        ),
    )


def stragglers() -> None:
    def outcomes(scheduler: object, spread: float, losses: float) -> list[str]:
        runs = [halving(scheduler, seed, 25, 2, stragglers=spread, losses=losses) for seed in SEEDS]
        full = [[report for report in reports if report.step == 27] for reports in runs]
        first = [reports[0].time / 60 if reports else 120 for reports in full]
        return [figure([len(reports) for reports in full], 1), figure(first, 1)]

    synchronous = {"name": "hyperband", "brackets": 1}
    print_table(
        "25 workers for two hours: trials trained fully, and minutes to the first",
        ["Stragglers", "Losses", "ASHA, trials", "minutes", "Synchronous, trials", "minutes"],
        (
            [
                spread,
                losses,
                *outcomes("asha", spread, losses),
                *outcomes(synchronous, spread, losses),
            ]
            for spread, losses in ((0, 0), (1, 0), (2, 0), (1, 0.02))
        ),
    )


def ones() -> None:
    """BOHB's counting ones, with 8 + 8 parameters. A step is 9 draws, so budgets are 9 to 729."""
    bits, chances = [f"bit{n}" for n in range(8)], [f"chance{n}" for n in range(8)]
    space = dict.fromkeys(bits, BIT) | dict.fromkeys(chances, UNIT)

    def curve(params: Params, seed: int) -> Pairs:
        luck, hits = random.Random(seed), 0
        for step in itertools.count(1):
            hits += sum(luck.random() < params[name] for name in chances for _ in range(9))
            yield -sum(params[name] for name in bits) - hits / (9 * step), 1

    def regrets(scheduler: str, sampler: str) -> list[list[float]]:
        by_seed = []
        for seed in SEEDS:
            spec = {"metric": "loss", "max_steps": 81, "space": space, "seed": seed}
            spec |= {"scheduler": scheduler, "sampler": sampler}
            reports = rungway.simulate(spec, curve, 4, budgets[-1] * 81 / 4)
            winners = [
                min(
                    (r for r in reports if r.time <= budget * 81 / 4),
                    key=lambda r: (-r.step, r.value),
                )
                for budget in budgets
            ]
            by_seed.append([1 - sum(winner.params.values()) / 16 for winner in winners])
        return [list(column) for column in zip(*by_seed, strict=True)]

    budgets = (25, 100)
    series = {
        "Random search": regrets("full", "random"),
        "Hyperband": regrets("hyperband", "auto"),
        "BOHB": regrets("bohb", "auto"),
        "the default": regrets("asha", "auto"),
    }
    series["BOHB less Hyperband, paired"] = list(
        map(differences, series["BOHB"], series["Hyperband"])
    )
    print_table(
        "Counting ones: the winner's regret",
        ["Method", *(f"{budget} full trainings" for budget in budgets)],
        ([name, *(figure(values, 3) for values in row)] for name, row in series.items()),
    )


def toy() -> None:
    """PBT's toy problem: training climbs a surrogate, which needs both h0 and h1."""

    def curve(params: Params, inherited: list[Params]) -> Pairs:
        theta = [0.9, 0.9]
        for used in itertools.chain(inherited, itertools.repeat(params)):
            theta = [value * (1 - 2 * 0.05 * used[f"h{n}"]) for n, value in enumerate(theta)]
            yield 1.2 - theta[0] ** 2 - theta[1] ** 2, 1

    def scores(**changes: Any) -> list[float]:
        spec = {
            "metric": "score",
            "mode": "max",
            "max_steps": 200,
            "space": {"h0": UNIT, "h1": UNIT},
        }
        spec |= {"try_first": [{"h0": 1, "h1": 0}, {"h0": 0, "h1": 1}]} | changes
        runs = (rungway.simulate(spec | {"seed": seed}, curve, 2) for seed in SEEDS)
        return [max(report.value for report in reports if report.step == 200) for reports in runs]

    population = {"population": 2, "interval": 4, "mutate": ["h0", "h1"]}
    series = {
        "fixed parameters": scores(scheduler="full", limits={"trials": 2}),
        "PBT": scores(scheduler={"name": "pbt"} | population),
        "PBT without resampling": scores(scheduler={"name": "pbt", "resampling": 0} | population),
        "PB2": scores(scheduler={"name": "pb2"} | population),
    }
    print_table(
        "PBT's toy problem",
        ["Method", "Final score", "Worst seed"],
        ([name, figure(values, 4), f"{min(values):.4f}"] for name, values in series.items()),
    )


def _random_events(spec: Params) -> list[Event]:
    conditions = Conditions(4)
    blind = simulated_spec(spec | {"sampler": "random"}, conditions)
    return Simulation(blind, noisy_curve, conditions).run().events


def _proposal_times(spec: Params, events: list[Event], starts: list[int], count: int) -> list[str]:
    """Tell the spec's sampler these events, and time `count` proposals from each start on."""
    proposer = make_proposer(simulated_spec(spec, Conditions(4)))
    timings: dict[int, list[float]] = {start: [] for start in starts}
    for event in events:
        for start, own in timings.items():
            if isinstance(event, Opened) and start - 4 <= event.trial < start + count:
                began = time.perf_counter()
                proposer.task()()
                if event.trial >= start:  # The first few catch up, and import.
                    own.append(1000 * (time.perf_counter() - began))
        proposer.observe(event)
    return [f"{figure(own, 1)} (at most {max(own):.0f})" for own in timings.values()]


def cost() -> None:
    spec = {"metric": "loss", "max_steps": 27, "space": dict.fromkeys("xabcdefg", UNIT)}
    spec["limits"] = {"trials": 10_200}
    events = _random_events(spec)

    def milliseconds(sampler: str) -> list[str]:
        count = 20 if sampler == "gp" else 128
        return _proposal_times(spec | {"sampler": sampler}, events, [1000, 10_000], count)

    print_table(
        "Milliseconds for a proposal, with 8 parameters",
        ["Sampler", "At 1,000 trials", "At 10,000"],
        ([name, *milliseconds(name)] for name in ("auto", "kde", "tpe", "gp", "cmaes", "qmc")),
    )

    def row(parameters: int, values: int) -> list[object]:
        choice = {"type": "choice", "values": list(range(values))}
        space = {"x": UNIT} | {f"p{n}": choice if n % 2 else UNIT for n in range(1, parameters)}
        wide = spec | {"space": space, "sampler": "auto", "limits": {"trials": 1200}}
        short = wide | {"scheduler": "full", "max_steps": 1, "limits": {"trials": 172}}
        return [
            parameters,
            values,
            *_proposal_times(short, _random_events(short), [80], 20),
            *_proposal_times(wide, _random_events(wide), [1000], 128),
        ]

    print_table(
        "The same for `auto`, where half of the parameters are choices",
        ["Parameters", "Values of a choice", "At 80 full trials", "At 1,000 under ASHA"],
        itertools.starmap(row, [(8, 4), (32, 4), (32, 1000), (256, 4)]),
    )


PARTS = {part.__name__: part for part in (scaling, stragglers, ones, toy, cost)}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"{min(unknown)} is not a part; use {', '.join(PARTS)}")
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
