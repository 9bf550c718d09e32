"""Imports the real `wandb`, and has it print each logged value of the metric as a report.

It runs in the script's own Python, which may lack Rungway, so it imports nothing of that.
"""

import functools
import importlib
import json
import numbers
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_GOALS = json.loads(os.environ.get("RUNGWAY_WANDB_GOALS", "[]"))
_MOST_METRICS = 90
_names = set(_GOALS)
_unreported: dict[str, float] = {}


def _numbers(data: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}.")
        elif isinstance(value, numbers.Real) or getattr(value, "shape", None) in ((), (1,)):
            yield f"{prefix}{key}", float(value.item() if hasattr(value, "item") else value)


def _report(data: Mapping[Any, Any]) -> None:
    for name, value in _numbers(data):
        if len(_names) < _MOST_METRICS and re.fullmatch(r"[ -~]{1,128}", name):
            _names.add(name)
        if name in _names:
            _unreported[name] = value
    if _GOALS[0] in _unreported:
        os.write(1, f"\nrungway: {json.dumps(_unreported)}\n".encode())
        _unreported.clear()


def _reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: object, *arguments: Any, **named: Any) -> Any:
        returned = method(self, *arguments, **named)
        _report(arguments[0] if arguments else named.get("data") or named["d"])
        return returned

    return call


def _replace_with_the_real_package() -> None:
    path = list(sys.path)
    sys.path[:] = [entry for entry in path if entry != os.path.dirname(__file__)]
    del sys.modules["wandb"]
    try:
        real = importlib.import_module("wandb")
    finally:
        sys.path[:] = path  # A spawned process takes its path from this one.
    run, summary = real.sdk.wandb_run.Run, real.sdk.wandb_summary.Summary
    run.log, summary.update = _reporting(run.log), _reporting(summary.update)


if __name__ == "wandb":
    _replace_with_the_real_package()
