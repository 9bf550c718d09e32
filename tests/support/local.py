"""Runs jobs with the real runners and checkpoints, and no service."""

from specs import spec

from rungway.common.storage import open_storage
from rungway.trainers.checkpoints.store import Checkpoints
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.data.cache import DataCache
from rungway.trainers.data.cache_folder import CacheFolder
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.factory import load_runner
from rungway.trainers.kinds.function import FunctionRunner


def cache(folder, cap=None, experiment="e"):
    folder.mkdir(parents=True, exist_ok=True)
    return DataCache(CacheFolder(folder / "shelf", cap), experiment)


class Local:
    """Its own channel. `promotions` are the stop steps that the trial is given in place."""

    def __init__(
        self, folder, function=None, checkpoint_seconds=60, params=None, cache_bytes=None, **changes
    ):
        self.spec = spec(**changes).as_json()
        self.params = {"x": 0.5} if params is None else params
        self.seeds = 11, 22
        self.order = None
        self.promotions = []
        self.attempts = 0
        self.inherited = None
        self.folder = folder / "checkpoints" / "e"
        storage = open_storage(str(folder))
        context = Context(
            *(
                WorkerSpec.of(self.spec),
                Checkpoints(storage, "e"),
                self,
                folder,
                cache(folder, cache_bytes),
                checkpoint_seconds,
            ),
            profiles=Profiles(storage),
        )
        self.runner = FunctionRunner(context, function) if function else load_runner(context)
        self.forget()

    def forget(self):
        self.reports, self.endings, self.saved = [], [], None

    def job(self, stop_step):
        self.attempts += 1
        return {
            "trial": 0,
            "attempt": self.attempts,
            "params": dict(self.params),
            "seed": self.seeds[0],
            "data_seed": self.seeds[1],
            "checkpoint": self.saved and self.saved["checkpoint"]["name"],
            "start_step": self.saved["step"] if self.saved else 0,
            "stop_step": stop_step,
            "best_value": None,
            "lease_seconds": 30,
            "resources": {"cpus": 1, "gpus": self.spec["resources"]["gpus"]},
            "inherited": self.saved is not None and self.saved is self.inherited,
        }

    def clone(self, **changes):
        """Go on as a clone of the trial so far."""
        self.params = self.params | changes
        self.inherited = self.saved

    def train(self, *stop_steps):
        for stop_step in stop_steps:
            self.runner.run(self.job(stop_step))
        return self.metrics

    def report(self, report):
        self.reports.append(report)
        if "checkpoint" in report:
            self.saved = report

    def end(self, last, ending, *, more=True):
        if last:
            self.report(last)
        self.endings.append(ending)
        return self.job(self.promotions.pop(0)) if self.promotions else None

    @property
    def metrics(self):
        return {report["step"]: report["metrics"] for report in self.reports}

    @property
    def outcomes(self):
        return [ending["outcome"] for ending in self.endings]

    @property
    def error(self):
        return self.endings[-1]["error"]

    @property
    def checkpoint(self):
        return self.folder / self.saved["checkpoint"]["name"]
