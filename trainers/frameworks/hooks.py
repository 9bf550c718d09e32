"""What a framework's callback needs of a running trial, beyond the public `Trial`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from rungway.trainers.checkpoints.attributes import Attributes
from rungway.trainers.checkpoints.files import TrialFiles
from rungway.trainers.checkpoints.validations import Validations
from rungway.trainers.common import randomness
from rungway.trainers.common.errors import StartOver
from rungway.trainers.common.messages import Messages
from rungway.trainers.gang.rank_group import RankGroup
from rungway.trial import Trial
from rungway.wire import Metrics, to_value


@dataclass
class Hooks:
    """The defaults serve a `Trial` of the user's own, as in a unit test."""

    files: TrialFiles = field(default_factory=lambda: TrialFiles(Path.cwd(), None, ()))
    messages: Messages = field(default_factory=Messages)
    attributes: Attributes = field(default_factory=Attributes)
    validations: Validations = field(default_factory=Validations)
    rank_group: RankGroup = field(default_factory=RankGroup)
    is_resumed: bool = False
    is_population: bool = False
    planned_steps: int = 0
    """`max_steps` as the search began, if it is known."""
    has_read_max_steps: bool = False
    last_attributes: bytes | None = None
    last_random: dict[str, Any] | None = None
    last_step: int | None = None
    """Where `rungway check` has the loop end, short of max_steps."""
    records_validations: bool = False
    """Whether the callback says which weights each value belongs to, in place of `report`."""
    is_resumable: bool = True
    before_saving: Callable[[], None] = lambda: None

    def record_validation(self, weights: bytes | None, metrics: Mapping[str, Any]) -> None:
        values: Metrics = {name: to_value(float(value)) for name, value in metrics.items()}
        self.validations.record(weights, values)

    def end_training(self) -> None:
        """Note the attributes and the generators, at the first call.

        If `max_steps` is raised, training goes on from here, and not from after the loop.
        """
        if self.last_random is None:
            self.last_attributes, self.last_random = self.attributes.changes(), randomness.capture()

    def growth(self, trial: Trial) -> Fraction:
        """Return the factor by which a framework's run must grow, for a step to keep its length.

        Code that has read `trial.max_steps` is taken to have sized the run itself.
        """
        is_sized = self.has_read_max_steps or not self.planned_steps
        return Fraction(1) if is_sized else Fraction(trial.max_steps, self.planned_steps)

    def never_resume(self, cause: str) -> None:
        """Have the trial train from step 1 in each job. `cause` names what cannot be saved."""
        if self.is_population:
            raise ValueError(f"{cause} cannot be saved, and a population must copy its members")
        self.is_resumable = False
        self.messages.warn(
            f"{cause} cannot be saved, so a trial that waited at a rung trains again from step 1. "
            "`scheduler: {name: asha, pause: false}` avoids that"
        )

    def start_over(self, cause: str) -> None:
        """Give up the checkpoint that this job began from, where the trial can do without."""
        if self.is_population or self.rank_group.size > 1:
            self.messages.warn(f"a resumed trial may differ from a straight one: {cause}")
        else:
            raise StartOver(f"a resumed trial had to train again from step 1: {cause}")

    def warn_of_idle_gpus(self, framework: str, trial: Trial) -> None:
        if (gpus := getattr(trial, "gpus", 0)) > 1 and trial.world_size > 1:
            self.messages.warn(
                f"{framework} uses one of each rank's {gpus:g} GPUs. Set `resources.gpus: 1`, and "
                "raise `resources.ranks`"
            )


def hooks_of(trial: Trial) -> Hooks:
    return getattr(trial, "hooks", None) or Hooks()
