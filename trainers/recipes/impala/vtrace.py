"""V-trace (Espeholt et al.), with both of its ratios clipped at 1."""

from typing import Any, Generic, NamedTuple, TypeVar

from numpy.typing import NDArray
from torch import Tensor

_Floats = TypeVar("_Floats", NDArray[Any], Tensor)


class Targets(NamedTuple, Generic[_Floats]):
    values: _Floats
    advantages: _Floats


def vtrace(
    ratios: _Floats, rewards: _Floats, discounts: _Floats, values: _Floats
) -> Targets[_Floats]:
    """Compute the value targets and the advantages, from arrays or from tensors.

    Time is the first axis, and `values` has one more entry on it. `ratios` are the learner's
    probabilities of the actions over the actor's. Give the slot between two episodes a ratio of 0:
    it then stops the trace, and a truncated episode ends on its last value.
    """
    weights = ratios.clip(max=1)
    errors = weights * (rewards + discounts * values[1:] - values[:-1])
    traces, corrections = discounts * weights, 0 * values
    for time in reversed(range(len(rewards))):
        corrections[time] = errors[time] + traces[time] * corrections[time + 1]
    targets = values + corrections
    return Targets(targets[:-1], weights * (rewards + discounts * targets[1:] - values[:-1]))
