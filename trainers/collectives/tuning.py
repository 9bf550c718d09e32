"""The trial that `rungway tune-collectives` runs on a gang, with a step for each message size."""

import itertools
import json
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist

from rungway.common.protocol import TUNING_REPORT
from rungway.trainers.common.profiles import hardware
from rungway.trainers.kinds.function import RunningTrial
from rungway.trainers.parallel.collectives import decision_trees
from rungway.trainers.parallel.collectives.benchmark import CollectiveBenchmark, Point
from rungway.trainers.parallel.collectives.communicator import Communicator
from rungway.trainers.parallel.collectives.methods import COLLECTIVES, GLOO, Collective
from rungway.trainers.parallel.collectives.models import LinkTimings, fit_models
from rungway.trainers.parallel.collectives.profile import (
    Locality,
    Profile,
    ProfileRow,
    profile_name,
)
from rungway.trainers.parallel.collectives.shared import host_id
from rungway.trainers.parallel.collectives.timing import time_link
from rungway.trainers.parallel.distributed import gather_to_rank_zero, make_groups, own_rank

_EVERY_COUNT_UP_TO = 8


class Site(NamedTuple):
    """The ranks on which one profile is measured. A group of size n takes the first n of them."""

    hardware: str
    span: Locality
    ranks: tuple[int, ...]

    @property
    def counts(self) -> list[int]:
        """The group sizes to time: the first few, the powers of two, their midpoints, and all."""
        rounded = (odd << bits for odd in (2, 3) for bits in range(len(self.ranks).bit_length()))
        wanted = {*range(2, _EVERY_COUNT_UP_TO + 1), *rounded, len(self.ranks)}
        return sorted(count for count in wanted if count <= len(self.ranks))


def find_sites() -> list[Site]:
    """Return a site for the fullest host of each kind of hardware, and one across all hosts."""
    machines: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(machines, (host_id(), hardware()))
    hosts: dict[tuple[str, str], list[int]] = {}
    for rank, machine in enumerate(machines):
        hosts.setdefault(machine, []).append(rank)
    fullest = {kind: own for (_, kind), own in sorted(hosts.items(), key=lambda h: len(h[1]))}
    sites = [Site(kind, "host", tuple(own)) for kind, own in fullest.items() if len(own) > 1]
    if len(hosts) > 1:
        dealt = itertools.chain(*itertools.zip_longest(*hosts.values()))
        sites.append(Site(machines[0][1], "network", tuple(r for r in dealt if r is not None)))
    return sites


class Tuner:
    """Tunes the collectives of one site.

    Every rank makes one for each site and calls it alike. The site's first rank has the results.
    """

    def __init__(self, site: Site) -> None:
        self.site = site
        wanted = [tuple(sorted(site.ranks[:count])) for count in site.counts]
        groups = make_groups("tuning", wanted)
        self.groups: list[Communicator | None] = [groups[ranks] for ranks in wanted]
        measured = [time_link(pair) if (pair := self.groups[0]) else None]
        dist.broadcast_object_list(measured, site.ranks[0])
        assert measured[0]
        self.link: LinkTimings = measured[0]
        self.benchmarks = {
            collective: CollectiveBenchmark(collective, self.link) for collective in COLLECTIVES
        }
        self._sizes: list[int] = []

    def measure(self, size: int) -> None:
        self._sizes.append(size)
        for group in self.groups:
            if group:
                for benchmark in self.benchmarks.values():
                    benchmark.measure(group, size)
            dist.barrier()

    def conclude(self) -> tuple[Profile, dict[str, Any]]:
        """Return the profile, and the report that docs/guides/collectives.md describes."""
        chosen, parts = {}, {}
        for collective, benchmark in self.benchmarks.items():
            chosen[collective], parts[collective] = _best_decision(benchmark)
        rows = [self._row(ranks, chosen) for ranks in range(2, len(self.site.ranks) + 1)]
        profile = Profile(sizes=self._sizes, rows=rows, link=self.link.one_way)
        report = {
            "hardware": self.site.hardware,
            "span": self.site.span,
            "models": {name: model.parameters for name, model in fit_models(self.link).items()},
            "collectives": parts,
            "profile": profile,
        }
        return profile, report

    def _row(self, ranks: int, chosen: Mapping[Collective, decision_trees.Decision]) -> ProfileRow:
        points = [Point(ranks, size) for size in self._sizes]
        methods = {c: [str(decision.choose(p)) for p in points] for c, decision in chosen.items()}
        nearest = min(count for count in self.site.counts if count >= ranks)
        cells, choose = self.benchmarks["all_reduce"].cells, chosen["all_reduce"].choose
        seconds = [cells[Point(nearest, p.size)].seconds[choose(p)] for p in points]
        return ProfileRow(ranks=ranks, methods=methods, seconds=seconds)


def _best_decision(
    benchmark: CollectiveBenchmark,
) -> tuple[decision_trees.Decision, dict[str, Any]]:
    """Return the decision function with the least held-out penalty, and its part of the report."""
    cells, decisions, functions = benchmark.cells, {}, {}
    for name, fitter in decision_trees.FITTERS.items():
        decisions[name], found = (
            decision_trees.fit(fitter, cells),
            decision_trees.held_out_penalties(fitter, cells),
        )
        functions[name] = {
            "leaves": decisions[name].leaves,
            "mean_penalty": statistics.fmean(found),
            "worst_penalty": max(found),
        }
    used = min(functions, key=lambda name: functions[name]["mean_penalty"])
    gains = [c.seconds[GLOO] / c.seconds[decisions[used].choose(p)] for p, c in cells.items()]
    return decisions[used], {
        "measured": benchmark.measured,
        "skipped": benchmark.skipped,
        "model_errors": benchmark.errors,
        "functions": functions,
        "used": used,
        "speed_up": statistics.geometric_mean(gains),
    }


def main(trial: RunningTrial) -> None:
    """Time every message size, and then store the profiles and the report."""
    tuners = [Tuner(site) for site in find_sites()]
    for step in trial.steps():
        size = trial.params["sizes"][step - 1]
        for tuner in tuners:
            tuner.measure(size)
        trial.report(bytes=size)
    own = [tuner.conclude() for tuner in tuners if tuner.site.ranks[0] == own_rank()]
    if gathered := gather_to_rank_zero(own):
        results = list(itertools.chain(*gathered))
        for profile, report in results:
            trial.profiles.write(*profile_name(report["hardware"], report["span"]), profile)
        (trial.checkpoint_dir / TUNING_REPORT).write_text(json.dumps([r for _, r in results]))
