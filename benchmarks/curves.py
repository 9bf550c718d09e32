"""Real learning curves: LCBench through the YAHPO Gym surrogate, and TaskSet.

docs/design/performance.md describes the folder that they are read from, and credits their makers.
"""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

STEPS = 50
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
        return _LCBENCH if self.bench == "lcbench" else _TASKSET

    @property
    def curve(self) -> Curve:
        return (_lcbench if self.bench == "lcbench" else _taskset)(self.folder, self.name)

    def regret(self, loss: float) -> float:
        """0 matches the reference, and 1 a typical random configuration."""
        return max(0, (loss - self.reference) / (self.median - self.reference))


def read_tasks(folder: Path) -> list[Task]:
    return [
        Task(folder, key, t["bench"], t["task"], t["reference"], t["median"], t["full_cost"])
        for key, t in json.loads((folder / "tasks.json").read_text()).items()
    ]


@functools.cache
def _lcbench(folder: Path, name: str) -> Curve:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnxruntime.InferenceSession(folder / "lcbench/model.onnx", options)
    codes = json.loads((folder / "lcbench/encoding.json").read_text())["OpenML_task_id"]
    task = np.full((STEPS, 1), codes[name], np.int32)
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
