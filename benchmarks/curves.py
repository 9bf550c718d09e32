"""The tasks that searches are compared on: real learning curves, and two test functions.

docs/design/performance.md describes the folder that they are read from, and credits their makers.
"""

import functools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

STEPS = 50  # of LCBench and TaskSet
_SHORT_STEPS = 20  # of the other curves
Curve = Callable[[dict[str, Any]], list[tuple[float, float]]]


def _range(low: float, high: float, log: bool = False, kind: str = "float") -> dict[str, Any]:
    return {"type": kind, "low": low, "high": high, "log": log}


# In the order of the data's columns.
_LCBENCH = {
    "batch_size": _range(16, 512, log=True, kind="int"),
    "learning_rate": _range(1e-4, 0.1, log=True),
    "momentum": _range(0.1, 0.99),
    "weight_decay": _range(1e-5, 0.1),
    "num_layers": _range(1, 5, kind="int"),
    "max_units": _range(64, 1024, log=True, kind="int"),
    "max_dropout": _range(0, 1),
}
_TASKSET = {
    "learning_rate": _range(1e-8, 10, log=True),
    "one_minus_beta1": _range(1e-4, 1, log=True),
    "one_minus_beta2": _range(1e-6, 1, log=True),
    "epsilon": _range(1e-10, 1e3, log=True),
    "l1": _range(1e-8, 10, log=True),
    "l2": _range(1e-8, 10, log=True),
    "linear_decay": _range(1e-7, 1e-4, log=True),
    "exponential_decay": _range(1e-6, 1e-3, log=True),
}
_TREES, _DART = {"when": {"booster": ["gbtree", "dart"]}}, {"when": {"booster": ["dart"]}}
_XGBOOST_NUMBERS = {
    "nrounds": _range(7, 2981, log=True, kind="int"),
    "eta": _range(math.exp(-7), 1, log=True) | _TREES,
    "gamma": _range(math.exp(-10), math.exp(2), log=True) | _TREES,
    "lambda": _range(math.exp(-7), math.exp(7), log=True),
    "alpha": _range(math.exp(-7), math.exp(7), log=True),
    "subsample": _range(0.1, 1),
    "max_depth": _range(1, 15, kind="int") | _TREES,
    "min_child_weight": _range(math.exp(1), math.exp(5), log=True) | _TREES,
    "colsample_bytree": _range(0.01, 1) | _TREES,
    "colsample_bylevel": _range(0.01, 1) | _TREES,
    "rate_drop": _range(0, 1) | _DART,
    "skip_drop": _range(0, 1) | _DART,
}
_XGBOOST_CHOICES = {
    "booster": {"type": "choice", "values": ["gblinear", "gbtree", "dart"]},
    "num.impute.selected.cpo": {
        "type": "choice",
        "values": ["impute.mean", "impute.median", "impute.hist"],
    },
}
_WARMUP = {
    "deberta-base": {
        "epochs": _range(1, 4, kind="int"),
        "batch_size": _range(16, 64, kind="int"),
        "lr": _range(1e-6, 1e-3, log=True),
        "warmup": _range(0, 0.6),
        "dropout": _range(0, 0.3),
    },
    "alexnet": {
        "epochs": _range(20, 100, kind="int"),
        "log2_batch_size": _range(7, 10, kind="int"),
        "lr": _range(5e-3, 50, log=True),
        "warmup": _range(0, 0.8),
        "momentum": _range(0.7, 1),
        "weight_decay": _range(1e-6, 1e-3, log=True),
        "label_smoothing": _range(0, 0.5),
    },
}
# Each has its family, its name, the reference, the median and the cost of a full training.
_FIXED_TASKS = (
    ("xgboost", "12", 1.5327, 14.696, _SHORT_STEPS),
    ("xgboost", "1501", 5.59347, 80.20775, _SHORT_STEPS),
    ("deberta", "deberta-base", 10.8813, 12.7458, 2.50684),
    ("imagenet", "alexnet", 41.442, 99.34399, 59.08008),
    ("branin", "branin", 0.397887, 35.0, 1),
    ("hartmann", "hartmann", -3.32237, -0.1, 1),
)


@dataclass(frozen=True)
class Task:
    folder: Path
    key: str
    bench: str
    name: str
    reference: float
    median: float
    full_cost: float

    @property
    def space(self) -> dict[str, Any]:
        return FAMILIES[self.bench].space

    @property
    def steps(self) -> int:
        return FAMILIES[self.bench].steps

    @property
    def curve(self) -> Curve:
        return FAMILIES[self.bench].load(self.folder, self.name)

    def final_loss(self, params: dict[str, Any]) -> float:
        return self.curve(params)[-1][0]

    def regret(self, loss: float) -> float:
        """0 matches the reference, and 1 a typical random configuration."""
        return max(0, (loss - self.reference) / (self.median - self.reference))


def read_tasks(folder: Path) -> list[Task]:
    listed = [
        Task(folder, key, t["bench"], t["task"], t["reference"], t["median"], t["full_cost"])
        for key, t in json.loads((folder / "tasks.json").read_text()).items()
    ]
    return listed + [Task(folder, f"{each[0]}-{each[1]}", *each) for each in _FIXED_TASKS]


