"""Runs one trial straight and with pauses, each job on another worker's folders, and compares."""

import os
import sys
import tempfile
from pathlib import Path

import torch
from local import cache
from specs import spec

from rungway.common.storage import open_storage
from rungway.trainers.checkpoints.file_index import StoredFiles
from rungway.trainers.checkpoints.saved_state import SavedState
from rungway.trainers.checkpoints.store import MANIFEST, Checkpoints
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.command import CommandRunner
from rungway.trainers.kinds.function import FunctionRunner
from rungway.trainers.process.global_state import ProcessState
from rungway.trainers.process.workspace import Workspace


class Run:
    """A trial's jobs, with the engine's rule that a step keeps its first result."""

    def __init__(self, folder, function=None, url=None, params=None, **changes):
        self.spec = spec(**{"max_steps": 4} | changes).as_json()
        self.function, self.params, self.number = function, params or {"x": 0.05}, 0
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.storage = open_storage(url or str(self.folder))
        self.checkpoints = Checkpoints(self.storage, self.folder.name)
        self.order, self.saved, self.is_inherited = None, None, False
        self.metrics, self.notes, self.warnings, self.endings, self.starts = {}, {}, [], [], []

    def job(self, stop_step):
        saved = self.saved and self.saved["checkpoint"]
        saved = saved if saved and saved.get("is_resumable", True) else None
        self.starts.append(self.saved["step"] if saved else 0)
        return {
            "trial": self.number,
            "attempt": len(self.starts),
            "params": dict(self.params),
            "seed": 11,
            "data_seed": 22,
            "checkpoint": saved and saved["name"],
            "start_step": self.starts[-1],
            "stop_step": stop_step,
            "best_value": None,
            "lease_seconds": 30,
            "resources": {"cpus": 1, "gpus": int(self.spec["resources"]["gpus"])},
            "inherited": self.is_inherited,
        }

    def train(self, stop_step):
        scratch, before = Path(tempfile.mkdtemp(dir=self.folder)), os.getcwd()
        workspace = Workspace(scratch, None, {}, self.folder)
        parts = (WorkerSpec.of(self.spec), self.checkpoints, self, scratch, cache(scratch))
        context = Context(*parts, workspace=workspace)
        runner = FunctionRunner(context, self.function) if self.function else CommandRunner(context)
        try:
            with workspace.for_trial(self.number), ProcessState().restored():
                runner.run(self.job(stop_step))
        finally:
            os.chdir(before)
        self.is_inherited = False
        return self

    def clone(self, **changes):
        self.params, self.number, self.is_inherited = self.params | changes, self.number + 1, True

    def straight(self):
        return self.train(self.spec["max_steps"]).completed()

    def pausing(self):
        """With a pause after every step that can be judged."""
        while not self.endings or self.endings[-1]["outcome"] == "reached":
            self.train(max(self.metrics, default=0) + 1)
        return self.completed()

    def completed(self):
        assert self.endings[-1]["outcome"] == "completed", self.endings[-1].get("error")
        return self

    def report(self, report):
        if report["step"] >= max(self.metrics, default=0):
            self.metrics[report["step"]] = report["metrics"] | self._known(report["step"])
        self.saved = report if "checkpoint" in report else self.saved
        self._hear(report)

    def _known(self, step):
        return self.metrics.get(step, {}) if self.function else {}

    def end(self, last, ending, *, more=True):
        if last:
            self.report(last)
        self.endings.append(ending)
        self._hear(ending)
        if ending.get("starts_over"):
            self.saved = None

    def _hear(self, news):
        self.notes |= news.get("notes", {})
        said = filter(None, [news.get("warning"), *news.get("warnings", ())])
        self.warnings += [warning for warning in said if warning not in self.warnings]

    def warned(self, words):
        return any(words in warning for warning in self.warnings)

    @property
    def last(self):
        return self.metrics[max(self.metrics)]

    def states(self):
        with self.checkpoints.open(self.saved["checkpoint"]["name"]) as folder:
            if not (folder / MANIFEST).exists():
                return {}
            saved = SavedState(folder, source=self.checkpoints)
            names = [name for name in saved.objects if name.startswith(("model", "optimizer"))]
            states = {name: saved.load(name) for name in names}
        return {
            name: state["state"] if "param_groups" in state else dict(state)
            for name, state in states.items()
        }

    def files(self):
        with self.checkpoints.open(self.saved["checkpoint"]["name"]) as folder:
            has_manifest = (folder / MANIFEST).exists()
            stored = SavedState(folder).files if has_manifest else StoredFiles(folder)
            found = {**stored.files("checkpoint_dir"), **stored.files("outputs")}
            return {name: path.read_bytes() for name, path in found.items()}


def assert_pauses_change_nothing(folder, function, resumes=True, **changes):
    """Returns the run that was paused. Unless it `resumes`, each of its jobs starts afresh."""
    straight = Run(folder, function, **changes).straight()
    paused = Run(folder, function, **changes).pausing()
    print(straight.metrics, paused.metrics, sep="\n", file=sys.stderr)
    assert len(paused.starts) > 1 and all(paused.starts[1:]) == resumes
    assert paused.metrics == straight.metrics and paused.notes == straight.notes
    torch.testing.assert_close(paused.states(), straight.states(), rtol=0, atol=0)
    assert paused.files() == straight.files()
    return paused
