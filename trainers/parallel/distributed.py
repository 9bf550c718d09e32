"""Process groups, point-to-point messages, and collectives on Python objects."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rungway.trainers.parallel.collectives.communicator import Communicator, timeout_of
from rungway.trainers.parallel.collectives.profile import Locality, Profile
from rungway.trainers.parallel.layout import LayoutError

_T = TypeVar("_T")

GlobalRanks = tuple[int, ...]
Group = Communicator | None
"""A process group. None stands for a group of one rank, which has nothing to exchange."""
_GroupKey = tuple[str, GlobalRanks]  # a purpose, and the members


@dataclass
class _World:
    """The groups and profiles that are kept between trials, while the default group lasts."""

    default_group: Communicator
    groups: dict[_GroupKey, Group] = field(default_factory=dict)
    users: Counter[_GroupKey] = field(default_factory=Counter)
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
    group = dist.new_group(list(ranks), timeout=timeout_of(dist.group.WORLD))
    if own_rank() not in ranks:
        return None
    communicator = Communicator(group)
    communicator.follow(profiles)
    return communicator


def destroy_unused_groups() -> None:
    """Destroy the groups that no layout is using. Every rank must call it.

    Under NCCL each group holds buffers on the device, outside torch's allocator.
    """
    if world_size() > 1:
        world = _world(dist.group.WORLD)
        for key in [key for key in world.groups if not world.users[key]]:
            if group := world.groups.pop(key):
                group.destroy()


class LayoutGroups:
    """The process groups of one layout. Every rank must make the same calls on it."""

    def __init__(self) -> None:
        self._groups: dict[_GroupKey, Group] = {}

    def make(self, purpose: str, wanted: Iterable[GlobalRanks]) -> dict[GlobalRanks, Group]:
        """Add groups to the layout, and return them as `make_groups` does."""
        groups = make_groups(purpose, wanted)
        self._groups |= {(purpose, ranks): group for ranks, group in groups.items()}
        return groups

    def connect(self, device: torch.device) -> None:
        """Destroy the groups that only earlier layouts used, and then connect this layout's."""
        if world_size() == 1:
            return
        _world(dist.group.WORLD).users.update(self._groups.keys())
        destroy_unused_groups()
        if device.type == "cuda":
            torch.cuda.empty_cache()  # NCCL cannot take memory from torch's cache.
        # NCCL needs all of a group's ranks in its first operation, but a message involves only two.
        for group in (world_group(), *self._groups.values()):
            all_reduce(torch.zeros(1, device=device), group)

    def release(self) -> None:
        """Leave the groups for the next layout to reuse or destroy.

        This does not communicate, since a rank that has failed calls it while the others still run.
        """
        if world_size() > 1:
            _world(dist.group.WORLD).users.subtract(self._groups.keys())
        self._groups = {}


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
        incoming: Sequence[tuple[int, Sequence[int], torch.dtype]],
        device: torch.device,
        group: Group,
    ) -> None:
        """Post the messages. `incoming` gives the sender, shape and type of each to receive.

        Peers are global ranks.
        """
        self._device = device
        self._works: list[Any] = []
        self._sent: list[Message] = []
        self._received: list[Message] = []
        if not (outgoing or incoming):
            return
        assert group
        transport = _transport_device(device)
        self._sent = [Message(peer, t.detach().to(transport).contiguous()) for peer, t in outgoing]
        self._received = [
            Message(peer, torch.empty(tuple(shape), dtype=dtype, device=transport))
            for peer, shape, dtype in incoming
        ]
        operations = [
            dist.P2POp(operation, tensor, peer, group.group)
            for operation, messages in ((dist.irecv, self._received), (dist.isend, self._sent))
            for peer, tensor in messages
        ]
        self._works = dist.batch_isend_irecv(operations)

    def wait(self) -> list[Tensor]:
        """Wait for all messages, and return the received tensors in the order of `incoming`."""
        while self._works:
            self._works.pop().wait()
        self._sent = []
        return [message.tensor.to(self._device) for message in self._received]


def broadcast_from_rank_zero(value: _T) -> _T:
    """Return rank 0's value on every rank."""
    return broadcast_from(0, value)


def broadcast_from(rank: int, value: _T) -> _T:
    holder = [value]
    if world_size() > 1:
        dist.broadcast_object_list(holder, rank, device=_object_device())
    return holder[0]


def all_agree(number: int) -> bool:
    """Return whether all ranks have given the same number."""
    extremes = torch.tensor([number, -number], device=_object_device() or "cuda")
    if world_size() > 1:
        dist.all_reduce(extremes, op=dist.ReduceOp.MAX)
    return int(extremes.sum()) == 0


def run_on_rank_zero(work: Callable[[], _T]) -> _T:
    """Call `work` on rank 0 and return its result on every rank. If it fails, all ranks fail."""
    try:
        results = [work()] if own_rank() == 0 else []
    except Exception as error:
        broadcast_from_rank_zero(str(error) if isinstance(error, LayoutError) else [])
        raise
    if isinstance(told := broadcast_from_rank_zero(results), str):
        raise LayoutError(told)
    if not told:
        raise RuntimeError("rank 0 has failed")
    return told[0]


def gather_to_rank_zero(value: Any) -> list[Any]:
    """Return every rank's value on rank 0, in host memory, and an empty list on the others."""
    return list(stream_to_rank_zero(value))


def stream_to_rank_zero(value: Any) -> Iterator[Any]:
    """Yield every rank's value on rank 0, and nothing on the others. All must iterate to the end.

    The values arrive one at a time. `gather_object` would pad each to the size of the largest.
    """
    if own_rank():
        dist.send_object_list([value], 0, device=_object_device())
        return
    yield value
    for rank in range(1, world_size()):
        holder = [None]
        dist.recv_object_list(holder, rank, device=_object_device())
        yield holder.pop()


def _object_device() -> torch.device | None:
    return torch.device("cpu") if "gloo" in str(dist.get_backend()) else None
