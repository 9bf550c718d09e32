"""Decides which of an experiment's checkpoints are kept, and which may be deleted."""

from collections.abc import Container, Iterable

from rungway.common.protocol import Checkpoint
from rungway.common.terminal import byte_size
from rungway.service.store.rows import DonorRow, ExperimentRow, TrialRow
from rungway.service.store.writer import StoreWriter
from rungway.spec.experiment import Spec

_FILLING = "checkpoints may fill the disk: "
_TRIALS_AHEAD = 20  # if their number is not known
_IN_FLIGHT = 2  # A checkpoint is deleted only after the next one is written.


class Retention:
    def __init__(self, writer: StoreWriter, row: ExperimentRow, spec: Spec) -> None:
        self.obsolete: list[str] = []
        """The checkpoints to delete once the transaction has committed."""
        self._writer = writer
        self._row, self._experiment = row, row.id
        self._spec = spec
        self.is_shared = spec.is_population
        """Whether several trials may need one checkpoint."""
        self._released: set[str] = set()
        self._donors = {(each.trial, each.step): each for each in writer.donors(row.id)}

    def release(self, names: Iterable[str]) -> None:
        """Note that one trial no longer needs these checkpoints. In a population, another may."""
        self._released.update(names)

    def flush(self) -> None:
        """Move the released checkpoints that nothing else needs to `obsolete`."""
        if self._released and self.is_shared:
            self._released -= self._writer.checkpoint_names(self._experiment, self._released)
        self.obsolete += self._released
        self._released = set()

    def donor_checkpoint(self, trial: int, step: int) -> str:
        return self._donors[trial, step].checkpoint

    def keep_donors(self, wanted: set[tuple[int, int]]) -> None:
        """Keep exactly the `wanted` donors' checkpoints.

        Call it after every event, as a trial must become a donor while it still holds that step.
        """
        for trial, step in sorted(wanted - self._donors.keys()):
            holder = self._writer.trial(self._experiment, trial)
            assert holder.checkpoint and holder.checkpoint_step == step
            self._donors[trial, step] = DonorRow(self._experiment, trial, step, holder.checkpoint)
            self._writer.add(self._donors[trial, step])
        for spent in self._donors.keys() - wanted:
            row = self._donors.pop(spent)
            self._writer.remove(row)
            self.release([row.checkpoint])

    def enforce_size_limit(self, members: Container[int]) -> None:
        """Bring the checkpoints within `checkpoint_bytes`, as far as idle trials allow.

        A population's `members` keep theirs, or they could not go on if the search is extended.
        """
        if not (limit := self._spec.limits.checkpoint_bytes):
            return
        excess = self._writer.checkpoint_bytes(self._experiment) - limit
        if excess <= 0:
            return
        for trial in self.spare_holders():
            excess -= 0 if trial.number in members else self.strip(trial)
            if excess <= 0:
                return

    def watch_the_disk(self, saved: Checkpoint, opened: int) -> None:
        """Warn if the trials that are still to come would fill the storage's disk."""
        limits, free = self._spec.limits, saved.get("free_bytes")
        if free is None or any(warning.startswith(_FILLING) for warning in self._row.warnings):
            return
        # A population's clones are not counted by limits.trials.
        is_known = limits.trials and not self._spec.is_population
        to_come = max((limits.trials or 0) - opened, 0) if is_known else _TRIALS_AHEAD
        needed: float = saved["size"] * (to_come * (1 + self._spec.keep_best) + _IN_FLIGHT)
        if needed > free and limits.checkpoint_bytes:
            room = limits.checkpoint_bytes - self._writer.checkpoint_bytes(self._experiment)
            needed = min(needed, max(room, 0) + saved["size"] * _IN_FLIGHT)
        if needed > free:
            self._row.warn(
                f"{_FILLING}each takes {byte_size(saved['size'])}, and {byte_size(free)} is "
                "free. `rungway extend --checkpoint-bytes SIZE` keeps only the most useful ones, "
                "and `rungway storage --free` makes room"
            )

    def spare_holders(self) -> list[TrialRow]:
        """List the idle trials that do not lead, and that have checkpoints."""
        return self._writer.spare_checkpoint_holders(self._row)

    def strip(self, trial: TrialRow) -> int:
        """Take a trial's checkpoints away, and return how many bytes that frees."""
        self.release(trial.checkpoints)
        freed = trial.checkpoint_bytes
        trial.checkpoint = trial.checkpoint_step = None
        trial.best_checkpoint = trial.best_checkpoint_step = None
        trial.checkpoint_size = trial.best_checkpoint_size = 0
        trial.is_stripped = True
        self._writer.save(trial)
        return freed
