"""The same search on Ray Tune. It prints `best` at its first result and `Finished` at its last."""

import json
import os
import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any

import ray
from ray import tune
from work import WORKLOADS


def train(config: dict[str, Any]) -> None:
    work = WORKLOADS[config["workload"]](config)
    rungs = {3**level for level in range(9)} if config["asha"] else set()
    for step in range(1, config["max_steps"] + 1):
        metrics = {"loss": work.step(step)}
        if step not in rungs and step < config["max_steps"]:
            tune.report(metrics)
            continue
        # Only where Rungway saves too.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "work.pkl").write_bytes(pickle.dumps(work.state_dict()))
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


class Announcer(tune.Callback):
    def __init__(self, trials: int) -> None:
        self.left = trials
        self.has_result = False

    def on_trial_result(self, *arguments: Any, **details: Any) -> None:
        if not self.has_result:
            self.has_result = True
            print("best", file=sys.stderr, flush=True)

    def on_trial_complete(self, *arguments: Any, **details: Any) -> None:
        self.left -= 1
        if not self.left:
            print("Finished", file=sys.stderr, flush=True)


def main(job: dict[str, Any], folder: str, tuned: bool) -> None:
    if tuned:
        os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    ray.init("local", include_dashboard=False, _temp_dir=folder)
    asha = tune.schedulers.ASHAScheduler(max_t=job["max_steps"], reduction_factor=3)
    tune.Tuner(
        train,
        param_space=job | {"x": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig(
            metric="loss",
            mode="min",
            num_samples=job["trials"],
            scheduler=asha if job["asha"] else None,
            reuse_actors=tuned,
        ),
        run_config=tune.RunConfig(
            storage_path=folder, verbose=0, callbacks=[Announcer(job["trials"])]
        ),
    ).fit()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2], tuned=sys.argv[3] == "tuned")
