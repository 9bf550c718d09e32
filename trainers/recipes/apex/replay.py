"""The replay memory: a ring of rows with priorities, which is saved in segments.

Each environment's part of an unroll lies in consecutive rows. A row that is no frame holds only the
observation that ends an episode or an unroll, so every frame's next observation is in the next row.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from rungway.common import size_limits
from rungway.trainers.recipes.agents.acting import ArrayBuffer
from rungway.trainers.recipes.agents.actions import ILLEGAL, Array
from rungway.trainers.recipes.apex.priorities import SumTree

_SEGMENTS = 64  # A checkpoint writes the oldest and the newest again, as those are not whole.
_SMALLEST_SEGMENT, _LARGEST_SEGMENT = 16 * size_limits.KIB, 64 * size_limits.MIB
_LEAST_PRIORITY = 1e-6


class Returns(NamedTuple):
    """The n-step returns of some rows: `rewards + discounts * value(observation at ends)`."""

    rewards: Array
    discounts: Array
    ends: Array


def n_step_returns(rows: Array, starts: Array, n: int, discount: float) -> Returns:
    """Follow each frame of `starts` for `n` frames, or to the end of its episode or its unroll."""
    rewards, discounts, ends = np.zeros(len(starts)), np.ones(len(starts)), starts
    for _ in range(n):
        if not (goes_on := rows["is_frame"][ends]).any():
            break
        rewards += np.where(goes_on, discounts * rows["reward"][ends], 0)
        discounts *= np.where(goes_on, discount * ~rows["terminated"][ends], 1)
        ends = (ends + goes_on) % len(rows)
    return Returns(rewards, discounts, ends)


class Replay:
    def __init__(self, space: spaces.Box, actions: int, size: int, exponent: float) -> None:
        """Hold the newest `size` rows, and draw them by their priorities to the `exponent`."""
        observed = [("observation", space.dtype, space.shape), ("legal", bool, (actions,))]
        played = [("action", np.int32), ("reward", np.float32)]
        flags = [("terminated", bool), ("is_frame", bool)]
        self.rows: Array = np.zeros(size, np.dtype([*observed, *played, *flags]))
        self._priorities = np.zeros(size, np.float32)
        self._tree, self._exponent = SumTree(size), exponent
        self._first = self._end = 0  # of the rows that it holds, among all that were ever added
        segment = min(max(self.rows.nbytes // _SEGMENTS, _SMALLEST_SEGMENT), _LARGEST_SEGMENT)
        self._segment_rows = max(segment // self.rows.itemsize, 1)

    def __len__(self) -> int:
        return self._end - self._first

    def rows_of(self, unroll: ArrayBuffer) -> Array:
        """Lay an unroll out in rows, one environment after another."""
        rows = np.zeros(unroll["observations"].shape[1::-1], self.rows.dtype)
        by_time = rows.T
        by_time["observation"] = unroll["observations"]
        by_time["legal"] = unroll["outputs"] != ILLEGAL
        by_time["action"][:-1] = unroll["draws"][..., 0]
        by_time["reward"][:-1] = unroll["rewards"]
        by_time["terminated"][:-1] = unroll["terminated"]
        by_time["is_frame"][:-1] = unroll["is_frame"]
        return rows.reshape(-1)

    def add(self, rows: Array, errors: Array) -> None:
        places = self._places(self._end, self._end + len(rows))
        self.rows[places] = rows
        self._end += len(rows)
        self._first = max(self._first, self._end - len(self.rows))
        self.prioritize(places, errors)

    def prioritize(self, places: Array, errors: Array) -> None:
        """Set the rows' priorities from their TD errors."""
        sizes = np.nan_to_num(np.abs(errors), nan=1, posinf=1)  # The learner notices a divergence.
        self._set_priorities(places, np.maximum(sizes, _LEAST_PRIORITY))

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Draw frames. Return their places in `rows`, and the probability that each had."""
        places = self._tree.draw(count, rng)
        return places, self._tree.weights(places) / self._tree.total

    def _set_priorities(self, places: Array, priorities: Array) -> None:
        self._priorities[places] = priorities
        powers = self._priorities[places].astype(np.float64) ** self._exponent
        self._tree.set(places, powers * self.rows["is_frame"][places])

    def _places(self, start: int, stop: int) -> Array:
        return np.arange(start, stop) % len(self.rows)

    def segments(self) -> dict[str, Callable[[], bytes]]:
        """Return what reads each segment. A name is the range of its rows, which never change."""
        every = self._segment_rows
        cuts = range(self._first - self._first % every + every, self._end, every)
        spans = itertools.pairwise([self._first, *cuts, self._end] if len(self) else [])
        return {f"{a}-{b}": functools.partial(self._bytes_of, a, b) for a, b in spans}

    def _bytes_of(self, start: int, stop: int) -> bytes:
        return self.rows[self._places(start, stop)].tobytes()

    def state(self) -> dict[str, Any]:
        """Return all that is saved besides the segments."""
        priorities = torch.from_numpy(self._priorities[self._places(self._first, self._end)])
        names, layout = list(self.segments()), str(self.rows.dtype)
        return {"end": self._end, "priorities": priorities, "segments": names, "layout": layout}

    def restore(self, state: Mapping[str, Any], read: Callable[[str], bytes]) -> None:
        """Load the newest of the saved rows that fit."""
        if state["layout"] != str(self.rows.dtype):
            raise ValueError("the saved replay memory is of other observations or actions")
        count = min(len(state["priorities"]), len(self.rows))
        self._first, self._end = state["end"] - count, state["end"]
        for name in state["segments"]:
            start, stop = map(int, name.split("-"))
            if (kept := stop - max(start, self._first)) > 0:
                rows = np.frombuffer(read(name), self.rows.dtype)
                self.rows[self._places(stop - kept, stop)] = rows[-kept:]
        priorities = state["priorities"].numpy()
        self._set_priorities(
            self._places(self._first, self._end), priorities[len(priorities) - count :]
        )
