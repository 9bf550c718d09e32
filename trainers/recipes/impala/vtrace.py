"""V-trace (Espeholt et al.), with both of its ratios clipped at 1."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.floating]


class Targets(NamedTuple):
    values: _Floats
    advantages: _Floats


def vtrace(ratios: _Floats, rewards: _Floats, discounts: _Floats, values: _Floats) -> Targets:
    """Compute the value targets and the advantages.

    Time is the first axis, and `values` has one more entry on it. `ratios` are the learner's
    probabilities of the actions over the actor's. Give the slot between two episodes a ratio of 0:
    it then stops the trace, and a truncated episode ends on its last value.
    """
    weights = np.minimum(ratios, 1)
    errors = weights * (rewards + discounts * values[1:] - values[:-1])
    traces, corrections = discounts * weights, np.zeros_like(values)
    for time in reversed(range(len(rewards))):
        corrections[time] = errors[time] + traces[time] * corrections[time + 1]
    targets = values + corrections
    return Targets(targets[:-1], weights * (rewards + discounts * targets[1:] - values[:-1]))
