"""The trial that `rungway tune-collectives` runs on a gang: a step for each size of message."""

import itertools
import json
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist

from rungway.common.protocol import TUNING_REPORT
from rungway.trainers.common.profiles import hardware
from rungway.trainers.kinds.function import RunningTrial
from rungway.trainers.parallel.collectives import deciding
from rungway.trainers.parallel.collectives.communicator import Communicator
from rungway.trainers.parallel.collectives.methods import COLLECTIVES, GLOO, Collective
from rungway.trainers.parallel.collectives.models import Link, fit_models
from rungway.trainers.parallel.collectives.profile import Profile, Row, Span, profile_name
from rungway.trainers.parallel.collectives.shared import host_id
from rungway.trainers.parallel.collectives.survey import Point, Survey
from rungway.trainers.parallel.collectives.timing import time_link
from rungway.trainers.parallel.network import make_groups, own_rank, to_first

_EVERY_COUNT_UP_TO = 8


class Site(NamedTuple):
    """The ranks on which one profile is measured. A group of n is the first n of them."""

    hardware: str
    span: Span
    ranks: tuple[int, ...]

    @property
    def counts(self) -> list[int]:
        """Past the first few, those at and between the powers of two, and the largest."""
        rounded = (odd << bits for odd in (2, 3) for bits in range(len(self.ranks).bit_length()))
        wanted = {*range(2, _EVERY_COUNT_UP_TO + 1), *rounded, len(self.ranks)}
        return sorted(count for count in wanted if count <= len(self.ranks))


def find_sites() -> list[Site]:
    """The fullest host of each kind, and all the hosts together."""
    seats: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(seats, (host_id(), hardware()))
    hosts: dict[tuple[str, str], list[int]] = {}
    for rank, seat in enumerate(seats):
        hosts.setdefault(seat, []).append(rank)
    fullest = {kind: own for (_, kind), own in sorted(hosts.items(), key=lambda h: len(h[1]))}
    sites = [Site(kind, "host", tuple(own)) for kind, own in fullest.items() if len(own) > 1]
    if len(hosts) > 1:
        dealt = itertools.chain(*itertools.zip_longest(*hosts.values()))
        sites.append(Site(seats[0][1], "network", tuple(r for r in dealt if r is not None)))
    return sites


class Tuner:
    """Every rank makes one for each site, and calls it alike. The site's first has the results."""

    def __init__(self, site: Site) -> None:
        self.site = site
        members = [tuple(sorted(site.ranks[:count])) for count in site.counts]
        groups = make_groups("tuning", members)
        self.groups: list[Communicator | None] = [groups[ranks] for ranks in members]
        measured = [time_link(pair) if (pair := self.groups[0]) else None]
        dist.broadcast_object_list(measured, site.ranks[0])
        assert measured[0]
        self.link: Link = measured[0]
        self.surveys = {collective: Survey(collective, self.link) for collective in COLLECTIVES}
        self._sizes: list[int] = []

    def measure(self, size: int) -> None:
        self._sizes.append(size)
        for group in self.groups:
            if group:
                for survey in self.surveys.values():
                    survey.measure(group, size)
            dist.barrier()

    def conclude(self) -> tuple[Profile, dict[str, Any]]:
        """The profile, and the report that docs/guides/collectives.md describes."""
        chosen, parts = {}, {}
        for collective, survey in self.surveys.items():
            chosen[collective], parts[collective] = _judge(survey)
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

    def _row(self, ranks: int, chosen: Mapping[Collective, deciding.Decision]) -> Row:
        points = [Point(ranks, size) for size in self._sizes]
        methods = {c: [str(decision.choose(p)) for p in points] for c, decision in chosen.items()}
        nearest = min(count for count in self.site.counts if count >= ranks)
        cells, choose = self.surveys["all_reduce"].cells, chosen["all_reduce"].choose
        seconds = [cells[Point(nearest, p.size)].seconds[choose(p)] for p in points]
        return Row(ranks=ranks, methods=methods, seconds=seconds)


def _judge(survey: Survey) -> tuple[deciding.Decision, dict[str, Any]]:
    cells, decisions, functions = survey.cells, {}, {}
    for name, fitter in deciding.FITTERS.items():
        decisions[name], found = (
            deciding.fit(fitter, cells),
            deciding.held_out_penalties(fitter, cells),
        )
        functions[name] = {
            "leaves": decisions[name].leaves,
            "mean_penalty": statistics.fmean(found),
            "worst_penalty": max(found),
        }
    used = min(functions, key=lambda name: functions[name]["mean_penalty"])
    gains = [c.seconds[GLOO] / c.seconds[decisions[used].choose(p)] for p, c in cells.items()]
    return decisions[used], {
        "measured": survey.measured,
        "skipped": survey.skipped,
        "model_errors": survey.errors,
        "functions": functions,
        "used": used,
        "speed_up": statistics.geometric_mean(gains),
    }


def main(trial: RunningTrial) -> None:
    tuners = [Tuner(site) for site in find_sites()]
    for step in trial.steps():
        size = trial.params["sizes"][step - 1]
        for tuner in tuners:
            tuner.measure(size)
        trial.report(bytes=size)
    own = [tuner.conclude() for tuner in tuners if tuner.site.ranks[0] == own_rank()]
    if gathered := to_first(own):
        results = list(itertools.chain(*gathered))
        for profile, report in results:
            trial.profiles.write(*profile_name(report["hardware"], report["span"]), profile)
        (trial.checkpoint_dir / TUNING_REPORT).write_text(json.dumps([r for _, r in results]))
