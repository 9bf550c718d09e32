"""Makes Ray give each rank the GPU that the plan has chosen.

Ray cannot be asked for a device. It takes the fullest that has room, and the first of equals.
So placeholders take the room on each device that Ray would prefer, until the ranks have theirs.
Ray's own accounts thus stay true, and other users of the cluster keep their GPUs to themselves.
"""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from ray._private.state import available_resources_per_node, total_resources_per_node
from ray.util.placement_group import placement_group, remove_placement_group

from rungway.service.cluster.resources import UNIT, Device

NODE_LABEL = "ray.io/node-id"
_RESERVE_SECONDS = 5  # then another user of Ray must have the room
_RELEASE_SECONDS = 3


def reservations(
    free: Sequence[int], wanted: dict[int, int], share: int
) -> Iterator[tuple[int | None, int]]:
    """Yield what to reserve on one node, in order: a rank or None for a placeholder, and how much.

    `wanted` has the device of each rank. It stops early if one of those has no room.
    """
    free, wanted = list(free), dict(wanted)
    while wanted and all(free[device] >= share for device in wanted.values()):
        chosen = min((at for at, room in enumerate(free) if room >= share), key=free.__getitem__)
        rank = next((rank for rank, device in wanted.items() if device == chosen), None)
        amount = free[chosen] if rank is None else share
        free[chosen] -= amount
        wanted = {other: device for other, device in wanted.items() if other != rank}
        yield rank, amount


class Steering:
    def __init__(self) -> None:
        self._released_at = -math.inf

    def note_release(self) -> None:
        """Note that GPUs were given back, which takes Ray a moment."""
        self._released_at = time.monotonic()

    def reserve(
        self,
        bundle: dict[str, float],
        devices: Sequence[Device],
        held: Sequence[tuple[Device, float]],
        name: str,
        lifetime: str | None,
    ) -> list[Any]:
        """Return a ready placement group for each rank, or none at all if Ray lacks the room."""
        groups: dict[int, Any] = {}
        placeholders = []
        for node, rank, amount in self._steps(round(bundle["GPU"] * UNIT), devices, held):
            where = [{NODE_LABEL: node}]
            if rank is None:
                group = placement_group([{"GPU": amount / UNIT}], bundle_label_selector=where)
                placeholders.append(group)
            else:
                group = groups[rank] = placement_group(
                    [bundle], name=f"{name}/{rank}", lifetime=lifetime, bundle_label_selector=where
                )
            if not group.wait(_RESERVE_SECONDS):
                placeholders, groups = [*placeholders, *groups.values()], {}
                break
        if len(groups) < len(devices):
            placeholders, groups = [*placeholders, *groups.values()], {}
        for group in placeholders:
            remove_placement_group(group)
            self.note_release()
        return [groups[rank] for rank in sorted(groups)]

    def _steps(
        self, share: int, devices: Sequence[Device], held: Sequence[tuple[Device, float]]
    ) -> Iterator[tuple[str, int | None, int]]:
        totals = total_resources_per_node()  # type: ignore[no-untyped-call]
        for node in dict.fromkeys(node for node, _ in devices):
            free = [UNIT] * int(totals.get(node, {}).get("GPU", 0))
            if not free:  # The node has left.
                return
            for (other, device), gpus in held:
                if other == node:
                    free[device] -= min(round(gpus * UNIT), UNIT)
            self._await_release(node, sum(free))
            wanted = {rank: device for rank, (other, device) in enumerate(devices) if other == node}
            yield from ((node, *step) for step in reservations(free, wanted, share))

    def _await_release(self, node: str, expected: int) -> None:
        while time.monotonic() < self._released_at + _RELEASE_SECONDS:
            available = available_resources_per_node()  # type: ignore[no-untyped-call]
            if round(available.get(node, {}).get("GPU", 0) * UNIT) >= expected:
                return
            time.sleep(0.02)
