"""PettingZoo's two-player games, as environments in which the opponent's moves just happen."""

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
from rungway.trainers.recipes.impala.actions import Array
from rungway.trainers.recipes.impala.agent import Agent, Senses, Sight
from rungway.trainers.recipes.impala.worlds import Outcome, call_with, is_function


def _make(name: str, params: Mapping[str, Any]) -> Any:
    if is_function(name):
        game = call_with(name, params)
    else:
        try:
            game = pettingzoo.make("aec", name)
        except FailedToImport as error:
            raise LoadError(f"trial.recipe.game: {error}") from None
        except PettingZooRegistryError:
            mend = suggest(name, pettingzoo.aec_registry)
            raise LoadError(f"trial.recipe.game: PettingZoo has no {name!r}; {mend}") from None
    if isinstance(game, pettingzoo.ParallelEnv):
        game = parallel_to_aec(game)
    if not isinstance(game, pettingzoo.AECEnv):
        raise TypeError(f"the recipe's game function returned {game!r:.60}, not a PettingZoo game")
    if len(game.possible_agents) != 2:
        raise LoadError(f"a game has two players, and {name} has {len(game.possible_agents)}")
    return game


@dataclass(eq=False)
class _Table:
    game: Any
    deals: int  # The learner takes the two seats in turn.
    seat: Any = None
    rival: Agent | None = None
    reward: float = 0  # since its last move
    lead: float = 0  # its rewards less the opponent's
    is_terminated: bool = False
    is_over: bool = False
    last: tuple[Any, Array | None] = (None, None)  # what it saw

    def move(self, action: Any) -> None:
        game = self.game
        game.step(action)
        for player, reward in game.rewards.items():
            self.reward += reward * (player == self.seat)
            self.lead += reward if player == self.seat else -reward
        self.is_terminated = game.terminations.get(self.seat, True)
        self.is_over = self.is_terminated or game.truncations[self.seat]

    def view(self, player: Any) -> tuple[Any, Array | None]:
        return self.game.observe(player), self.game.infos.get(player, {}).get("action_mask")


class Games:
    """`rivals` gives the opponent of each new game. Without `goes_on`, each table plays one."""

    def __init__(
        self,
        name: str,
        params: Mapping[str, Any],
        size: int,
        rivals: Callable[[], Agent],
        goes_on: bool = True,
        blunders: float = 0,
    ) -> None:
        self.size, self.rivals, self._goes_on, self._blunders = size, rivals, goes_on, blunders
        self._tables = [_Table(_make(name, params), deals=at) for at in range(size)]
        game = self._tables[0].game
        own, other = (
            (game.observation_space(p), game.action_space(p)) for p in game.possible_agents
        )
        if own != other:
            raise LoadError(f"one policy plays both sides, but {name} gives them different spaces")
        self.observation_space, self.action_space = own
        self._senses, self._luck = Senses(self.observation_space), np.random.default_rng()

    @property
    def leads(self) -> Array:
        """Above 0 where the learner has won."""
        return np.array([table.lead for table in self._tables])

    def reset(self, seed: int) -> Sight:
        self._luck = np.random.default_rng(seed)
        self._deal(self._tables)
        return self._sight()

    def step(self, actions: Array) -> Outcome:
        ended = [table for table in self._tables if table.is_over]
        playing = [table for table in self._tables if not table.is_over]
        for table, action in zip(self._tables, actions, strict=True):
            table.reward = 0
            if not table.is_over:
                table.move(action)
        self._answer(playing)
        self._deal(ended if self._goes_on else [])
        flags = np.array(
            [(t.is_terminated, t.is_over and not t.is_terminated) for t in self._tables]
        )
        return Outcome(self._sight(), np.array([t.reward for t in self._tables]), *flags.T)

    def close(self) -> None:
        for table in self._tables:
            table.game.close()

    def _deal(self, tables: list[_Table]) -> None:
        """A game that ends before the learner's first move is dealt again, with the other seat."""
        while tables:
            for table in tables:
                table.game.reset(seed=int(self._luck.integers(2**31)))
                table.seat, table.rival = table.game.possible_agents[table.deals % 2], self.rivals()
                table.deals, table.lead = table.deals + 1, 0
                table.is_over = table.is_terminated = False
            self._answer(tables)
            tables = [table for table in tables if table.is_over]

    def _answer(self, tables: list[_Table]) -> None:
        """The opponents move, each at all its tables at once, until it is the learner's turn."""
        waiting = tables
        while waiting := [t for t in waiting if not t.is_over and t.game.agent_selection != t.seat]:
            by_rival: defaultdict[Agent, list[_Table]] = defaultdict(list)
            for table in waiting:
                game, player = table.game, table.game.agent_selection
                assert table.rival
                if game.terminations[player] or game.truncations[player]:
                    table.move(None)
                else:
                    by_rival[table.rival].append(table)
            for rival, own in by_rival.items():
                views = [table.view(table.game.agent_selection) for table in own]
                sight = self._senses.read(*zip(*views, strict=True))
                actions = rival.actions(sight, self._luck, self._blunders)
                for table, action in zip(own, actions, strict=True):
                    table.move(action)
        for table in tables:
            # Nothing follows a termination, and not every game can be observed after one.
            if not table.is_terminated:
                table.last = table.view(table.seat)

    def _sight(self) -> Sight:
        return self._senses.read(*zip(*(table.last for table in self._tables), strict=True))
