"""Process groups and messages between ranks."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rungway.trainers.parallel.collectives.communicator import Communicator
from rungway.trainers.parallel.collectives.profile import Profile, Span

_T = TypeVar("_T")

Ranks = tuple[int, ...]
Group = Communicator | None
"""None stands for a group of one, which has nothing to exchange."""


@dataclass
class _World:
    """What is kept from trial to trial, for as long as the process group lasts."""

    everyone: Communicator
    groups: dict[tuple[str, Ranks], Group] = field(default_factory=dict)
    profiles: Mapping[Span, Profile] = field(default_factory=dict)


@functools.lru_cache(maxsize=1)
def _world(group: Any) -> _World:
    return _World(Communicator(group))


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def everyone() -> Group:
    return _world(dist.group.WORLD).everyone if world_size() > 1 else None


def follow_profiles(profiles: Mapping[Span, Profile]) -> None:
    """Every rank must pass the same ones. They hold for the groups that are made later too."""
    if world_size() > 1 and profiles != (world := _world(dist.group.WORLD)).profiles:
        world.profiles = profiles
        for group in filter(None, [world.everyone, *world.groups.values()]):
            group.follow(profiles)


def make_groups(purpose: str, wanted: Iterable[Ranks]) -> dict[Ranks, Group]:
    """Every rank must ask for the same groups. They are kept for the trials that follow.

    Each purpose has its own, because the operations on one group must come in one order. A rank
    gets None for those that it is not in.
    """
    groups: dict[Ranks, Group] = {}
    for ranks in sorted(set(wanted)):
        groups[ranks] = None
        if len(ranks) > 1:
            world = _world(dist.group.WORLD)
            if (purpose, ranks) not in world.groups:
                world.groups[purpose, ranks] = _new_group(ranks, world.profiles)
            groups[ranks] = world.groups[purpose, ranks]
    return groups


def _new_group(ranks: Ranks, profiles: Mapping[Span, Profile]) -> Group:
    group = dist.new_group(list(ranks))
    if own_rank() not in ranks:
        return None
    communicator = Communicator(group)
    communicator.follow(profiles)
    return communicator


def summed(tensor: Tensor, group: Group) -> Tensor:
    """Adds up in place."""
    if group is not None:
        group.all_reduce(tensor)
    return tensor


class Message(NamedTuple):
    peer: int
    tensor: Tensor


def _carrier(device: torch.device) -> torch.device:
    """gloo aborts the process if it is asked to send from a GPU, so that goes through the host."""
    return device if "nccl" in str(dist.get_backend()) else torch.device("cpu")


class Exchange:
    """Messages in flight. They have no tags, so both ends must post them in the same order."""

    def __init__(
        self,
        outgoing: Sequence[Message],
        incoming: Sequence[tuple[int, Sequence[int]]],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """`incoming` gives the sender and the shape of each message that is expected."""
        self._device = device
        self._works: list[Any] = []
        self._sent: list[Message] = []
        self._received: list[Message] = []
        if not (outgoing or incoming):
            return
        carrier = _carrier(device)
        self._sent = [Message(peer, t.detach().to(carrier).contiguous()) for peer, t in outgoing]
        self._received = [
            Message(peer, torch.empty(tuple(shape), dtype=dtype, device=carrier))
            for peer, shape in incoming
        ]
        operations = [dist.P2POp(dist.irecv, tensor, peer) for peer, tensor in self._received]
        operations += [dist.P2POp(dist.isend, tensor, peer) for peer, tensor in self._sent]
        self._works = dist.batch_isend_irecv(operations)

    def wait(self) -> list[Tensor]:
        """What was received, in the order that it was asked for."""
        while self._works:
            self._works.pop().wait()
        self._sent = []
        return [message.tensor.to(self._device) for message in self._received]


def from_first(value: _T) -> _T:
    """Rank 0's value, on every rank."""
    holder = [value]
    if world_size() > 1:
        dist.broadcast_object_list(holder, device=_object_device())
    return holder[0]


def on_first(work: Callable[[], _T]) -> _T:
    """Rank 0 does it for all. If it cannot, all ranks fail together."""
    try:
        results = [work()] if own_rank() == 0 else []
    except Exception:
        from_first([])
        raise
    results = from_first(results)
    if not results:
        raise RuntimeError("rank 0 has failed")
    return results[0]


def to_first(value: Any) -> list[Any]:
    """Every rank's value on rank 0, in its host memory; nothing on the others."""
    if world_size() == 1:
        return [value]
    values = [None] * world_size() if own_rank() == 0 else None
    dist.gather_object(value, values)
    return values or []


def _object_device() -> torch.device | None:
    return torch.device("cpu") if "gloo" in str(dist.get_backend()) else None
