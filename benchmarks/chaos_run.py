"""200 seeded faults against the compose stack. docs/design/guarantees.md says what is checked.

Usage, as root, after `make tools`: python benchmarks/chaos_run.py [SEED] [FAULTS]
With fewer FAULTS, each kind keeps its share, and strikes at least once.
"""

import contextlib
import sys
import time
from pathlib import Path

from figures import print_table

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from audit import audit
from chaos import Chaos

FAULTS = {
    "kill_worker": 40,
    "kill_pack_worker": 5,
    "damage_checkpoint": 12,
    "slow_storage": 4,
    "freeze_worker": 30,
    "kill_in_checkpoint": 34,
    "kill_service": 16,
    "freeze_service": 4,
    "kill_node": 12,
    "kill_head": 5,
    "restart_postgres": 16,
    "cut_node": 10,
    "cut_service": 4,
    "cut_postgres": 4,
    "cut_storage": 4,
}


def main(seed: int = 0, total: int = 200) -> None:
    began = time.monotonic()
    with contextlib.closing(Chaos(seed, is_heavy=True)) as chaos:
        faults = [
            fault
            for fault, count in FAULTS.items()
            for _ in range(max(round(count * total / 200), 1))
        ]
        chaos.luck.shuffle(faults)
        for number, fault in enumerate(faults, start=1):
            print(f"{time.monotonic() - began:5.0f} s  {number:3}  {fault}", file=sys.stderr)
            chaos.strike(fault)
        breaches, tally = audit(chaos)
    minutes = (time.monotonic() - began) / 60
    print_table(f"{len(faults)} faults in {minutes:.0f} minutes", ["What", "Count"], tally.items())
    print("\n".join(["", f"{len(breaches)} breaches", *breaches]))
    sys.exit(bool(breaches))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
