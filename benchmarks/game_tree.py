"""An agent's exact chance of losing at tic-tac-toe, from the whole tree of PettingZoo's game."""

import functools
import itertools
import statistics
from typing import Any

import numpy as np
import pettingzoo
import torch

from rungway.rl import Agent

_Board = tuple[frozenset[int], frozenset[int]]  # the squares of the first player, and the second's
_GAME = pettingzoo.make("aec", "classic/tictactoe-v3")


def _play(board: _Board, *more: int) -> None:
    _GAME.reset()
    for square in itertools.chain(*itertools.zip_longest(*board), more):
        if square is not None:
            _GAME.step(square)


@functools.cache
def _position(board: _Board) -> tuple[Any, dict[int, float | _Board]]:
    """What the mover sees, and where each move leads: to a board, or to the mover's reward."""
    _play(board)
    mover, leads = _GAME.agent_selection, {}
    seen = _GAME.observe(mover)
    for square in np.flatnonzero(seen["action_mask"]).tolist():
        _play(board, square)
        after = list(board)
        after[_GAME.possible_agents.index(mover)] |= {square}
        leads[square] = _GAME.rewards[mover] if _GAME.terminations[mover] else tuple(after)
    return seen, leads


def losses(agent: Agent, is_greedy: bool, to_best_reply: bool) -> float:
    """In % of games, half from each seat. The best reply is the player that beats it most often."""

    @functools.cache
    def chance(board: _Board, is_own_turn: bool) -> float:
        seen, leads = _position(board)
        chances = [
            chance(lead, not is_own_turn) if isinstance(lead, tuple) else lead * (not is_own_turn)
            for lead in leads.values()
        ]
        if not is_own_turn:
            return max(chances) if to_best_reply else statistics.fmean(chances)
        logits = torch.tensor(agent.outputs(agent.senses.read([seen]))[0, list(leads)])
        return chances[logits.argmax()] if is_greedy else float(logits.softmax(0).numpy() @ chances)

    return 50 * sum(chance((frozenset(), frozenset()), first) for first in (True, False))
