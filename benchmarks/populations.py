"""PBT and PB2 against random search at equal steps, on Fashion-MNIST through a real service.

Usage: python benchmarks/populations.py
"""

import json
import subprocess
from pathlib import Path
from typing import Any

from contenders import RUNGWAY, WORKLOADS, environment, scratch, service
from figures import differences, figure, print_table

SEEDS = range(5)
MEMBERS, STEPS = 6, 20
POPULATION = {"population": MEMBERS, "interval": 2, "mutate": ["lr", "dropout", "weight_decay"]}
METHODS: dict[str, dict[str, Any]] = {
    "Random search": {"scheduler": "full", "limits": {"trials": MEMBERS}},
    "PBT": {"scheduler": {"name": "pbt"} | POPULATION},
    "PB2": {"scheduler": {"name": "pb2"} | POPULATION},
}
SPEC = {
    "metric": "val_loss",
    "max_steps": STEPS,
    "space": {
        "lr": {"type": "float", "low": 1e-3, "high": 0.5, "log": True},
        "dropout": {"type": "float", "low": 0, "high": 0.6},
        "weight_decay": {"type": "float", "low": 1e-6, "high": 1e-2, "log": True},
    },
    "trial": {"function": "member:main"},
    "sampler": "random",  # With one seed, all three start from the same configurations.
}


def winner(folder: Path, changes: dict[str, Any]) -> dict[str, float]:
    spec = folder / "project/spec.json"
    spec.write_text(json.dumps(SPEC | changes))
    command = [*RUNGWAY, "run", str(spec), "--json"]
    run = subprocess.run(command, env=environment(folder), capture_output=True, check=True)
    metrics: dict[str, float] = json.loads(run.stdout)["items"][0]["metrics"]
    return metrics


def main() -> None:
    with scratch() as folder, service(folder):
        (folder / "project").mkdir()
        for name in ("member.py", "work.py"):
            (folder / "project" / name).write_bytes((WORKLOADS / name).read_bytes())
        winners = {
            name: [winner(folder, changes | {"seed": seed}) for seed in SEEDS]
            for name, changes in METHODS.items()
        }
    rows = []
    for name, runs in winners.items():
        cells = [name]
        for metric, digits in (("val_loss", 3), ("test_accuracy", 2)):
            own = [run[metric] for run in runs]
            gains = differences(own, [run[metric] for run in winners["Random search"]])
            cells += [figure(own, digits), figure(gains, digits) if any(gains) else ""]
        rows.append(cells)
    print_table(
        f"The winner of {MEMBERS} x {STEPS} epochs",
        ["Method", "Validation loss", "less random's", "Test accuracy, %", "less random's"],
        rows,
    )


if __name__ == "__main__":
    main()
