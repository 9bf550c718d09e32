"""How long training waits for a large checkpoint, and the memory that loading one takes.

Usage: python benchmarks/checkpoints.py [MEGABYTES]
It runs a real search with one worker. The peer is `torch.save`, in the same trial.
"""

import os
import statistics
import sys
from pathlib import Path

from contenders import scratch
from figures import print_table

import rungway

WORKLOADS = Path(__file__).with_name("workloads")


def main(megabytes: int = 2000) -> None:
    spec = {
        "metric": "loss",
        "max_steps": 2,
        "space": {"x": {"type": "float", "low": 0, "high": 1}, "megabytes": megabytes},
        "trial": {"function": "large_state:main"},
        "scheduler": {"name": "asha", "eta": 2},
        "resources": {"cpus": os.cpu_count(), "threads": 1},
        "keep_best": True,
        "limits": {"trials": 6},
    }
    with scratch() as home:
        os.environ["RUNGWAY_HOME"] = str(home)
        result = rungway.run(spec, folder=WORKLOADS, progress=False)
        notes = [record["notes"] for record in rungway.Client().records(result.id)]
    rows = []
    for name in sorted({name for each in notes for name in each}):
        values = [each[name] for each in notes if name in each]
        spread = f"{min(values):.2f} to {max(values):.2f}"
        rows.append([name, f"{statistics.median(values):.2f}", spread, len(values)])
    print_table(f"A state of {megabytes:,} MB", ["What", "Median", "Range", "Trials"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
