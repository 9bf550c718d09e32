"""The interfaces that a training function uses: its trial, its trainer, and its opponents."""

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsFloat, TypedDict, TypeVar, Unpack

_Data = TypeVar("_Data")
_Model = TypeVar("_Model")


class Opponent(ABC):
    """A frozen snapshot of a league's member."""

    number: int
    """The number of its trial."""
    step: int
    params: dict[str, Any]
    share: float
    """The chance that `Trial.opponent` picks it."""

    @abstractmethod
    def load(self, /, **objects: object) -> None:
        """Load its state into these objects, named as in `track`: `load(model=network)`."""

    @property
    @abstractmethod
    def checkpoint_dir(self) -> Path:
        """The folder with its files. Do not write to it."""


class TrainerSettings(TypedDict, total=False):
    """The optional keywords of `parallelize`. They mean what they do in the supervised recipe."""

    clip_norm: float | None
    precision: str
    channels_last: bool
    fused_optimizer: bool
    compile: bool
    cudnn_benchmark: bool | None


class Trainer(ABC):
    """Trains a model under any layout. All ranks make the same calls, with the same batches.

    A dict is given to the model as keyword arguments. Of a tuple, the first item is the input.
    """

    optimizer: Any
    """The torch optimizer, to build a schedule on."""

    @abstractmethod
    def step(self, batch: Any) -> Any:
        """Make one update, and return the whole batch's loss as a tensor."""

    @abstractmethod
    def evaluate(self, batches: Iterable[Any]) -> float:
        """Return the mean loss over all of these batches, in evaluation mode."""

    @abstractmethod
    def predict(self, batch: Any) -> Any:
        """Return the model's outputs for the whole batch, in evaluation mode."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return on rank 0 a copy of the whole state, with the keys `model` and `optimizer`."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned under any layout. Only rank 0 needs to have it."""


class Trial(ABC):
    """One configuration under training. Rungway makes it and passes it to your function."""

    params: dict[str, Any]
    """The sampled parameters. One whose `when` does not hold is absent."""
    number: int
    """The trial's number within its experiment, from 0."""
    seed: int
    """What the global random generators were seeded with."""
    data_seed: int
    """A seed that all trials of the experiment share, for splitting data."""
    max_steps: int
    device: str
    """`cuda` when the spec asks for GPUs, else `cpu`."""
    rank: int = 0
    world_size: int = 1

    @abstractmethod
    def track(self, /, **objects: object) -> None:
        """Save these objects with every checkpoint, and restore them now if the trial resumes.

        Each needs `state_dict` and `load_state_dict`, or is a scikit-learn estimator, a random
        generator of Python, NumPy or torch, or a dict of numbers and text.
        """

    @abstractmethod
    def steps(self) -> Iterator[int]:
        """Yield 1, 2, ... up to `max_steps`, starting after the restored step.

        A pause or a stop unwinds the function with a `BaseException`, so code after the loop
        runs only when the trial completes.
        """

    @abstractmethod
    def report(
        self, values: Mapping[str, SupportsFloat] | None = None, /, **metrics: SupportsFloat
    ) -> None:
        """Record metrics for the current step, by name or as a dict. Those of a step merge."""

    def parallelize(
        self,
        model: Any,
        *,
        optimizer: Callable[[Any], Any],
        loss: Callable[[Any, Any], Any],
        weights: str | os.PathLike[str] | None = None,
        **settings: Unpack[TrainerSettings],
    ) -> Trainer:
        """Return a trainer that splits a torch model as the spec's `parallel` says, and track it.

        `optimizer` builds one from a list of weights. `loss` takes the model's outputs and the
        batch, and returns a mean, or a sum and a count. Call this once, before `steps`.
        """
        trainer: Trainer = importlib.import_module("rungway.parallel").parallelize(
            model, optimizer=optimizer, loss=loss, weights=weights, device=self.device, **settings
        )
        self.track(model=model, optimizer=trainer.optimizer)
        return trainer

    def note(self, values: Mapping[str, Any] | None = None, /, **notes: Any) -> None:  # noqa: B027
        """Store any JSON values with the trial, by name or as a dict. They are never ranked."""

    def data(self, load: Callable[[dict[str, Any]], _Data], /) -> _Data:
        """Return `load(params)` under `data_seed`, from one copy that a node's workers share.

        The result is cached if it is made of arrays, tensor data sets and data sets that are
        `cacheable`.
        """
        return load(self.params)

    def base_model(self, load: Callable[..., _Model], /, *args: Any, **kwargs: Any) -> _Model:
        """Return the torch model that `load(*args, **kwargs)` gives, loaded once for all trials.

        Each trial gets the model as it was loaded, whatever earlier trials did to theirs. On one
        rank it is on `device`.
        """
        return load(*args, **kwargs)

    @property
    def opponents(self) -> Sequence[Opponent]:
        """The opponents that a league chose for this interval. Read this again in each step."""
        return ()

    def opponent(self) -> Opponent | None:
        """Draw one of `opponents` by its share.

        None means that there is none yet: play yourself.
        """
        return None

    def report_match(
        self, opponent: Opponent, /, *, wins: int = 0, draws: int = 0, losses: int = 0
    ) -> None:
        """Record games against an opponent. They count for the snapshot that ends this interval."""
        raise ValueError("only the league scheduler takes matches")

    @property
    @abstractmethod
    def checkpoint_dir(self) -> Path:
        """A private folder whose files are saved with every checkpoint, and are back on resume."""
