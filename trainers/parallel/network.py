"""Process groups and messages between ranks."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

Ranks = tuple[int, ...]
Group = dist.ProcessGroup | None
"""None stands for a group of one, which has nothing to exchange."""

_made: "weakref.WeakKeyDictionary[object, dict[tuple[str, Ranks], Any]]" = (
    weakref.WeakKeyDictionary()
)


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def everyone() -> Group:
    return dist.group.WORLD if world_size() > 1 else None


def make_groups(purpose: str, wanted: Iterable[Ranks]) -> dict[Ranks, Group]:
    """Every rank must ask for the same groups. They are kept for the trials that follow.

    Each purpose has its own, because the operations on one group must come in one order.
    """
    groups: dict[Ranks, Group] = {}
    for ranks in sorted(set(wanted)):
        groups[ranks] = None
        if len(ranks) > 1:
            made = _made.setdefault(dist.group.WORLD, {})
            if (purpose, ranks) not in made:
                made[purpose, ranks] = dist.new_group(list(ranks))
            groups[ranks] = made[purpose, ranks]
    return groups


def summed(tensor: Tensor, group: Group) -> Tensor:
    """Adds up in place."""
    if group is not None:
        dist.all_reduce(tensor, group=group)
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


def from_first(value: Any) -> Any:
    """Rank 0's value, on every rank."""
    holder = [value]
    if world_size() > 1:
        dist.broadcast_object_list(holder, device=_object_device())
    return holder[0]


def to_first(value: Any) -> list[Any]:
    """Every rank's value on rank 0, in its host memory; nothing on the others."""
    if world_size() == 1:
        return [value]
    values = [None] * world_size() if own_rank() == 0 else None
    dist.gather_object(value, values)
    return values or []


def _object_device() -> torch.device | None:
    return torch.device("cpu") if "gloo" in str(dist.get_backend()) else None
