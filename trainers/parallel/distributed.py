"""Process groups, point-to-point messages, and collectives on Python objects."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rungway.trainers.parallel.collectives.communicator import Communicator
from rungway.trainers.parallel.collectives.profile import Locality, Profile

_T = TypeVar("_T")

GlobalRanks = tuple[int, ...]
Group = Communicator | None
"""A process group. None stands for a group of one rank, which has nothing to exchange."""


@dataclass
class _World:
    """The groups and profiles that are kept between trials, while the default group lasts."""

    default_group: Communicator
    groups: dict[tuple[str, GlobalRanks], Group] = field(default_factory=dict)
    profiles: Mapping[Locality, Profile] = field(default_factory=dict)


@functools.lru_cache(maxsize=1)
def _world(group: Any) -> _World:
    return _World(Communicator(group))


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def world_group() -> Group:
    """Return the group of all ranks."""
    return _world(dist.group.WORLD).default_group if world_size() > 1 else None


def use_profiles(profiles: Mapping[Locality, Profile]) -> None:
    """Make all present and future groups pick their algorithms from these profiles.

    Every rank must pass the same profiles.
    """
    if world_size() > 1 and profiles != (world := _world(dist.group.WORLD)).profiles:
        world.profiles = profiles
        for group in filter(None, [world.default_group, *world.groups.values()]):
            group.follow(profiles)


def make_groups(purpose: str, wanted: Iterable[GlobalRanks]) -> dict[GlobalRanks, Group]:
    """Create process groups, or reuse those of an earlier trial.

    Every rank must ask for the same groups, and gets None for those that it is not in. Each purpose
    has its own groups, because the operations on one group must come in one order.
    """
    groups: dict[GlobalRanks, Group] = {}
    for ranks in sorted(set(wanted)):
        groups[ranks] = None
        if len(ranks) > 1:
            world = _world(dist.group.WORLD)
            if (purpose, ranks) not in world.groups:
                world.groups[purpose, ranks] = _new_group(ranks, world.profiles)
            groups[ranks] = world.groups[purpose, ranks]
    return groups


def _new_group(ranks: GlobalRanks, profiles: Mapping[Locality, Profile]) -> Group:
    group = dist.new_group(list(ranks))
    if own_rank() not in ranks:
        return None
    communicator = Communicator(group)
    communicator.follow(profiles)
    return communicator


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    """Sum a tensor in place over the group, and return it."""
    if group is not None:
        group.all_reduce(tensor)
    return tensor


class Message(NamedTuple):
    peer: int
    tensor: Tensor


def _transport_device(device: torch.device) -> torch.device:
    """Return the device to send from. gloo aborts the process if it sends from a GPU."""
    return device if "nccl" in str(dist.get_backend()) else torch.device("cpu")


class Exchange:
    """A batch of sends and receives. They have no tags, so both ends must post them in order."""

    def __init__(
        self,
        outgoing: Sequence[Message],
        incoming: Sequence[tuple[int, Sequence[int]]],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """Post the messages. `incoming` gives the sender and shape of each one to receive."""
        self._device = device
        self._works: list[Any] = []
        self._sent: list[Message] = []
        self._received: list[Message] = []
        if not (outgoing or incoming):
            return
        transport = _transport_device(device)
        self._sent = [Message(peer, t.detach().to(transport).contiguous()) for peer, t in outgoing]
        self._received = [
            Message(peer, torch.empty(tuple(shape), dtype=dtype, device=transport))
            for peer, shape in incoming
        ]
        operations = [dist.P2POp(dist.irecv, tensor, peer) for peer, tensor in self._received]
        operations += [dist.P2POp(dist.isend, tensor, peer) for peer, tensor in self._sent]
        self._works = dist.batch_isend_irecv(operations)

    def wait(self) -> list[Tensor]:
        """Wait for all messages, and return the received tensors in the order of `incoming`."""
        while self._works:
            self._works.pop().wait()
        self._sent = []
        return [message.tensor.to(self._device) for message in self._received]


def broadcast_from_rank_zero(value: _T) -> _T:
    """Return rank 0's value on every rank."""
    holder = [value]
    if world_size() > 1:
        dist.broadcast_object_list(holder, device=_object_device())
    return holder[0]


def run_on_rank_zero(work: Callable[[], _T]) -> _T:
    """Call `work` on rank 0 and return its result on every rank. If it fails, all ranks fail."""
    try:
        results = [work()] if own_rank() == 0 else []
    except Exception:
        broadcast_from_rank_zero([])
        raise
    results = broadcast_from_rank_zero(results)
    if not results:
        raise RuntimeError("rank 0 has failed")
    return results[0]


def gather_to_rank_zero(value: Any) -> list[Any]:
    """Return every rank's value on rank 0, in host memory, and an empty list on the others."""
    if world_size() == 1:
        return [value]
    values = [None] * world_size() if own_rank() == 0 else None
    dist.gather_object(value, values)
    return values or []


def _object_device() -> torch.device | None:
    return torch.device("cpu") if "gloo" in str(dist.get_backend()) else None