def _surrogate(folder: Path) -> tuple[Any, dict[str, dict[str, int]]]:
    """Load a model of YAHPO Gym, and the codes of its categories."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return model, json.loads((folder / "encoding.json").read_text())


@functools.cache
def _lcbench(folder: Path, name: str) -> Curve:
    model, codes = _surrogate(folder / "lcbench")
    task = np.full((STEPS, 1), codes["OpenML_task_id"][name], np.int32)
    epochs = np.arange(2, STEPS + 2)  # The surrogate's first epoch says nothing about the rest.

    def curve(params: dict[str, Any]) -> list[tuple[float, float]]:
        rows = np.c_[epochs, np.tile([params[key] for key in _LCBENCH], (STEPS, 1))]
        (predicted,) = model.run(None, {"x_cat": task, "x_cont": rows.astype(np.float32)})
        clock = np.maximum.accumulate(predicted[:, 0])  # The predicted time can run backwards.
        seconds = np.diff(clock, prepend=0).clip(min=1e-3)
        return list(zip((100 - predicted[:, 1]).tolist(), seconds.tolist(), strict=True))

    return curve


@functools.cache
def _taskset(folder: Path, name: str) -> Curve:
    spans = np.log([entry["high"] / entry["low"] for entry in _TASKSET.values()])
    recorded = np.log(np.loadtxt(folder / "taskset/configs.csv", delimiter=",", skiprows=1))
    losses = np.nan_to_num(np.load(folder / f"taskset/{name}.npy")[:, 1:], nan=10).clip(max=10)

    def curve(params: dict[str, Any]) -> list[tuple[float, float]]:
        gaps = (recorded - np.log([params[key] for key in _TASKSET])) / spans
        return [(loss, 1.0) for loss in losses[np.square(gaps).sum(1).argmin()].tolist()]

    return curve


@functools.cache
def _xgboost(folder: Path, name: str) -> Curve:
    """A step adds a twentieth of the training data."""
    model, codes = _surrogate(folder / "xgboost")
    shares = np.arange(1, _SHORT_STEPS + 1) / _SHORT_STEPS

    def curve(params: dict[str, Any]) -> list[tuple[float, float]]:
        chosen = [codes["task_id"][name], *(codes[key][params[key]] for key in _XGBOOST_CHOICES)]
        numbers = [params.get(key, 0) for key in _XGBOOST_NUMBERS]
        inputs = {
            "x_cat": np.array([chosen] * _SHORT_STEPS, np.int32),
            "x_cont": np.array([[*numbers, share, 10] for share in shares], np.float32),
        }
        return [(100 * (1 - value), 1.0) for value in model.run(None, inputs)[0][:, 0].tolist()]

    return curve


@functools.cache
def _warmup(folder: Path, name: str) -> Curve:
    space, runs = _WARMUP[name], dict(np.load(folder / f"warmup/{name}.npz"))

    def scaled(rows: Any) -> Any:
        columns = zip(np.array(rows, float).T, space.values(), strict=True)
        return np.array([np.log(column) if e["log"] else column for column, e in columns]).T

    low, high = scaled([[entry[end] for entry in space.values()] for end in ("low", "high")])
    recorded = scaled(runs["configs"])

    def curve(params: dict[str, Any]) -> list[tuple[float, float]]:
        gaps = (recorded - scaled([[params[key] for key in space]])) / (high - low)
        row = np.square(gaps).sum(1).argmin()
        seconds = float(runs["configs"][row, 0]) / _SHORT_STEPS
        return [(loss, seconds) for loss in runs["loss"][row].tolist()]

    return curve


def _branin(params: dict[str, Any]) -> list[tuple[float, float]]:
    x, y = params["x"], params["y"]
    valley = y - 5.1 * (x / (2 * math.pi)) ** 2 + 5 * x / math.pi - 6
    return [(valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10, 1.0)]


_DEPTHS = np.array([1, 1.2, 3, 3.2])
_STEEPNESS = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
_WELLS = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def _hartmann(params: dict[str, Any]) -> list[tuple[float, float]]:
    point = np.array([params[f"x{at}"] for at in range(6)])
    return [(-float(_DEPTHS @ np.exp(-(_STEEPNESS * (point - _WELLS) ** 2).sum(1))), 1.0)]


class Family(NamedTuple):
    title: str
    space: dict[str, Any]
    steps: int
    load: Callable[[Path, str], Curve]


FAMILIES = {
    "lcbench": Family("LCBench", _LCBENCH, STEPS, _lcbench),
    "taskset": Family("TaskSet", _TASKSET, STEPS, _taskset),
    "xgboost": Family("XGBoost", _XGBOOST_CHOICES | _XGBOOST_NUMBERS, _SHORT_STEPS, _xgboost),
    "deberta": Family("DeBERTa", _WARMUP["deberta-base"], _SHORT_STEPS, _warmup),
    "imagenet": Family("ImageNet", _WARMUP["alexnet"], _SHORT_STEPS, _warmup),
    "branin": Family("Branin", {"x": _range(-5, 10), "y": _range(0, 15)}, 1, lambda *_: _branin),
    "hartmann": Family(
        "Hartmann-6", {f"x{at}": _range(0, 1) for at in range(6)}, 1, lambda *_: _hartmann
    ),
}
