"""The same Optuna objective and Ray Tune trainable, under their own imports and under Rungway's.

docs/design/performance.md has the method.

Usage: python benchmarks/imports.py [optuna] [tune]
"""

import sys

from contenders import run_on_tune
from figures import differences, figure, print_table

SECONDS, SEEDS = 30, range(5)


def compare(tool: str) -> None:
    runs: dict[bool, list[dict[str, float]]] = {False: [], True: []}
    for seed in SEEDS:
        for is_rungway, own in runs.items():  # They take turns, as the machine's speed drifts.
            job = {"tool": tool, "is_rungway": is_rungway, "seed": seed, "seconds": SECONDS}
            own.append(run_on_tune("either_import.py", job))
    columns = {"loss": 3, "trials": 0, "seconds": 0}
    theirs, ours = ({key: [run[key] for run in own] for key in columns} for own in runs.values())
    gains = {key: differences(ours[key], theirs[key]) for key in columns}
    named = {"its own": theirs, "Rungway's": ours, "the difference, paired": gains}
    rows = [[name, *(figure(own[k], n) for k, n in columns.items())] for name, own in named.items()]
    print_table(tool, ["Import", "Best loss", "Trials", "Seconds in all"], rows)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("optuna", "tune"):
        compare(name)
