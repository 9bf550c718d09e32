"""A recipe's search on Ray Tune, at its best. It reads a job as JSON, and prints its figures.

Actors are reused, the data waits on the device, results travel in buffers, and nothing is logged or
saved: Tune does not buffer a trial that ends with a checkpoint. With a `window` in the job, the
trials never end, and their rate is measured for that many seconds once all of them are training.
"""

import functools
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import ray
import torch
from ray import tune
from torch.nn.functional import cross_entropy

from rungway.trainers.data.cache import DataCache
from rungway.trainers.data.cache_folder import CacheFolder
from rungway.trainers.recipes.models import build_model
from rungway.trainers.recipes.supervised.datasets import read_built_in


@functools.cache
def preloaded(name: str, path: str | None, seed: int, device: str) -> list[torch.Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        split = read_built_in(name, path, DataCache(CacheFolder(Path(folder), cap=0), "tune"))
        return [tensor.to(device) for part in split(seed, {}) for tensor in part[:]]


class Training(tune.Trainable):
    def setup(self, config: dict[str, Any], job: dict[str, Any]) -> None:
        torch.set_num_threads(1)
        self.job, recipe = job, job["recipe"]
        if recipe.get("precision") == "tf32":
            torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = recipe.get("cudnn_benchmark", False)
        self.data = preloaded(recipe["data"], recipe.get("data_dir"), job["seed"], job["device"])
        self.reset_config(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        params, shape = config["params"], self.data[0].shape[1:]
        self.size = params["batch_size"]
        self.model = build_model(self.job["recipe"]["model"], params, shape, 10)
        self.model.to(self.job["device"])
        settings = {name: params[name] for name in ("lr", "momentum", "weight_decay")}
        self.optimizer = torch.optim.SGD(self.model.parameters(), fused=True, **settings)
        return True

    def step(self) -> dict[str, Any]:
        count, began = self.job["epochs_a_report"], time.time()
        accuracies, epochs = [self.epoch() for _ in range(count)], (self.iteration + 1) * count
        is_done = epochs == self.job["max_steps"] and "window" not in self.job
        times = {"began": began, "ended": time.time()}
        return {"val_accuracy": accuracies[-1], "epochs": epochs, "done": is_done} | times

    def epoch(self) -> float:
        images, labels, held_images, held_labels = self.data
        self.model.train()
        for batch in torch.randperm(len(labels), device=labels.device).split(self.size):
            self.optimizer.zero_grad()
            scores = self.model(images.index_select(0, batch))
            cross_entropy(scores, labels.index_select(0, batch)).backward()
            self.optimizer.step()
        self.model.eval()
        with torch.no_grad():
            scores = torch.cat([self.model(part) for part in held_images.split(1024)])
        return (scores.argmax(1) == held_labels).float().mean().item()


class Watcher(tune.Callback):
    def __init__(self, goal: float) -> None:
        self.goal, self.reached_at = goal, None

    def on_trial_result(self, *arguments: Any, result: dict[str, Any], **details: Any) -> None:
        if self.reached_at is None and result["val_accuracy"] >= self.goal:
            self.reached_at = time.time()


class Window(tune.Callback):
    """Writes the actors' rate in the seconds after the last of them has ended its first epoch."""

    def __init__(self, job: dict[str, Any], folder: str) -> None:
        self.job, self.folder, self.began = job, folder, time.time()
        self.epochs: dict[str, list[tuple[float, float]]] = {}

    def on_trial_result(self, *arguments: Any, result: dict[str, Any], **details: Any) -> None:
        self.epochs.setdefault(result["trial_id"], []).append((result["began"], result["ended"]))
        own, seconds = self.epochs.values(), self.job["window"]
        start = max(epochs[0][1] for epochs in own)
        end = start + seconds
        if len(own) < self.job["actors"] or min(epochs[-1][1] for epochs in own) < end:
            return
        inside = sum(
            max(min(ended, end) - max(began, start), 0) / (ended - began)
            for epochs in own
            for began, ended in epochs
        )
        # Only the time until the first actor began to train counts against Tune.
        start_up = min(epochs[0][0] for epochs in own) - self.began
        write(self.folder, {"epochs_a_second": inside / seconds, "start_up": start_up})


def write(folder: str, figures: dict[str, Any]) -> None:
    """Write the figures all at once. The caller ends this process when it sees them."""
    Path(folder, "partial.json").write_text(json.dumps(figures))
    Path(folder, "partial.json").rename(Path(folder, "figures.json"))


def main(job: dict[str, Any], folder: str) -> None:
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    os.environ["TUNE_RESULT_BUFFER_LENGTH"] = str(job["max_steps"])
    os.environ["TUNE_RESULT_BUFFER_MIN_TIME_S"] = "1"
    os.environ["TUNE_GLOBAL_CHECKPOINT_S"] = "3600"
    # By default it stages 200 trials, and walks through them at every event.
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(job["actors"])
    ray.init("local", include_dashboard=False, _temp_dir=folder)
    watcher, configurations = Watcher(job["goal"]), job.pop("configurations")
    began = time.time()
    results = tune.Tuner(
        tune.with_resources(tune.with_parameters(Training, job=job), job["resources"]),
        param_space={"params": tune.grid_search(configurations)},
        tune_config=tune.TuneConfig(metric="val_accuracy", mode="max", reuse_actors=True),
        run_config=tune.RunConfig(
            storage_path=folder,
            verbose=0,
            failure_config=tune.FailureConfig(fail_fast=True),
            callbacks=[Window(job, folder) if "window" in job else watcher],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
    assert not results.errors, results.errors[0]
    figures = {
        "seconds": time.time() - began,
        "steps": sum(result.metrics["epochs"] for result in results),
        "best": results.get_best_result().metrics["val_accuracy"],
        "to_goal": watcher.reached_at and watcher.reached_at - began,
    }
    write(folder, figures)


if __name__ == "__main__":
    from recipe_on_tune import main  # Actors must find `preloaded` by name, to keep its cache.

    main(json.loads(Path(sys.argv[1], "job.json").read_text()), sys.argv[1])
