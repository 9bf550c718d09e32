"""Decides what becomes of a trial that ran out of a GPU's memory."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from rungway.common.protocol import Ending
from rungway.service.engine.attempt import OpenAttempt
from rungway.service.engine.workers import WorkerRegistry, WorkerState
from rungway.service.store.rows import WorkerRow

MOST_RETRIES = 3
_SMALLER = "lower the batch size or the model's size, or rule such values out with `forbid`"


@dataclass
class _Retries:
    by_step: Counter[int] = field(default_factory=Counter)  # at which its job would start again
    devices: set[tuple[str, int]] = field(default_factory=set)


class MemoryRetries:
    """Retries the trials that a neighbour left no room, on other GPUs if it can.

    It is not stored, so a restart of the service gives a trial its retries again.
    """

    def __init__(self, experiment: str, workers: WorkerRegistry) -> None:
        self._experiment = experiment
        self._workers = workers
        self._retries: dict[int, _Retries] = {}

    def judge(self, attempt: OpenAttempt, worker: WorkerRow, gpus: float, ending: Ending) -> Ending:
        """Return an interruption if the trial is to be tried again, and else its failure.

        `gpus` is what the rank that trains holds. The failure keeps `out_of_memory` only if the
        trial itself is too large.
        """
        facts, state = ending["out_of_memory"], self._workers.require(worker.id)
        has_neighbour = facts.get("has_neighbour", 0 < gpus < 1 and self._may_share(state))
        if facts.get("is_over_share") or not has_neighbour:
            return _explained(ending, _advice(gpus, facts.get("share_bytes")))
        self._workers.mark_crowded(state.devices)
        retries = self._retries.setdefault(attempt.trial.number, _Retries())
        retries.by_step[attempt.trial.saved_step] += 1
        retries.devices |= state.devices
        judged = ending.copy()
        del judged["out_of_memory"]
        if retries.by_step[attempt.trial.saved_step] > MOST_RETRIES:
            return _explained(
                judged,
                f"it ran out of GPU memory {MOST_RETRIES + 1} times beside another process; stop "
                "that one (nvidia-smi lists them), or raise resources.gpus",
            )
        judged["outcome"] = "interrupted"
        judged["warnings"] = [
            *ending.get("warnings", ()),
            "a trial ran out of GPU memory beside another process, and was tried again",
        ]
        return judged

    def _may_share(self, worker: WorkerState) -> bool:
        others = (other for other in self._workers.all() if other is not worker)
        return not worker.devices or any(other.devices & worker.devices for other in others)

    def suits(self, trial: int, worker: str) -> bool:
        """Return False if the trial had no room on this worker's GPU, and another may have it."""
        if trial not in self._retries:
            return True
        crowded, own = self._retries[trial].devices, self._workers.find(worker)
        if own is None or not own.devices & crowded:
            return True
        return not any(
            other.setting == own.setting and not (other.retiring or other.devices & crowded)
            for other in self._workers.of_experiment(self._experiment)
        )

    def is_held_back(self, trial: int, is_busy: Callable[[str], bool]) -> bool:
        """Return whether a waiting trial suits none of the workers that could take it now."""
        return trial in self._retries and not any(
            each.ready and not (each.retiring or is_busy(each.id)) and self.suits(trial, each.id)
            for each in self._workers.of_experiment(self._experiment)
        )


def _advice(gpus: float, share_bytes: int | None) -> str:
    size = f" ({share_bytes / 2**30:.3g} GiB)" if share_bytes else ""
    if 0 < gpus < 1:
        return f"it does not fit in {gpus:g} of a GPU{size}; raise resources.gpus, {_SMALLER}"
    return f"it does not fit in a GPU{size}; split it over more resources.ranks, {_SMALLER}"


def _explained(ending: Ending, explanation: str) -> Ending:
    # A reason is cut at its end, and torch's own message is long.
    cause = ending.get("reason") or ending.get("error", "").strip().rpartition("\n")[2]
    error = f"{ending.get('error', '').rstrip()}\n{explanation}"
    return ending | {"reason": f"{explanation}. {cause}".strip(), "error": error}
