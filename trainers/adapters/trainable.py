"""Runs a Ray Tune trainable, which is a function that reports, or a class that steps.

Stored experiments have pickled these classes, so their names and their fields must stay.
"""

import contextlib
import inspect
import json
import math
import numbers
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from rungway.common.adapted import BEST, ITERATION, LATEST
from rungway.trainers.kinds.function import RunningTrial
from rungway.wire import Params

_DICT_FILE = "dict_checkpoint.pkl"


class Checkpoint:
    """A folder of files that a trainable has saved."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)

    def __repr__(self) -> str:
        return f"Checkpoint(path={self.path})"

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        return cls(os.path.abspath(path))

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        yield self.path

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        return os.fspath(shutil.copytree(self.path, path or tempfile.mkdtemp(), dirs_exist_ok=True))


class Trainable:
    """The base of a class that trains in steps, and that may save and load itself."""

    config: dict[str, Any]
    iteration = 0

    def setup(self, config: dict[str, Any]) -> None:
        """Prepare the training."""

    def step(self) -> Mapping[str, Any]:
        """Train for one iteration, and return its metrics."""
        raise NotImplementedError("a Trainable needs a method `step`")

    def save_checkpoint(self, checkpoint_dir: str) -> Any:
        """Write files into the folder, or return a dict."""

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Restore from the folder, or from the dict."""

    def cleanup(self) -> None:
        """Release what `setup` has taken."""

    @property
    def training_iteration(self) -> int:
        return self.iteration

    @property
    def trial_id(self) -> str:
        return current().get_trial_id()

    @property
    def logdir(self) -> str:
        return current().get_trial_dir()


@dataclass
class Adapter:
    """A trainable, with what its `Tuner` was given for it."""

    __wrapped__: Any
    configure: Callable[[Params, int], dict[str, Any]]
    """Builds the `config` from a trial's parameters and its seed."""
    name: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    stop: Callable[[str, Mapping[str, Any]], bool] | None = None
    score: tuple[str, str] | None = None
    """The metric and the mode by which the best checkpoint is kept."""
    checkpoint_frequency: int = 0

    def __call__(self, running: RunningTrial) -> None:
        global _session
        _session = session = Session(self, running)
        try:
            config = self.configure(running.params, running.seed)
            with _in_place_of_ray(session), contextlib.suppress(_Done):
                (session.run_class if inspect.isclass(self.__wrapped__) else session.run)(config)
                running.withdraw_step()
        finally:
            _session = None


class _Done(BaseException):
    """Takes a trainable out of its loop at its last iteration."""


