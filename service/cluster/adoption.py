"""Finds the actors that an earlier service of this deployment left on an outside cluster."""

import contextlib
import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.placement_group import (
    get_placement_group,
    placement_group_table,
    remove_placement_group,
)

from rungway.service.cluster.actor import Occupancy

_ANSWER_SECONDS = 10


class Survivor(NamedTuple):
    """A worker that still runs on all its ranks. The lists are in the order of those."""

    actors: list[Any]
    occupancies: list[Occupancy]
    groups: list[Any]


def find_survivors(deployment: str) -> list[Survivor]:
    """Return the workers that still run on all their ranks, and end every other actor.

    A slot is named DEPLOYMENT-ID, and its actors DEPLOYMENT-ID/INDEX. Its placement groups have
    either kind of name.
    """
    calls: dict[Any, tuple[str, Any]] = {}
    prefix, groups = f"{deployment}-", defaultdict(list)
    for name in ray.util.list_named_actors():
        with contextlib.suppress(ValueError):  # It has just died.
            if name.startswith(prefix):
                actor = ray.get_actor(name)
                calls[actor.describe.remote()] = (name.partition("/")[0], actor)
    for entry in placement_group_table().values():
        with contextlib.suppress(ValueError):
            if entry["name"].startswith(prefix) and entry["state"] != "REMOVED":
                groups[entry["name"].partition("/")[0]].append(get_placement_group(entry["name"]))

    busy = defaultdict(list)
    for call in (
        ray.wait(list(calls), num_returns=len(calls), timeout=_ANSWER_SECONDS)[0] if calls else []
    ):
        with contextlib.suppress(RayError):
            if (occupancy := ray.get(call)).worker:
                busy[calls[call][0]].append((occupancy, calls[call][1]))
    survivors = {}
    for slot, ranks in busy.items():
        if len(ranks) == ranks[0][0].ranks:
            ranks.sort(key=lambda rank: rank[0].rank)
            occupancies, actors = map(list, zip(*ranks, strict=True))
            survivors[slot] = Survivor(actors, occupancies, groups.pop(slot, []))
    for slot, actor in calls.values():
        if slot not in survivors:
            ray.kill(actor)
    for group in itertools.chain(*groups.values()):
        remove_placement_group(group)
    return list(survivors.values())
