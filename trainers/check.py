"""`rungway check`: train two steps straight, then again with a pause, and compare."""

import contextlib
import copy
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

from rungway.goals import Goals
from rungway.kinds import kind_of
from rungway.protocol import Action, Ending, Job, Report, Rival
from rungway.storage import Storage, open_storage
from rungway.trainers.checkpoints import Checkpoints
from rungway.trainers.data.cache import DataCache
from rungway.trainers.data.shelf import Shelf
from rungway.trainers.errors import LoadError
from rungway.trainers.gang import meeting
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.command import CommandRunner
from rungway.trainers.kinds.factory import load_function
from rungway.trainers.kinds.function import FunctionRunner, RunningTrial
from rungway.trainers.kinds.loading import describe
from rungway.trainers.profiles import Profiles
from rungway.trainers.tracking import handle_for
from rungway.trainers.worker.environment import require_secrets, trial_environment
from rungway.trainers.worker.workspace import Workspace
from rungway.usage import USAGE_METRICS, derived, measured
from rungway.wire import LayoutRanking, Metrics

if TYPE_CHECKING:
    from rungway.trainers.recipes.training import RecipeTrainer


class CheckFailed(Exception):
    pass


@dataclass
class _Recording:
    """Stands in for the service during one job."""

    order: Action | None = None
    metrics: dict[int, Metrics] = field(default_factory=dict)
    checkpoint: str | None = None
    has_matches: bool = False
    ending: Ending | None = None
    variables: dict[str, bytes] = field(default_factory=dict)  # as the second step began
    stateful: set[str] = field(default_factory=set)

    def report(self, report: Report) -> None:
        self.metrics[report["step"]] = self.metrics.get(report["step"], {}) | report["metrics"]
        self.has_matches |= "matches" in report
        if "checkpoint" in report:
            self.checkpoint = report["checkpoint"]["name"]

    def end(self, last: Report | None, ending: Ending, *, more: bool = True) -> Job | None:
        if last:
            self.report(last)
        self.ending = ending
        return None


class _WatchedTrial(RunningTrial):
    """Notes the training loop's variables when the second step begins."""

    def __init__(self, context: Context, job: Job, recording: _Recording, watched: int) -> None:
        super().__init__(context, job)
        self._recording = recording
        self._watched = watched

    def steps(self) -> Iterator[int]:
        caller = sys._getframe(1)
        for step in super().steps():
            if step == self._watched:
                self._note_variables(caller)
            yield step

    def _note_variables(self, frame: FrameType) -> None:
        for name, value in frame.f_locals.items():
            handle = handle_for(value)
            if handle and not isinstance(value, dict):
                self._recording.stateful.add(name)
            if handle or isinstance(value, int | float | list | dict) or hasattr(value, "shape"):
                self._recording.variables[name] = _digest(handle.get() if handle else value)


