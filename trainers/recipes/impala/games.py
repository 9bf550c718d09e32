"""PettingZoo's two-player games, as environments that play the opponent's moves themselves."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pettingzoo
from pettingzoo.env_registry.exceptions import FailedToImport, PettingZooRegistryError
from pettingzoo.utils import parallel_to_aec

from rungway.spec.errors import suggest
from rungway.trainers.common.errors import LoadError
from rungway.trainers.recipes.agents.actions import Array
from rungway.trainers.recipes.agents.agent import Agent, ObservationBatch, ObservationEncoder
from rungway.trainers.recipes.agents.environments import Transition, call_with, is_function


def _make(name: str, params: Mapping[str, Any]) -> Any:
    if is_function(name):
        game = call_with(name, params)
    else:
        try:
            game = pettingzoo.make("aec", name)
        except FailedToImport as error:
            raise LoadError(f"trial.recipe.game: {error}") from None
        except PettingZooRegistryError:
            fix = suggest(name, pettingzoo.aec_registry)
            raise LoadError(f"trial.recipe.game: PettingZoo has no {name!r}; {fix}") from None
    if isinstance(game, pettingzoo.ParallelEnv):
        game = parallel_to_aec(game)
    if not isinstance(game, pettingzoo.AECEnv):
        raise TypeError(f"the recipe's game function returned {game!r:.60}, not a PettingZoo game")
    if len(game.possible_agents) != 2:
        raise LoadError(f"a game has two players, and {name} has {len(game.possible_agents)}")
    return game


@dataclass(eq=False)
class _GameState:
    game: Any
    started: int  # The learner plays the two sides in turn.
    learner: Any = None
    opponent: Agent | None = None
    reward: float = 0  # since its last move
    lead: float = 0  # the learner's rewards less the opponent's
    is_terminated: bool = False
    is_over: bool = False
    last: tuple[Any, Array | None] = (None, None)  # the learner's last observation

    def move(self, action: Any) -> None:
        game = self.game
        game.step(action)
        for player, reward in game.rewards.items():
            self.reward += reward * (player == self.learner)
            self.lead += reward if player == self.learner else -reward
        self.is_terminated = game.terminations.get(self.learner, True)
        self.is_over = self.is_terminated or game.truncations[self.learner]

    def view(self, player: Any) -> tuple[Any, Array | None]:
        return self.game.observe(player), self.game.infos.get(player, {}).get("action_mask")


class Games:
    """A batch of games, in which `draw_opponent` gives the opponent of each new one.

    Without `auto_reset`, each is played only once.
    """

    def __init__(
        self,
        name: str,
        params: Mapping[str, Any],
        size: int,
        draw_opponent: Callable[[], Agent],
        auto_reset: bool = True,
        blunders: float = 0,
    ) -> None:
        self.size = size
        self.draw_opponent = draw_opponent
        self._auto_reset = auto_reset
        self._blunders = blunders
        self._states = [_GameState(_make(name, params), started=at) for at in range(size)]
        game = self._states[0].game
        own, other = (
            (game.observation_space(p), game.action_space(p)) for p in game.possible_agents
        )
        if own != other:
            raise LoadError(f"one policy plays both sides, but {name} gives them different spaces")
        self.observation_space, self.action_space = own
        self._encoder = ObservationEncoder(self.observation_space)
        self._rng = np.random.default_rng()

    @property
    def leads(self) -> Array:
        """The learner's lead in each game, which is above 0 where it has won."""
        return np.array([state.lead for state in self._states])

    def reset(self, seed: int) -> ObservationBatch:
        self._rng = np.random.default_rng(seed)
        self._start(self._states)
        return self._observed()

    def step(self, actions: Array) -> Transition:
        ended = [state for state in self._states if state.is_over]
        playing = [state for state in self._states if not state.is_over]
        for state, action in zip(self._states, actions, strict=True):
            state.reward = 0
            if not state.is_over:
                state.move(action)
        self._play_opponents(playing)
        self._start(ended if self._auto_reset else [])
        flags = np.array(
            [(t.is_terminated, t.is_over and not t.is_terminated) for t in self._states]
        )
        return Transition(self._observed(), np.array([t.reward for t in self._states]), *flags.T)

    def close(self) -> None:
        for state in self._states:
            state.game.close()

    def _start(self, states: list[_GameState]) -> None:
        """Start new games.

        One that ends before the learner's first move restarts with sides swapped.
        """
        while states:
            for state in states:
                state.game.reset(seed=int(self._rng.integers(2**31)))
                state.learner = state.game.possible_agents[state.started % 2]
                state.opponent = self.draw_opponent()
                state.started, state.lead = state.started + 1, 0
                state.is_over = state.is_terminated = False
            self._play_opponents(states)
            states = [state for state in states if state.is_over]

    def _play_opponents(self, states: list[_GameState]) -> None:
        """Let the opponents move until it is the learner's turn, each in all its games at once."""
        waiting = states
        while waiting := [
            t for t in waiting if not t.is_over and t.game.agent_selection != t.learner
        ]:
            by_opponent: defaultdict[Agent, list[_GameState]] = defaultdict(list)
            for state in waiting:
                game, player = state.game, state.game.agent_selection
                assert state.opponent
                if game.terminations[player] or game.truncations[player]:
                    state.move(None)
                else:
                    by_opponent[state.opponent].append(state)
            for opponent, own in by_opponent.items():
                views = [state.view(state.game.agent_selection) for state in own]
                observed = self._encoder.read(*zip(*views, strict=True))
                actions = opponent.actions(observed, self._rng, self._blunders)
                for state, action in zip(own, actions, strict=True):
                    state.move(action)
        for state in states:
            # Nothing follows a termination, and not every game can be observed after one.
            if not state.is_terminated:
                state.last = state.view(state.learner)

    def _observed(self) -> ObservationBatch:
        return self._encoder.read(*zip(*(state.last for state in self._states), strict=True))
