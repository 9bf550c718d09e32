"""Tuned collectives: the decision functions' penalties, and the gain over gloo's own.

Usage: python benchmarks/collectives.py [host] [network]
"""

import statistics
import sys
import time
import timeit
from collections import Counter, defaultdict
from typing import Any

import slow_network
import torch
import torch.distributed as dist
from figures import print_table
from parallel import epoch_of, mlp, on_ranks, split

from rungway.trainers.collectives.tuning import Tuner, find_sites
from rungway.trainers.parallel.collectives import decision_trees
from rungway.trainers.parallel.collectives.benchmark import Point, PointTimings, equivalent_methods
from rungway.trainers.parallel.collectives.methods import GLOO, methods_for
from rungway.trainers.parallel.collectives.timing import time_methods
from rungway.trainers.parallel.distributed import use_profiles, world_group

RANKS, ROUNDS, LOOKUPS = 6, 40, 100_000


def tune_and_test(sizes: list[int], switch: str | None) -> dict[str, Any]:
    if switch:
        slow_network.move_in(switch)
    began, (site,) = time.perf_counter(), find_sites()
    tuner = Tuner(site)
    for size in sizes:
        tuner.measure(size)
    profile, report = tuner.conclude() if dist.get_rank() == 0 else (None, {})
    report["seconds"] = time.perf_counter() - began
    dist.broadcast_object_list(shared := [profile])
    report["penalties"], report["gains"] = defaultdict(list), []
    for group in tuner.groups:
        if group:
            group.follow({site.span: shared[0]})
            _test_functions(tuner, group, sizes, report["penalties"])
            report["gains"] += [_gain(group, size) for size in sizes]
        dist.barrier()
    return report


def _test_functions(tuner: Tuner, group: Any, sizes: list[int], found: Any) -> None:
    """At sizes midway between those of the tuning, with no method skipped."""
    ranks = group.group.size()
    for collective, benchmark in tuner.benchmarks.items():
        functions = {
            name: decision_trees.fit(f, benchmark.cells)
            for name, f in decision_trees.FITTERS.items()
        }
        methods = methods_for(collective, group.memory is not None)
        for size in sizes[1:-1:2]:
            same = equivalent_methods(collective, methods, Point(ranks, size * 3 // 2))
            distinct = list(dict.fromkeys(same.values()))
            timings = time_methods(group, collective, distinct, size * 3 // 2)
            penalties = decision_trees.penalties(PointTimings(timings, {}))
            for name, function in functions.items():
                found[collective, name].append(penalties[same[function.choose(Point(ranks, size))]])


def _gain(group: Any, size: int) -> float:
    chosen = group.method_for("all_reduce", torch.empty(size // 4))
    timings = time_methods(group, "all_reduce", list(dict.fromkeys([GLOO, chosen])), size)
    return timings[GLOO].median / timings[chosen].median


def measure(title: str, largest_bits: int, switch: str | None = None) -> Any:
    sizes = [2**bits for bits in range(6, largest_bits + 1)]
    report = on_ranks(RANKS, tune_and_test, sizes, switch)[0]
    print_table(
        f"{title}: 2 to {RANKS} ranks, tuned in {report['seconds']:.0f} s",
        ["Collective", "Function", "Leaves", "Mean penalty", "Worst", "Points"],
        (
            [
                *(collective, name, report["collectives"][collective]["functions"][name]["leaves"]),
                *(f"{statistics.fmean(found):.1%}", f"{max(found):.0%}", len(found)),
            ]
            for (collective, name), found in report["penalties"].items()
        ),
    )
    gains, rows = report["gains"], report["profile"]["rows"]
    print(
        f"\nAll-reduce is {statistics.geometric_mean(gains):.2f} times as fast as gloo's own, and "
        f"{min(gains):.2f} times at worst; on two ranks, "
        f"{statistics.geometric_mean(gains[: len(sizes)]):.2f} times."
    )
    for collective, part in report["collectives"].items():
        winners = Counter(method for row in rows for method in row["methods"][collective])
        errors = {name: f"{error:.0%}" for name, error in part["model_errors"].items()}
        print(f"{collective}: {dict(winners.most_common())}; the models' errors are {errors}")
    return report["profile"]


def time_training(profile: Any) -> dict[str, float]:
    """2 million weights and 16 samples, so that the sums weigh most."""
    epoch = epoch_of(16, 512, batches=5)
    learner, seconds = split(mlp(), epoch, data=2), defaultdict(list)
    for _ in range(ROUNDS):
        for name, profiles in (("gloo", {}), ("tuned", {"host": profile})):
            use_profiles(profiles)
            dist.barrier()
            seconds[name].append(timeit.timeit(lambda: learner.train(epoch), number=1) / 5)
    group, message = world_group(), torch.zeros(1000)
    lookup = timeit.timeit(lambda: group.method_for("all_reduce", message), number=LOOKUPS)
    return {n: statistics.median(each) for n, each in seconds.items()} | {"pick": lookup / LOOKUPS}


def host() -> None:
    found = on_ranks(2, time_training, measure("One host", 24))[0]
    print(
        f"A data-parallel update on two ranks takes {1e3 * found['gloo']:.1f} ms under gloo, and "
        f"{1e3 * found['tuned']:.1f} ms tuned. A method is picked in {1e6 * found['pick']:.2f} us."
    )


def network() -> None:
    with slow_network.switch(RANKS) as switch:
        measure("Namespaces, 1 ms apart at 1 Gbit/s", 22, switch)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (host, network)}
    for wanted in sys.argv[1:] or parts:
        parts[wanted]()
