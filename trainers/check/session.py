"""Running a check's jobs, in this process or in a new one as another worker would."""

import contextlib
import copy
import dataclasses
import gc
import math
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from rungway.common.processes import describe_exit
from rungway.common.protocol import Job
from rungway.common.storage import Storage, open_storage
from rungway.trainers.check.recording import CommandRecording, Recording, RunLength, WatchedTrial
from rungway.trainers.checkpoints import devices
from rungway.trainers.checkpoints.store import Checkpoints
from rungway.trainers.common.errors import LoadError
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.data.cache import DataCache
from rungway.trainers.data.cache_folder import CacheFolder
from rungway.trainers.gang import rendezvous
from rungway.trainers.inputs.steps import PreparedInputs
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.command import CommandRunner
from rungway.trainers.kinds.factory import load_function
from rungway.trainers.kinds.function import FunctionRunner, RunningTrial
from rungway.trainers.kinds.loading import describe
from rungway.trainers.process import gpu
from rungway.trainers.process.environment import require_secrets, trial_environment
from rungway.trainers.process.global_state import ProcessState
from rungway.trainers.process.import_path import add_packages, add_to_import_path
from rungway.trainers.process.leftovers import Leftovers
from rungway.trainers.process.workspace import Workspace
from rungway.wire import LayoutRanking


class SplittableRecipe(Protocol):
    """The trainer of a kind of recipe that takes layouts."""

    def rank_layouts(self, trial: RunningTrial, ranks: int) -> LayoutRanking: ...

    def describe_layout(self, trial: RunningTrial, ranks: int) -> Iterator[str]: ...


