"""What the learners of all agent recipes have in common."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import torch

from rungway.trainers.recipes.agents.acting import ArrayBuffer
from rungway.trainers.recipes.agents.agent import Agent
from rungway.trainers.recipes.supervised.optimization import build_optimizer


@dataclass(frozen=True)
class AgentParams:
    """The trial's parameters that a recipe itself reads. Those of type `int` are counts."""

    at_most_one: ClassVar[tuple[str, ...]] = ("discount",)
    discount: float = 0.99
    reward_scale: float = 1.0
    clip_norm: float = 40.0
    envs: int = 32
    unroll: int = 16

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> Self:
        types = {field.name: field.type for field in fields(cls)}
        given = {name: params[name] for name in types if name in params}
        given |= {"clip_norm": 0} if given.get("clip_norm", 0) is None else {}
        for name, value in given.items():
            is_fit, wanted = isinstance(value, int | float) and value >= 0, "a number, 0 or above"
            if types[name] is int:
                is_fit, wanted = isinstance(value, int) and value > 0, "a whole number above 0"
            elif name in cls.at_most_one:
                is_fit, wanted = is_fit and value <= 1, "from 0 to 1"
            if not is_fit:
                raise ValueError(f"{name} must be {wanted}; got {value!r:.60}")
        return cls(**given)


class Learner(ABC):
    """Takes unrolls in, and makes the updates that they call for."""

    def __init__(self, agent: Agent, params: Mapping[str, Any], settings: AgentParams) -> None:
        self._agent, self._clip_norm = agent, settings.clip_norm or math.inf
        self._weights = list(agent.model.parameters())
        self.optimizer = build_optimizer(self._weights, params)
        self.version = 0
        """The number of updates so far."""
        self._is_finite = torch.ones((), dtype=torch.bool, device=agent.device)
        self._sums: defaultdict[str, torch.Tensor | float] = defaultdict(float)
        self._counts: defaultdict[str, int] = defaultdict(int)

    @property
    def has_diverged(self) -> bool:
        return not self._is_finite

    @property
    @abstractmethod
    def updates_due(self) -> int: ...

    @abstractmethod
    def accept(self, unroll: ArrayBuffer) -> None:
        """Take an unroll in. The caller must not change it while updates are due."""

    @abstractmethod
    def update(self) -> None:
        """Make one of the updates that are due, without waiting for the device."""

    def catch_up(self, share: float = 1) -> None:
        """Make this share of the updates that are due."""
        for _ in range(math.ceil(self.updates_due * share)):
            self.update()

    def learn(self, unroll: ArrayBuffer) -> None:
        self.accept(unroll)
        self.catch_up()

    def take_means(self) -> dict[str, float]:
        """Return the means of what was measured since the last call."""
        means = {name: float(total) / self._counts[name] for name, total in self._sums.items()}
        self._sums.clear()
        self._counts.clear()
        return means

    def _measure(self, name: str, value: torch.Tensor | float) -> None:
        self._sums[name] += value.detach().double() if isinstance(value, torch.Tensor) else value
        self._counts[name] += 1

    def _measure_lag(self, unroll: ArrayBuffer) -> None:
        self._measure("policy_lag", self.version - float(unroll["version"][0]))

    def _descend(self, loss: torch.Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        norm = torch.nn.utils.clip_grad_norm_(self._weights, self._clip_norm)
        # The weights stay finite, as an environment may not survive actions that are not.
        self._is_finite &= (norm + loss.detach()).isfinite()
        if loss.is_cuda:
            is_lost = ~self._is_finite
            for grad in (weight.grad for weight in self._weights if weight.grad is not None):
                grad.masked_fill_(is_lost, 0)
        if loss.is_cuda or not self.has_diverged:
            self.optimizer.step()
        self.version += 1
