"""Double Q-learning with n-step returns, from a prioritised replay memory."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from rungway.trainers.parallel.devices import upload
from rungway.trainers.recipes.agents.acting import ArrayBuffer
from rungway.trainers.recipes.agents.actions import Array
from rungway.trainers.recipes.agents.agent import Agent
from rungway.trainers.recipes.agents.learner import AgentParams, Learner
from rungway.trainers.recipes.apex.agent import action_values
from rungway.trainers.recipes.apex.replay import Replay, n_step_returns


@dataclass(frozen=True)
class ApexParams(AgentParams):
    at_most_one: ClassVar[tuple[str, ...]] = (
        *("discount", "epsilon", "priority_exponent", "importance_exponent"),
    )
    envs: int = 16
    n_steps: int = 3
    batch_size: int = 128
    samples_per_insert: float = 8.0
    replay_size: int = 100_000
    min_replay_size: int = 1000
    priority_exponent: float = 0.6
    importance_exponent: float = 0.4
    target_period: int = 100
    epsilon: float = 0.4
    epsilon_alpha: float = 7.0

    def __post_init__(self) -> None:
        if self.replay_size < (least := max(self.envs * (self.unroll + 1), self.min_replay_size)):
            raise ValueError(
                f"replay_size must hold min_replay_size and a whole unroll, so {least} or more; "
                f"got {self.replay_size}"
            )
        if not self.samples_per_insert:
            raise ValueError("samples_per_insert must be above 0")


class Samples(NamedTuple):
    """One update's frames, by their places in the replay memory, with their n-step returns."""

    places: Array
    weights: Array
    rewards: Array
    discounts: Array
    ends: Array


class QLearner(Learner):
    """It also is the limiter: each inserted frame makes `samples_per_insert` samples due.

    An actor is answered only when none are due, so neither side can run ahead of the other.
    """

    def __init__(self, agent: Agent, params: Mapping[str, Any], seed: tuple[int, ...]) -> None:
        self._settings = settings = ApexParams.of(params)
        super().__init__(agent, params, settings)
        self.replay = Replay(
            agent.senses.space, agent.head.outputs, settings.replay_size, settings.priority_exponent
        )
        self.target = copy.deepcopy(agent.model).requires_grad_(False)
        self._seed = seed
        self._inserted, self._samples_due = 0, 0.0
        self._counted_from = 0, 0  # the inserts and the updates at the last report
        self._drawn: deque[Samples] = deque()
        self._errors: list[tuple[Array, torch.Tensor]] = []

    @property
    def updates_due(self) -> int:
        return int(self._samples_due // self._settings.batch_size)

    def accept(self, unroll: ArrayBuffer) -> None:
        settings = self._settings
        self._store_priorities()
        self._drawn.clear()
        rows = self.replay.rows_of(unroll)
        self.replay.add(rows, self._actors_errors(unroll, rows))
        frames = int(unroll["is_frame"].sum())
        self._inserted += frames
        counted = min(frames, max(self._inserted - settings.min_replay_size, 0))
        self._samples_due += counted * settings.samples_per_insert
        self._measure_lag(unroll)

    def update(self) -> None:
        samples = (self._drawn or self._draw()).popleft()
        loss, errors, values = self.loss(samples)
        self._descend(loss)
        self._samples_due -= self._settings.batch_size
        self._errors.append((samples.places, errors))
        self._measure("td_loss", loss)
        self._measure("q_value", values.mean())
        if self.version % self._settings.target_period == 0:
            self.target.load_state_dict(self._agent.model.state_dict())

    def loss(self, samples: Samples) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the weighted loss, and each sample's TD error and value."""
        agent, rows = self._agent, self.replay.rows
        wanted = self.targets(samples)
        agent.model.train()
        values = action_values(agent.model, agent.tensor(rows["observation"][samples.places]))
        agent.model.eval()
        actions = upload(
            torch.from_numpy(rows["action"][samples.places, None]).long(), agent.device
        )
        values = values.gather(1, actions)[:, 0]
        errors = wanted - values
        loss = (agent.tensor(samples.weights) * errors.square()).mean() / 2
        return loss, errors.detach(), values.detach()

    def targets(self, samples: Samples) -> torch.Tensor:
        """The trained network picks the best legal action, and the target network values it."""
        agent, rows = self._agent, self.replay.rows
        later = agent.tensor(rows["observation"][samples.ends])
        is_illegal = upload(torch.from_numpy(~rows["legal"][samples.ends]), agent.device)
        with torch.no_grad():
            own = action_values(agent.model, later).masked_fill(is_illegal, -torch.inf)
            best = action_values(self.target, later).gather(1, own.argmax(1, keepdim=True))[:, 0]
        return agent.tensor(samples.rewards) + agent.tensor(samples.discounts) * best

    def _draw(self) -> deque[Samples]:
        """Draw the samples of all updates that are due at once, which is quicker in NumPy."""
        settings, count = self._settings, self.updates_due
        rng = np.random.default_rng((*self._seed, self.version))
        places, chances = self.replay.draw(count * settings.batch_size, rng)
        rewards, *rest = n_step_returns(
            self.replay.rows, places, settings.n_steps, settings.discount
        )
        chances = chances.reshape(count, -1)
        weights = (chances.min(1, keepdims=True) / chances) ** settings.importance_exponent
        columns = (places, weights, rewards * settings.reward_scale, *rest)
        self._drawn.extend(map(Samples, *(column.reshape(count, -1) for column in columns)))
        return self._drawn

    def _actors_errors(self, unroll: ArrayBuffer, rows: Array) -> Array:
        """Compute the first TD errors from the values that the actor chose its actions by."""
        settings, places = self._settings, np.arange(len(rows))
        values = unroll["outputs"].swapaxes(0, 1).reshape(len(rows), -1)
        with np.errstate(all="ignore"):
            rewards, discounts, ends = n_step_returns(
                rows, places, settings.n_steps, settings.discount
            )
            wanted = rewards * settings.reward_scale + discounts * values.max(1)[ends]
            errors: Array = wanted - values[places, rows["action"]]
        return errors

    def _store_priorities(self) -> None:
        """Fetch the updates' errors. Doing so after each would make the host wait for a GPU."""
        if self._errors:
            places, errors = zip(*self._errors, strict=True)
            self.replay.prioritize(np.concatenate(places), torch.cat(errors).cpu().numpy())
            self._errors = []

    def take_means(self) -> dict[str, float]:
        inserted, version = self._counted_from
        self._counted_from = self._inserted, self.version
        sampled = (self.version - version) * self._settings.batch_size
        return super().take_means() | {"replay_ratio": sampled / max(self._inserted - inserted, 1)}

    def state(self) -> dict[str, Any]:
        self._store_priorities()
        counts = {"version": self.version, "inserted": self._inserted, "due": self._samples_due}
        return counts | {"target": self.target.state_dict(), "replay": self.replay.state()}

    def restore(self, state: Mapping[str, Any], read_segment: Callable[[str], bytes]) -> None:
        self.version, self._inserted = state["version"], state["inserted"]
        self._samples_due, self._counted_from = state["due"], (self._inserted, self.version)
        self.target.load_state_dict(state["target"])
        self.replay.restore(state["replay"], read_segment)
