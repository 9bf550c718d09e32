"""A policy, with what turns observations into its inputs and its outputs into actions."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import nn

from rungway.trainers.common.errors import LoadError
from rungway.trainers.kinds.loading import resolve
from rungway.trainers.parallel.devices import upload
from rungway.trainers.recipes.agents.actions import ILLEGAL, Array, Head, head_for
from rungway.trainers.recipes.agents.policies import POLICIES, Mlp, PolicyBuilder

_MASK = "action_mask"
PolicySource = str | Callable[..., nn.Module]


class ObservationBatch(NamedTuple):
    """Encoded observations, with the masks of the legal actions if there are any."""

    observations: Array
    legal: Array | None = None


def _unmasked(parts: Mapping[str, Any]) -> Any:
    rest = {name: part for name, part in parts.items() if name != _MASK}
    return next(iter(rest.values())) if len(rest) == 1 else rest


class ObservationEncoder:
    """Turns observations into a policy's inputs.

    A Box is passed on as it is, and any other space is flattened into one.
    """

    def __init__(self, space: Space[Any]) -> None:
        has_mask = isinstance(space, spaces.Dict) and _MASK in space.spaces
        if isinstance(space, spaces.Dict) and has_mask:
            rest = _unmasked(space.spaces)
            space = spaces.Dict(rest) if isinstance(rest, dict) else rest
        self._given, self._is_box = space, isinstance(space, spaces.Box)
        flat = space if self._is_box else spaces.flatten_space(space)
        if not isinstance(flat, spaces.Box):
            raise LoadError(f"observations must have a fixed size, and {space!r:.80} has none")
        self.space = flat
        self.is_plain = self._is_box and not has_mask

    def read(
        self, observations: Iterable[Any], masks: Iterable[Array | None] = ()
    ) -> ObservationBatch:
        """Encode a batch. `masks` are for a game that gives its action masks in its infos."""
        seen = list(observations)
        if isinstance(seen[0], Mapping) and _MASK in seen[0]:  # Not every game declares it.
            masks, seen = [each[_MASK] for each in seen], list(map(_unmasked, seen))
        if not self._is_box:
            seen = [spaces.flatten(self._given, each) for each in seen]
        masks = list(masks)
        known = next((mask for mask in masks if mask is not None), None)
        if known is None:
            return ObservationBatch(np.array(seen))
        filled = [np.ones_like(known) if mask is None else mask for mask in masks]
        return ObservationBatch(np.array(seen), np.array(filled, bool))


class Agent:
    """A policy that acts in an environment.

    Give it the `params` and `policy` of its trial, and load the trial's weights into `model`.
    """

    policies: ClassVar[Mapping[str, PolicyBuilder]] = POLICIES

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        params: Mapping[str, Any] | None = None,
        policy: PolicySource = "mlp",
        *,
        device: str = "cpu",
        seed: int | None = None,
    ) -> None:
        self.senses, self.head = ObservationEncoder(observation_space), self._head_for(action_space)
        self.device, self._luck = torch.device(device), np.random.default_rng(seed)
        space, params = self.senses.space, params or {}
        if isinstance(policy, str) and policy in self.policies:
            model = self.policies[policy](space, self.head.outputs, params)
        else:
            model = (resolve(policy) if isinstance(policy, str) else policy)(
                params, space, action_space
            )
        if not isinstance(model, nn.Module):
            raise TypeError(f"the policy function returned {model!r:.60}, not an nn.Module")
        self.model: nn.Module = model.to(device).eval()
        self._check_outputs()

    def _head_for(self, space: Space[Any]) -> Head:
        return head_for(space)

    def _outputs(self, observations: torch.Tensor) -> torch.Tensor:
        model = self.model
        return model.act(observations) if isinstance(model, Mlp) else model(observations)[0]

    def _check_outputs(self) -> None:
        with torch.no_grad():
            given = self.model(self.tensor(np.zeros((3, *self.senses.space.shape))))
        parts = given if isinstance(given, tuple | list) else [given]
        shapes = [list(getattr(part, "shape", ())) for part in parts]
        if shapes not in ([[3, self.head.outputs], [3]], [[3, self.head.outputs], [3, 1]]):
            raise ValueError(
                f"for 3 observations, a policy returns its actions' outputs and the values, of the "
                f"shapes [3, {self.head.outputs}] and [3]; got {' and '.join(map(str, shapes))}"
            )

    def act(self, observation: Any, mask: Array | None = None, *, greedy: bool = False) -> Any:
        """Return the action for one observation, as the environment gives it.

        `greedy` takes the likeliest action.
        """
        outputs = self.outputs(self.senses.read([observation], [mask]))
        return self.head.decode(self.head.draw(outputs, None if greedy else self._luck))[0]

    def tensor(self, array: Array) -> torch.Tensor:
        return upload(torch.from_numpy(array), self.device).float()

    # `sight` and `luck` are released argument names.

    def outputs(self, sight: ObservationBatch) -> Array:
        with torch.inference_mode():
            outputs: Array = self._outputs(self.tensor(sight.observations)).cpu().numpy()
        return outputs if sight.legal is None else np.where(sight.legal, outputs, ILLEGAL)

    def actions(
        self, sight: ObservationBatch, luck: np.random.Generator, blunders: float = 0
    ) -> Array:
        """Return a batch of actions.

        `blunders` is the share of them that ignore the policy and are merely legal.
        """
        outputs = self.outputs(sight)
        if blunders:
            is_blind = luck.random((len(outputs), 1)) < blunders
            outputs = np.where(is_blind & (outputs != ILLEGAL), 0, outputs)
        return self.head.decode(self.head.draw(outputs, luck))
