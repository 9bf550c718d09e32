"""The interfaces that a training function uses: its trial, and its opponents in a league."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsFloat, TypeVar

_Data = TypeVar("_Data")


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

    def note(self, values: Mapping[str, Any] | None = None, /, **notes: Any) -> None:  # noqa: B027
        """Store any JSON values with the trial, by name or as a dict. They are never ranked."""

    def data(self, load: Callable[[dict[str, Any]], _Data], /) -> _Data:
        """Return `load(params)` under `data_seed`, from one copy that a node's workers share.

        The result is cached if it is made of arrays, tensor data sets and data sets that are
        `cacheable`.
        """
        return load(self.params)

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
