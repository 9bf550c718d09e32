"""Which weights a trial's values belong to.

Code often ends by loading its best weights back. The last value then describes weights that are
no longer there, so each value is kept with a checksum of the weights that gave it.
"""

import hashlib
import sys
from collections.abc import Iterable
from typing import Any, cast

from rungway.common.goals import Goals
from rungway.wire import Metrics

_MOST_KEPT = 256  # Past this, the worst values are forgotten.


def checksum(tensors: Iterable[Any]) -> bytes:
    """Return a digest of the tensors' bits that is the same on every device and thread count."""
    torch = sys.modules["torch"]
    by_size = {2: torch.int16, 4: torch.int32, 8: torch.int32}
    sums: dict[object, list[Any]] = {}
    for tensor in tensors:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_quantized
        if is_plain and tensor.layout == torch.strided and tensor.numel() and not tensor.is_meta:
            flat = tensor.detach().resolve_conj().contiguous().view(-1)
            bits = flat.view(by_size.get(flat.element_size(), torch.uint8))
            sums.setdefault(tensor.device, []).append(bits.sum(dtype=torch.int32))
    # One wait for each device, rather than one for each tensor.
    totals = sorted(total for each in sums.values() for total in torch.stack(each).tolist())
    return hashlib.blake2b(repr(totals).encode(), digest_size=8).digest()


class Validations:
    """A trial's validation results, by the checksum of the weights that gave them."""

    def __init__(self, goals: Goals | None = None) -> None:
        self.history: dict[bytes, Metrics] = {}
        self.latest: bytes | None = None
        self._models: list[Any] = []
        self._shards: dict[int, list[Any]] = {}
        self._goals = goals

    @property
    def models(self) -> list[Any]:
        return self._models

    @models.setter
    def models(self, models: list[Any]) -> None:
        self._models = models
        # After a forward pass, FSDP2 may leave gathered weights in the place of its shards.
        for model in (model for model in models if id(model) not in self._shards):
            self._shards[id(model)] = [w for w in model.parameters() if hasattr(w, "placements")]

    def weights(self) -> bytes | None:
        """Return the checksum of the models' present parameters."""
        if not self.models:
            return None
        return checksum(weight for model in self.models for weight in self._own_weights(model))

    def _own_weights(self, model: Any) -> Iterable[Any]:
        if not (shards := self._shards.get(id(model))):
            return cast(Iterable[Any], model.parameters())
        return (shard.detach().to_local() for shard in shards)

    def record(self, weights: bytes | None, metrics: Metrics) -> None:
        if weights is None or self._goals is None:
            return
        goals, first = self._goals, next(iter(self._goals.objectives))
        if first in metrics:
            self.history[weights], self.latest = metrics, weights
        if len(self.history) > _MOST_KEPT:
            earlier = self.history.keys() - {weights}
            del self.history[max(earlier, key=lambda w: (goals.score(first, self.history[w]), w))]
