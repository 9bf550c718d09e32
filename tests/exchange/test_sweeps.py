"""A Weights & Biases sweep's script, run unchanged with the real `wandb`."""

import json

SCRIPT = """
import os, wandb

assert (os.environ["WANDB_MODE"], os.environ["WANDB_ERROR_REPORTING"]) == ("offline", "false")
with wandb.init(config={"rate": 9, "shuffle": True, "kept": 100, "net": {"act": "relu"}}) as run:
    config = wandb.config
    assert (config.shuffle, config.kept, config.net["act"]) == (False, 100, "no"), config
    for epoch in range(3):
        wandb.log({"train": {"loss": 7}})
        run.log({"val/loss": config.rate + 1 / (epoch + 1), "text": "skipped"})
"""
SWEEP = {
    "program": "train.py",
    "method": "grid",
    "metric": {"name": "val/loss", "goal": "minimize"},
    "parameters": {
        "rate": {"values": [1e-5, 2]},
        "shuffle": {"value": False},
        "net": {"parameters": {"act": {"value": "no"}}},
    },
}


def test_the_config_has_the_trials_parameters_and_the_log_is_reported(live):
    spec = live.project(SCRIPT, {"sweep.yaml": json.dumps(SWEEP)})
    spec.write_text(live.cli("import", spec.with_name("sweep.yaml")).stdout)
    leaders = json.loads(live.cli("run", spec, "--json").stdout)["items"]
    assert [(each["step"], each["metrics"]) for each in leaders] == [
        (3, {"val/loss": rate + 1 / 3, "train.loss": 7}) for rate in (1e-5, 2)
    ]
