"""One update of an actor-critic from one unroll."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch

from rungway.trainers.recipes.impala.acting import ArrayBuffer
from rungway.trainers.recipes.impala.actions import ILLEGAL
from rungway.trainers.recipes.impala.agent import Agent
from rungway.trainers.recipes.impala.vtrace import vtrace
from rungway.trainers.recipes.supervised.optimization import build_optimizer

_OUT_OF_RANGE_WEIGHT = 0.1


@dataclass(frozen=True)
class ImpalaParams:
    """The trial's parameters that the recipe itself reads."""

    discount: float = 0.99
    entropy_weight: float = 0.01
    value_weight: float = 0.5
    reward_scale: float = 1.0
    clip_norm: float = 40.0
    blunders: float = 0.0
    envs: int = 32
    unroll: int = 16

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> "ImpalaParams":
        given = {field.name: params[field.name] for field in fields(cls) if field.name in params}
        given |= {"clip_norm": 0} if given.get("clip_norm", 0) is None else {}
        for name, value in given.items():
            is_fit, wanted = isinstance(value, int | float) and value >= 0, "a number, 0 or above"
            if name in ("envs", "unroll"):
                is_fit, wanted = isinstance(value, int) and value > 0, "a whole number above 0"
            elif name in ("discount", "blunders"):
                is_fit, wanted = is_fit and value <= 1, "from 0 to 1"
            if not is_fit:
                raise ValueError(f"{name} must be {wanted}; got {value!r:.60}")
        return cls(**given)


class Learner:
    """Updates an agent from unrolls, with V-trace."""

    def __init__(self, agent: Agent, params: Mapping[str, Any]) -> None:
        self._agent, self._settings = agent, ImpalaParams.of(params)
        self._weights = list(agent.model.parameters())
        self.optimizer = build_optimizer(self._weights, params)
        self.version = 0
        self._is_finite = torch.ones((), dtype=torch.bool, device=agent.device)
        self._sums: defaultdict[str, torch.Tensor | float] = defaultdict(float)
        self._updates = 0

    @property
    def has_diverged(self) -> bool:
        return not self._is_finite

    def learn(self, unroll: ArrayBuffer) -> None:
        """Make one update, without waiting for the device."""
        loss, measures = self.loss(unroll)
        self.optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        norm = torch.nn.utils.clip_grad_norm_(self._weights, self._settings.clip_norm or math.inf)
        # The weights stay finite, as an environment may not survive actions that are not.
        self._is_finite &= (norm + loss.detach()).isfinite()
        if loss.is_cuda:
            is_lost = ~self._is_finite
            for grad in (weight.grad for weight in self._weights if weight.grad is not None):
                grad.masked_fill_(is_lost, 0)
        if loss.is_cuda or not self.has_diverged:
            self.optimizer.step()
        for name, value in measures.items():
            self._sums[name] += value.detach().double()
        self._sums["policy_lag"] += self.version - int(unroll["version"][0])
        self.version, self._updates = self.version + 1, self._updates + 1

    def loss(self, unroll: ArrayBuffer) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        agent, settings, is_frame = self._agent, self._settings, unroll["is_frame"]

        def rows(name: str) -> torch.Tensor:
            return agent.tensor(unroll[name]).flatten(0, 1)

        agent.model.train()
        outputs, values = agent.model(rows("observations"))
        agent.model.eval()
        behaviour, draws, counts = rows("outputs"), rows("draws"), rows("is_frame")
        outputs = outputs[: len(draws)].masked_fill(behaviour == ILLEGAL, ILLEGAL)
        logs, entropies = agent.head.log_prob_and_entropy(outputs, draws)
        ratios = (
            (logs.detach() - agent.head.log_prob_and_entropy(behaviour, draws)[0])
            .clamp(max=0)
            .exp()
        )
        wanted, advantages = self._targets(unroll, ratios * counts, values.detach())
        shares = counts / max(is_frame.sum(), 1)
        value_loss = shares @ (values.flatten()[: len(draws)] - wanted).square() / 2
        entropy, gain = shares @ entropies, shares @ (advantages * logs)
        loss = settings.value_weight * value_loss - settings.entropy_weight * entropy - gain
        loss += _OUT_OF_RANGE_WEIGHT * shares @ agent.head.out_of_range_penalty(outputs)
        return loss, {"entropy": entropy, "value_loss": value_loss}

    def _targets(
        self, unroll: ArrayBuffer, ratios: torch.Tensor, values: torch.Tensor
    ) -> list[torch.Tensor]:
        """Compute V-trace on a GPU if the model is there, and else in NumPy, which is quicker."""
        tensor, envs = self._agent.tensor, unroll["rewards"].shape[1]
        ratios, values = ratios.reshape(-1, envs), values.reshape(-1, envs)
        with np.errstate(all="ignore"):
            rewards = unroll["rewards"] * self._settings.reward_scale
            discounts = np.float32(self._settings.discount) * ~unroll["terminated"]
            if values.is_cuda:
                there = vtrace(ratios, tensor(rewards), tensor(discounts), values)
                return [each.float().flatten() for each in there]
            here = vtrace(ratios.numpy(), rewards, discounts, values.numpy())
        return [tensor(each).flatten() for each in here]

    def take_means(self) -> dict[str, float]:
        """Return the mean metrics of the updates since the last call."""
        means = {name: float(total) / self._updates for name, total in self._sums.items()}
        self._sums, self._updates = defaultdict(float), 0
        return means
