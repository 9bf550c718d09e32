"""Central inference, as in SEED RL: the other ranks only step environments for rank 0.

Rank 0 chooses the actions of all of them in one batch, and learns while they step.
"""

from collections.abc import Callable

import numpy as np
import torch.distributed as dist

from rungway.trainers.recipes.agents.acting import Actor, ArrayBuffer
from rungway.trainers.recipes.agents.actions import Array
from rungway.trainers.recipes.agents.agent import Agent, ObservationBatch
from rungway.trainers.recipes.agents.environments import Steppable, Transition, VectorEnvironment
from rungway.trainers.recipes.agents.learner import Learner


def _orders(agent: Agent, size: int) -> ArrayBuffer:
    example = agent.head.decode(np.zeros((size, agent.head.parts)))
    return ArrayBuffer([("actions", example.dtype, example.shape), ("goes_on", bool, (1,))])


def _results(agent: Agent, size: int) -> ArrayBuffer:
    space = agent.senses.space
    return ArrayBuffer(
        [
            ("observations", space.dtype, (size, *space.shape)),
            ("legal", bool, (size, agent.head.outputs)),
            ("rewards", np.float32, (size,)),
            ("terminated", bool, (size,)),
            ("truncated", bool, (size,)),
        ]
    )


class EnvironmentServer:
    """An actor's side. It steps its environments with the actions that rank 0 sends."""

    def __init__(self, agent: Agent, envs: VectorEnvironment, seed: int) -> None:
        self._envs = envs
        self._orders, self._results = _orders(agent, envs.size), _results(agent, envs.size)
        self._send(envs.reset(seed))

    def serve(self) -> None:
        """Step until rank 0 ends the trial's step."""
        orders, results = self._orders, self._results
        while True:
            dist.recv(orders.message, 0)
            if not orders["goes_on"][0]:
                return
            # An environment may keep its action.
            observed, *outcomes = self._envs.step(orders["actions"].copy())
            results["rewards"][:], results["terminated"][:], results["truncated"][:] = outcomes
            self._send(observed)

    def _send(self, observed: ObservationBatch) -> None:
        self._results["observations"][:] = observed.observations
        self._results["legal"][:] = True if observed.legal is None else observed.legal
        dist.send(self._results.message, 0)


class _RemoteEnvironments:
    """The environments of all actors, as one batch. `meanwhile` runs while they step."""

    def __init__(self, agent: Agent, each: int, meanwhile: Callable[[], None]) -> None:
        actors = range(1, dist.get_world_size())
        self.size, self._each, self._meanwhile = each * len(actors), each, meanwhile
        self._orders = {rank: _orders(agent, each) for rank in actors}
        self._results = {rank: _results(agent, each) for rank in actors}

    def reset(self, seed: int) -> ObservationBatch:
        """Return the first observations. The actors have seeds of their own."""
        for rank, results in self._results.items():
            dist.recv(results.message, rank)
        return self._observed()

    def step(self, actions: Array) -> Transition:
        messages = [dist.irecv(results.message, rank) for rank, results in self._results.items()]
        for rank, orders in self._orders.items():
            orders["actions"][:] = actions[(rank - 1) * self._each : rank * self._each]
            orders["goes_on"][0] = True
            messages.append(dist.isend(orders.message, rank))
        self._meanwhile()
        for message in messages:
            assert message
            message.wait()
        outcomes = map(self._joined, ("rewards", "terminated", "truncated"))
        return Transition(self._observed(), *outcomes)

    def pause(self) -> None:
        for rank, orders in self._orders.items():
            orders["goes_on"][0] = False
            dist.send(orders.message, rank)

    def _observed(self) -> ObservationBatch:
        return ObservationBatch(self._joined("observations"), self._joined("legal"))

    def _joined(self, name: str) -> Array:
        return np.concatenate([results[name] for results in self._results.values()])


class CentralInference:
    """Rank 0's side. Each actor's part of an unroll is learnt from alone, as it is otherwise.

    The updates that one unroll calls for are spread over the moves of the next.
    """

    def __init__(
        self,
        agent: Agent,
        learner: Learner,
        blank: Callable[[int], ArrayBuffer],
        envs: int,
        new_actor: Callable[[Steppable], Actor],
    ) -> None:
        """`blank` allocates an unroll for some number of environments. Each actor has `envs`."""
        self._learner = learner
        self._envs = _RemoteEnvironments(agent, envs, self._learn_a_share)
        self._actor = new_actor(self._envs)
        self._whole = blank(self._envs.size)
        self._parts = {at: blank(envs) for at in range(0, self._envs.size, envs)}
        self._versions: list[int] = []  # of the weights that chose each move of this unroll

    def train(self, wants_more: Callable[[ArrayBuffer], bool]) -> None:
        goes_on = True
        while goes_on:
            self._versions.clear()
            self._actor.fill(self._whole, 0)
            for first, part in self._parts.items():
                for name in part.names - {"version"}:
                    part[name][:] = self._whole[name][:, first : first + part[name].shape[1]]
                part["version"][0] = np.mean(self._versions)
                goes_on = wants_more(part)
                self._learner.accept(part)
        self._envs.pause()
        self._learner.catch_up()

    def _learn_a_share(self) -> None:
        moves_left = len(self._whole["rewards"]) - len(self._versions)
        self._versions.append(self._learner.version)
        self._learner.catch_up(1 / moves_left)