class Session:
    """One job of a trainable. Each report is one step."""

    def __init__(self, adapter: Adapter, running: RunningTrial) -> None:
        self._adapter, self._running, self._steps = adapter, running, running.steps()
        self._step = next(self._steps)
        self._folder = running.checkpoint_dir
        self._iteration = 0  # the reports that the trainable believes itself to have made
        # Code that saves but never loads would start afresh, in the place of a trained model.
        running.hooks.is_resumable = False

    def get_trial_id(self) -> str:
        return f"{self._running.experiment}-{self._running.number}"

    get_trial_name = get_trial_id

    def get_experiment_name(self) -> str:
        return self._adapter.name

    def get_trial_dir(self) -> str:
        return os.getcwd()

    def _record(self, name: str) -> dict[str, Any] | None:
        path = self._folder / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint to go on from. The iterations after it are trained again."""
        self._running.hooks.is_resumable = True
        if (record := self._record(LATEST)) is None:
            return None
        self._iteration = self._iteration or record[ITERATION]
        # A copy, as the trainable may read it after its next report has replaced the original.
        copy = Path(self._running.cleanup.enter_context(tempfile.TemporaryDirectory()), LATEST)
        return Checkpoint(shutil.copytree(self._folder / LATEST, copy))

    def run(self, config: dict[str, Any]) -> None:
        returned = self._adapter.__wrapped__(config, **self._adapter.arguments)
        for result in returned if inspect.isgenerator(returned) else [returned]:
            if isinstance(result, Mapping):
                self.report(result)
            elif isinstance(result, numbers.Real):
                self.report({"_metric": result})
            elif result is not None:
                raise TypeError(f"a trainable returns a dict, a number or None, not {result!r:.60}")

    def run_class(self, config: dict[str, Any]) -> None:
        trainable = self._adapter.__wrapped__.__new__(self._adapter.__wrapped__)
        trainable.config = config
        trainable.setup(config, **self._adapter.arguments)
        saves = type(trainable).save_checkpoint is not Trainable.save_checkpoint
        frequency = self._adapter.checkpoint_frequency

        def save_into(folder: Path) -> None:
            folder.mkdir()
            if isinstance(state := trainable.save_checkpoint(str(folder)), dict):
                (folder / _DICT_FILE).write_bytes(pickle.dumps(state))

        try:
            if saves and (saved := self.checkpoint()):
                state = Path(saved.path, _DICT_FILE)
                loaded = pickle.loads(state.read_bytes()) if state.exists() else saved.path
                trainable.load_checkpoint(loaded)
            while True:
                trainable.iteration = self._iteration
                result = trainable.step()
                trainable.iteration += 1
                if saves:
                    self._running.hooks.before_saving = partial(self._keep, save_into, result)
                is_due = saves and frequency and trainable.iteration % frequency == 0
                self._report(result, save_into if is_due else None, save_into if saves else None)
        finally:
            self._running.hooks.before_saving = lambda: None
            trainable.cleanup()

    def report(self, metrics: Mapping[str, Any], checkpoint: Checkpoint | None = None) -> None:
        if not isinstance(metrics, Mapping):
            raise TypeError('report takes a dict, as in tune.report({"loss": 0.3})')

        def copy_into(folder: Path) -> None:
            assert checkpoint
            shutil.copytree(checkpoint.path, folder)

        self._report(metrics, copy_into if checkpoint else None)

    def _report(
        self,
        result: Mapping[str, Any],
        save: Callable[[Path], None] | None,
        save_at_the_end: Callable[[Path], None] | None = None,
    ) -> None:
        running, stop = self._running, self._adapter.stop
        self._iteration += 1
        if self._iteration < self._step:
            return
        flat = dict(_flattened(result)) | {ITERATION: self._iteration}
        is_last = self._step == running.max_steps or bool(result.get("done"))
        is_last = is_last or bool(stop and stop(self.get_trial_id(), {**result, **flat}))
        if save := save or (save_at_the_end if is_last else None):
            self._keep(save, result)
        with contextlib.suppress(TypeError, ValueError):  # Only the numbers must be kept.
            running.note({k: v for k, v in result.items() if not isinstance(v, float)})
        running.report(_numbers(flat))
        if is_last:
            raise _Done
        self._step = next(self._steps)

    def _keep(self, save: Callable[[Path], None], result: Mapping[str, Any]) -> None:
        """Replace the latest checkpoint, and the best one if this is better."""
        if (self._record(LATEST) or {}).get(ITERATION) == self._iteration:
            return
        record = _numbers(dict(_flattened(result))) | {ITERATION: self._iteration}
        former, best = self._record(LATEST), self._record(BEST)
        # Unless there is a record of its own, the best is the latest.
        is_best = self._is_better(record, best or former)
        if is_best:
            self._remove(BEST)
        if former and not (is_best or best):
            for suffix in ("", ".json"):
                (self._folder / f"{LATEST}{suffix}").rename(self._folder / f"{BEST}{suffix}")
        self._remove(LATEST)
        save(self._folder / LATEST)
        (self._folder / f"{LATEST}.json").write_text(json.dumps(record))

    def _is_better(self, record: Mapping[str, float], other: Mapping[str, float] | None) -> bool:
        if not (self._adapter.score and other):
            return True
        name, mode = self._adapter.score
        value, known = (each.get(name, math.nan) for each in (record, other))
        return math.isnan(known) or (value > known if mode == "max" else value < known)

    def _remove(self, name: str) -> None:
        shutil.rmtree(self._folder / name, ignore_errors=True)
        (self._folder / f"{name}.json").unlink(missing_ok=True)


_session: Session | None = None


@contextlib.contextmanager
def _in_place_of_ray(session: Session) -> Iterator[None]:
    """Take the calls that Ray's own callbacks, or older code's `train.report`, make to Ray."""
    both = {"report": session.report, "get_checkpoint": session.checkpoint}
    replaced = {"ray.tune": both | {"get_context": current}, "ray.train": both}
    with contextlib.ExitStack() as undo:
        for module in filter(None, map(sys.modules.get, replaced)):
            for name, function in replaced[module.__name__].items():
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, function)
        yield


def current() -> Session:
    if _session is None:
        raise RuntimeError("this works only inside a trainable that a Tuner runs")
    return _session


def _flattened(result: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in result.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _numbers(flat: Mapping[str, Any]) -> dict[str, float]:
    """Keep the values that are one number, as a scalar tensor is."""
    return {
        name: float(value)
        for name, value in flat.items()
        if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    }
