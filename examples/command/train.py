"""A resumable command that imports nothing of Rungway: gradient descent on Rosenbrock's valley."""

import argparse
import json
import os
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--momentum", type=float)
options = parser.parse_args()

saved = Path(os.environ["RUNGWAY_CHECKPOINT_DIR"], "state.json")
x, y, dx, dy = json.loads(saved.read_text()) if saved.exists() else (-1.2, 1.0, 0.0, 0.0)

done, stop = int(os.environ["RUNGWAY_START_STEP"]), int(os.environ["RUNGWAY_STOP_STEP"])
for step in range(done + 1, stop + 1):
    for _ in range(100):
        dx = options.momentum * dx + 2 * (1 - x) + 400 * x * (y - x * x)
        dy = options.momentum * dy - 200 * (y - x * x)
        x, y = x + options.lr * dx, y + options.lr * dy
    loss = (1 - x) * (1 - x) + 100 * (y - x * x) * (y - x * x)
    print(f"rungway: step={step} loss={loss}")

saved.write_text(json.dumps([x, y, dx, dy]))