class CheckFailed(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class CheckTarget:
    spec: dict[str, Any]
    code: bytes | None
    source: Path | None
    """The folder that the code came from. Modules are imported there, so breakpoints are hit."""


class CheckSession:
    """The loaded code and the temporary storage that all jobs of one check share."""

    def __init__(self, project: CheckTarget, shared: Path) -> None:
        self.spec = spec = WorkerSpec.of(project.spec)
        self.checkpoints = Checkpoints(storage := open_storage(str(shared)), "check")
        self._project, self._shared, self._started_in = project, shared, os.getcwd()
        self._scratch = Path(tempfile.mkdtemp(dir=shared))
        self._workspace = Workspace(self._scratch, project.code, spec.inputs, shared)
        self._workspace.reset()
        add_packages(spec.packages)
        self._data = DataCache(CacheFolder(shared / "data"), "check")
        self._inputs = PreparedInputs(spec, storage, "check", self._workspace, self._data)
        self._inputs.link_fixed()
        add_to_import_path(project.source or self._workspace.folder)
        self._attempts = 0
        self._function: Callable[[RunningTrial], object] | None = None
        if not spec.trial.command:
            # A check trains in one process, whatever the layout.
            self._function = load_function(dataclasses.replace(spec, parallel=None), self._data)
        self._workspace.keep()
        self._leftovers, self._process = Leftovers(), ProcessState()

    def train(self, job: Job, length: RunLength, in_new_process: bool = False) -> Recording:
        self._attempts += 1
        job = copy.deepcopy(job) | {"attempt": self._attempts}
        is_function = self._function is not None  # A command gets a new process in any case.
        return (self._train_elsewhere if in_new_process and is_function else self.train_here)(
            job, length
        )

    def train_here(self, job: Job, length: RunLength) -> Recording:
        self._inputs.link_variants(job["params"])
        recording = Recording()
        if not (self._function or self.spec.trial.resumable):
            (recording := CommandRecording()).follow(job, length)
        context = self._context(recording, Profiles())
        with self._workspace.for_trial(job["trial"]), self._process.restored():
            if self._function:
                trial = WatchedTrial(context, job, recording, length)
                FunctionRunner(context, self._function).drive(trial)
            else:
                stop_step = length.pause_step or length.last_step or job["stop_step"]
                (runner := CommandRunner(context)).run(job | {"stop_step": stop_step})
                recording.ranks_untrained = runner.ranks_untrained
            self._leftovers.finish_trackers()
        if leftover := self._leftovers.clear():
            recording.warnings.append(
                f"each job will cost its worker, as the trial leaves {leftover}"
            )
        return recording

    def _train_elsewhere(self, job: Job, length: RunLength) -> Recording:
        if devices.is_in_use():  # The new process needs the memory that this one has cached.
            gc.collect()
            sys.modules["torch"].cuda.empty_cache()
        exchange = self._scratch / "exchange.pkl"
        exchange.write_bytes(pickle.dumps((self._project, self._shared, job, length)))
        command = [sys.executable, "-P", "-u", "-m", __name__, str(exchange)]
        if code := subprocess.run(command, cwd=self._started_in).returncode:
            raise CheckFailed(f"In a new process, the trial {describe_exit(code)}.")
        recording: Recording = pickle.loads(exchange.read_bytes())
        return recording

    def _context(self, recording: Recording, profiles: Profiles) -> Context:
        parts = (self.spec, self.checkpoints, recording, self._scratch, self._data)
        return Context(*parts, profiles=profiles, workspace=self._workspace)

    def split_recipe(self, job: Job, profiles: Profiles) -> tuple[SplittableRecipe, RunningTrial]:
        self._inputs.link_variants(job["params"])
        recipe: Any = load_function(self.spec, self._data)
        return recipe, RunningTrial(self._context(Recording(), profiles), job)

    def rank_for_function(self, job: Job, profiles: Profiles) -> LayoutRanking:
        """Run the function up to its trainer's first batch, and rank the layouts for that."""
        from rungway.trainers.check.layouts import RankingTrial

        assert self._function
        self._inputs.link_variants(job["params"])
        self.form_single_rank_gang()
        context = self._context(recording := Recording(), profiles)
        trial = RankingTrial(context, job | {"stop_step": 1})
        with self._workspace.for_trial(job["trial"]):
            FunctionRunner(context, self._function).drive(trial)
        if trial.ranking is None:
            raise CheckFailed(recording.ending.get("reason", "no trainer got a batch in step 1"))
        return trial.ranking

    def form_single_rank_gang(self) -> None:
        """Set this process up as a gang of one, if the trial's code expects several ranks."""
        kind = self.spec.trial.recipe_kind
        if self.spec.resources.ranks > 1 and not (kind and kind.takes_layouts):
            rendezvous.form_single_rank_gang(joins=not self.spec.trial.command)


@contextlib.contextmanager
def opened(project: CheckTarget) -> Iterator[CheckSession]:
    """Yield a session for a check. It takes over this process's environment."""
    spec = WorkerSpec.of(project.spec)
    env, started_in = trial_environment(spec, os.environ), os.getcwd()
    env["CUDA_VISIBLE_DEVICES"] = _first_devices(math.ceil(spec.resources.gpus))
    kept = {name: value for name, value in os.environ.items() if name.startswith(("TERM", "PY"))}
    os.environ.clear()
    os.environ.update(kept | env)
    del sys.argv[1:]  # As on a worker, the user's code finds no arguments.
    with tempfile.TemporaryDirectory(prefix="rungway-check-") as scratch:
        try:
            require_secrets(spec)
            gpu.claim(spec.resources.gpus, Path(scratch), ranks=1)
            session = CheckSession(project, Path(scratch))
        except (Exception, SystemExit) as error:
            raise CheckFailed(f"The trial's code could not be loaded:\n{describe(error)}") from None
        try:
            yield session
        except LoadError as error:
            raise CheckFailed(str(error)) from None
        finally:
            os.chdir(started_in)


def _first_devices(count: int) -> str:
    """Return as many of the visible GPUs as one rank would be given."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    return ",".join(visible.split(",")[:count])


def rank_layouts(project: CheckTarget, job: Job, storage: Storage | None) -> LayoutRanking:
    """Rank the layouts for `rungway plan`. What the user's code prints goes to stderr."""
    with contextlib.redirect_stdout(sys.stderr), opened(project) as session:
        if not session.spec.trial.recipe:
            return session.rank_for_function(job, Profiles(storage))
        recipe, trial = session.split_recipe(job, Profiles(storage))
        try:
            return recipe.rank_layouts(trial, session.spec.resources.ranks)
        except (Exception, SystemExit) as error:
            raise CheckFailed(describe(error).strip()) from None


if __name__ == "__main__":
    _exchange = Path(sys.argv.pop())
    _project, _shared, _job, _length = pickle.loads(_exchange.read_bytes())
    _session = CheckSession(_project, _shared)
    _session.form_single_rank_gang()
    _exchange.write_bytes(pickle.dumps(_session.train_here(_job, _length)))
    os._exit(0)  # A thread that the trial left running must not keep this process alive.
