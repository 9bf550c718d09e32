"""One update of an actor-critic from one unroll."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from rungway.trainers.recipes.agents.acting import ArrayBuffer
from rungway.trainers.recipes.agents.actions import ILLEGAL
from rungway.trainers.recipes.agents.agent import Agent
from rungway.trainers.recipes.agents.learner import AgentParams, Learner
from rungway.trainers.recipes.impala.vtrace import vtrace

_OUT_OF_RANGE_WEIGHT = 0.1


@dataclass(frozen=True)
class ImpalaParams(AgentParams):
    at_most_one: ClassVar[tuple[str, ...]] = ("discount", "blunders")
    entropy_weight: float = 0.01
    value_weight: float = 0.5
    blunders: float = 0.0


class VTraceLearner(Learner):
    """Updates an actor-critic once from each unroll."""

    def __init__(self, agent: Agent, params: Mapping[str, Any]) -> None:
        self._settings = ImpalaParams.of(params)
        super().__init__(agent, params, self._settings)
        self._unrolls: deque[ArrayBuffer] = deque()

    @property
    def updates_due(self) -> int:
        return len(self._unrolls)

    def accept(self, unroll: ArrayBuffer) -> None:
        self._unrolls.append(unroll)

    def update(self) -> None:
        self._measure_lag(unroll := self._unrolls.popleft())
        loss, measures = self.loss(unroll)
        self._descend(loss)
        for name, value in measures.items():
            self._measure(name, value)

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
