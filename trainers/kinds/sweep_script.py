"""The environment in which a Weights & Biases sweep's script gets its parameters, and reports."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rungway.trainers.common.spec import WorkerSpec
from rungway.wire import Params

_HOOK = Path(__file__).with_name("wandb_hook")


def sweep_variables(
    spec: WorkerSpec, params: Params, scratch: Path, env: Mapping[str, str]
) -> dict[str, str]:
    """Write the file from which `wandb.init` takes a sweep's values, and return the variables."""
    from ruamel.yaml import YAML

    config = _nested(params) if spec.trial.wandb == "nested" else params
    writer, path = YAML(typ="safe", pure=True), scratch / "sweep.yaml"
    writer.version = (1, 1)  # wandb reads that version, in which `no` is false and 1e-5 is text.
    writer.dump({name: {"value": value} for name, value in config.items()}, path)
    goals = [name for name in spec.goals.names if name not in spec.usage_metrics]
    return {
        "WANDB_SWEEP_PARAM_PATH": str(path),
        "WANDB_MODE": spec.env.get("WANDB_MODE", "offline"),
        "WANDB_ERROR_REPORTING": env.get("WANDB_ERROR_REPORTING", "false"),
        "WANDB_DIR": env.get("WANDB_DIR", str(scratch)),
        "RUNGWAY_WANDB_GOALS": json.dumps(goals or [""]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_HOOK), env.get("PYTHONPATH")])),
    }


def _nested(params: Params) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for name, value in params.items():
        *parents, last = name.split(".")
        block = config
        for parent in parents:
            block = block.setdefault(parent, {})
        block[last] = value
    return config
