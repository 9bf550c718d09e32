"""Exchanging unrolls and weights between the learner on rank 0 and the actors on the others.

An actor sends an unroll and is answered at once, before the learner trains on it. So both work at
the same time, and no actor is more than one unroll ahead of the learner.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from rungway.trainers.recipes.agents.acting import Actor, ArrayBuffer
from rungway.trainers.recipes.agents.learner import Learner


class ActorExchange:
    def __init__(self, model: nn.Module, unroll: ArrayBuffer) -> None:
        self._state, self._unroll = list(model.state_dict().values()), unroll
        fields = [
            (str(at), np.float64 if tensor.element_size() > 4 else np.float32, tuple(tensor.shape))
            for at, tensor in enumerate(self._state)
        ]
        self._weights = ArrayBuffer([*fields, ("version", np.int64, (1,)), ("goes_on", bool, (1,))])
        self._copies = [torch.from_numpy(self._weights[name]) for name, *_ in fields]

    def share(self, version: int) -> None:
        """Copy rank 0's weights to every rank."""
        self._pack(version, True)
        dist.broadcast(self._weights.message, 0)
        self._unpack()

    def serve(self, learner: Learner, wants_more: Callable[[ArrayBuffer], bool]) -> None:
        """Train on the actors' unrolls, including the last of each, so that no frame is wasted."""
        actors = dist.get_world_size() - 1
        while actors:
            sender = dist.recv(self._unroll.message)
            goes_on = wants_more(self._unroll)
            self._pack(learner.version, goes_on)
            dist.send(self._weights.message, sender)
            actors -= not goes_on
            learner.learn(self._unroll)

    def act(self, actor: Actor) -> None:
        while self._weights["goes_on"][0]:
            actor.fill(self._unroll, int(self._weights["version"][0]))
            dist.send(self._unroll.message, 0)
            dist.recv(self._weights.message, 0)
            self._unpack()

    def _pack(self, version: int, goes_on: bool) -> None:
        self._weights["version"][0], self._weights["goes_on"][0] = version, goes_on
        for copy, tensor in zip(self._copies, self._state, strict=True):
            copy.copy_(tensor)

    def _unpack(self) -> None:
        for copy, tensor in zip(self._copies, self._state, strict=True) if dist.get_rank() else ():
            tensor.copy_(copy)