def _digest(value: Any) -> bytes:
    if isinstance(value, dict):
        return b"".join(repr(key).encode() + _digest(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return b"".join(map(_digest, value))
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense().double().numpy()
    if hasattr(value, "tobytes"):
        return b"%d" % hash(value.tobytes())
    return pickle.dumps(value) if isinstance(value, int | float | str | None) else b""


class _Check:
    def __init__(
        self, spec: dict[str, Any], job: Job, workspace: Workspace, scratch: Path, pause_at: int
    ) -> None:
        self._spec = spec
        self._job = job
        self._workspace = workspace
        self._scratch = scratch
        self._pause_at = pause_at
        self._checkpoints = Checkpoints(open_storage(str(scratch)), "check")
        self._attempts = 0
        self._data = DataCache(Shelf(scratch / "data"), "check")
        self._function: Callable[[RunningTrial], object] | None = None
        if "command" not in spec["trial"]:
            self._function = load_function(spec["trial"], self._data)

    def train(
        self, stop_step: int, checkpoint: str | None = None, is_opposed: bool = False
    ) -> _Recording:
        self._attempts += 1
        job = copy.deepcopy(self._job)
        job["attempt"], job["stop_step"] = self._attempts, stop_step
        job["checkpoint"], job["start_step"] = checkpoint, self._pause_at if checkpoint else 0
        if checkpoint and is_opposed:
            own = {"trial": job["trial"], "step": self._pause_at, "params": job["params"]}
            job["opponents"] = [cast(Rival, own | {"checkpoint": checkpoint, "share": 1.0})]
        recording = _Recording()
        context = Context(self._spec, self._checkpoints, recording, self._scratch, self._data)
        self._workspace.reset()
        if self._function:
            trial = _WatchedTrial(context, job, recording, watched=self._pause_at + 1)
            FunctionRunner(context, self._function).drive(trial)
        else:
            CommandRunner(context).run(job)
        assert recording.ending
        if recording.ending["outcome"] == "failed":
            cause = recording.ending["error"].strip().splitlines()[-1]
            raise CheckFailed(f"The {'resumed ' if checkpoint else ''}trial failed: {cause}")
        return recording

    def split_recipe(self, profiles: Profiles) -> tuple["RecipeTrainer", RunningTrial]:
        spec = self._spec
        recipe: Any = load_function(spec["trial"], self._data, spec.get("parallel"))
        context = Context(
            spec, self._checkpoints, _Recording(), self._scratch, self._data, profiles=profiles
        )
        return recipe, RunningTrial(context, self._job)

    def prepare_ranks(self, say: Callable[[str], None]) -> None:
        """A recipe's layout is tried on its model. Other code runs as a gang of one."""
        ranks, trial = self._spec["resources"]["ranks"], self._spec["trial"]
        if kind_of(trial) == "supervised" and (ranks > 1 or "parallel" in self._spec):
            recipe, first = self.split_recipe(Profiles())
            for line in recipe.describe_layout(first, ranks):
                say(line)
        elif ranks > 1:
            meeting.stand_alone(joins="command" not in trial)
        if ranks > 1:
            say(f"The rest of this check trains in one process, not on {ranks} ranks.")

    def verdict(self, say: Callable[[str], None]) -> str:
        first = self._pause_at
        second = min(first + 1, self._spec["max_steps"])
        straight = self.train(second)
        for step, metrics in straight.metrics.items():
            say(f"Step {step}: " + ", ".join(f"{name}={value}" for name, value in metrics.items()))
        assert straight.ending
        if "warning" in straight.ending:
            say(f"Warning: {straight.ending['warning']}")
        if straight.ending["outcome"] == "diverged":
            raise CheckFailed("The trial diverged, so nothing can be compared; try another `seed`.")
        self._check_goals(straight.metrics, say)
        if "command" in self._spec["trial"] and not self._spec["trial"]["resumable"]:
            return "The command runs. It is not `resumable`, so it is stopped rather than paused."
        if first + 1 not in straight.metrics:
            return "The trial runs. It ends before it could be paused."
        paused = self.train(first)
        if paused.checkpoint is None:
            unsaved = sorted(straight.stateful)
            raise CheckFailed(
                "The trial saves nothing, so each promotion would start it again from step 1. "
                + (f"Not saved: {', '.join(unsaved)}. " if unsaved else "")
                + "Use trial.track(...) or trial.checkpoint_dir."
            )
        if derived(self._spec):
            stop = min(2 * first, self._spec["max_steps"])
            if not self.train(stop, paused.checkpoint, is_opposed=True).has_matches:
                raise CheckFailed("Given an opponent, the trial never called trial.report_match.")
            say("It plays its own snapshot, and reports the matches.")
        resumed = self.train(second, paused.checkpoint)
        if kind_of(self._spec["trial"]) == "impala":
            return "The trial runs and resumes. Episodes begin anew then, so the numbers differ."
        return self._compare(straight, resumed, second, say)

    def _check_goals(self, steps: dict[int, Metrics], say: Callable[[str], None]) -> None:
        """The first rung needs the first objective. The other goals may come as late as the end."""
        spec, first = self._spec, self._pause_at
        supplied = {*measured(spec, USAGE_METRICS), *derived(spec)}
        seen = {name for metrics in steps.values() for name in metrics}
        early = [metrics for step, metrics in steps.items() if step <= first]
        by_rung = {name for metrics in early for name in metrics} if early else seen
        if spec["metric"] not in by_rung | supplied and spec["scheduler"]["name"] != "full":
            names = ", ".join(sorted(by_rung)) or "nothing"
            raise CheckFailed(
                f"By step {first} the trial reported {names}, but not {spec['metric']}."
            )
        if absent := ", ".join(n for n in Goals.of(spec).names if n not in seen | supplied):
            if spec["max_steps"] in steps:
                raise CheckFailed(f"The trial ended without reporting {absent}.")
            say(f"Warning: it has not yet reported {absent}, and fails if it ends without.")

    def _compare(
        self, straight: _Recording, resumed: _Recording, step: int, say: Callable[[str], None]
    ) -> str:
        metrics, variables = _differences(straight, resumed, step)
        noisy: set[str] = set()
        if metrics or variables:
            # What differs between two straight runs, such as a timing, is no fault of the pause.
            noisy, restless = _differences(straight, self.train(step), step)
            metrics, variables = metrics - noisy, variables - restless
        lost = variables if metrics else variables & straight.stateful
        if metrics or lost:
            lines = [
                f"At step {step}, {name} is {straight.metrics[step][name]} when trained straight, "
                f"but {resumed.metrics.get(step, {}).get(name)} after a pause."
                for name in sorted(metrics)
            ]
            if lost:
                lines.append(f"Not saved: {', '.join(sorted(lost))}.")
            where = "with trial.track" if self._function else "in RUNGWAY_CHECKPOINT_DIR"
            raise CheckFailed("\n".join([*lines, f"Save all that training changes {where}."]))
        if variables:
            say(
                f"Warning: a pause resets {', '.join(sorted(variables))}. If a report or an early "
                "stop depends on such a value, keep it in a dict, and pass that to trial.track."
            )
        if self._spec["metric"] in noisy:
            return "The trial runs, but two straight runs differ, so a resume cannot be compared."
        return "The trial runs, and gives the same numbers after a pause."


def _differences(one: _Recording, other: _Recording, step: int) -> tuple[set[str], set[str]]:
    theirs = other.metrics.get(step, {})
    metrics = {name for name, value in one.metrics[step].items() if theirs.get(name) != value}
    shared = one.variables.keys() & other.variables.keys()
    return metrics, {name for name in shared if one.variables[name] != other.variables[name]}


def check(
    spec: dict[str, Any], job: Job, source: Path, code: bytes | None, say: Callable[[str], None]
) -> str:
    """Returns the good news, or raises `CheckFailed`."""
    with _loaded(spec, job, source, code) as checker:
        checker.prepare_ranks(say)
        return checker.verdict(say)


def rank_layouts(
    spec: dict[str, Any], job: Job, source: Path, code: bytes | None, storage: Storage | None
) -> LayoutRanking:
    """For `rungway plan`, whose output the user's code must not print into."""
    with contextlib.redirect_stdout(sys.stderr), _loaded(spec, job, source, code) as checker:
        recipe, trial = checker.split_recipe(Profiles(storage))
        try:
            return recipe.rank_layouts(trial, spec["resources"]["ranks"])
        except (Exception, SystemExit) as error:
            raise CheckFailed(describe(error).strip()) from None


@contextlib.contextmanager
def _loaded(spec: dict[str, Any], job: Job, source: Path, code: bytes | None) -> Iterator[_Check]:
    """It takes over this process's environment."""
    env = trial_environment(spec, os.environ)
    kept = {name: value for name, value in os.environ.items() if name.startswith(("TERM", "PY"))}
    os.environ.clear()
    os.environ.update(kept | env)
    with tempfile.TemporaryDirectory(prefix="rungway-check-") as scratch:
        try:
            require_secrets(spec)
            workspace = Workspace(Path(scratch), code, spec["inputs"])
            workspace.reset()
            sys.path.insert(0, str(source))  # Not the copy, so that breakpoints are hit.
            pause_at = spec["scheduler"].get("min_steps") or spec["scheduler"].get("interval", 1)
            checker = _Check(spec, job, workspace, Path(scratch), pause_at)
            workspace.keep()
        except (Exception, SystemExit) as error:
            raise CheckFailed(f"The trial's code could not be loaded:\n{describe(error)}") from None
        try:
            yield checker
        except LoadError as error:
            raise CheckFailed(str(error)) from None
        finally:
            os.chdir(source)
