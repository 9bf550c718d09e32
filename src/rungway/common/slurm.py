"""The SLURM allocation that this process runs in."""

import math
import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from rungway.common.errors import StartupError
from rungway.common.http import address_towards


@dataclass(frozen=True)
class Allocation:
    job: str
    nodes: int
    node_list: str
    restarts: int
    is_on_a_node: bool
    """False in the shell of `salloc`, which may run on a login node."""

    @property
    def needs_srun(self) -> bool:
        return self.nodes > 1 or not self.is_on_a_node

    def own_address(self) -> str:
        """Return the address at which the allocation's nodes reach this machine."""
        for name in reversed(command("scontrol", "show", "hostnames", self.node_list).split()):
            known = re.search(r"NodeAddr=(\S+)", command("scontrol", "show", "node", name))
            if not (address := address_towards(known[1] if known else name)).startswith("127."):
                return address
        return "127.0.0.1"

    def seconds_left(self) -> float:
        """Return what is left of its wall time."""
        text = command("squeue", "--noheader", f"--jobs={self.job}", "--format=%L").strip()
        if not re.fullmatch(r"[\d:-]+", text):
            return math.inf
        parts = reversed(re.split("[-:]", text))
        return sum(
            int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False)
        )


def allocation_in(env: Mapping[str, str]) -> Allocation | None:
    if not (env.get("SLURM_JOB_ID") and env.get("SLURM_JOB_NODELIST")):
        return None
    return Allocation(
        job=env["SLURM_JOB_ID"],
        nodes=int(env.get("SLURM_JOB_NUM_NODES", 1)),
        node_list=env["SLURM_JOB_NODELIST"],
        restarts=int(env.get("SLURM_RESTART_COUNT", 0)),
        is_on_a_node="SLURMD_NODENAME" in env,
    )


def is_running(job: str) -> bool:
    listed = ["squeue", "--noheader", "--states=RUNNING", "--format=%A", f"--jobs={job}"]
    return job in subprocess.run(listed, capture_output=True, text=True).stdout.split()


def given_on_this_node(env: Mapping[str, str]) -> tuple[int, int]:
    """Count the CPUs and the GPUs that the job has here. The node may have more."""
    cpus = len(os.sched_getaffinity(0))
    gpus = [name for name in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    return int(env.get("SLURM_CPUS_ON_NODE", cpus)), len(gpus) * (gpus != ["NoDevFiles"])


def command(*arguments: str) -> str:
    """Run one of SLURM's programs, and return what it printed."""
    try:
        return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        fix = "set RUNGWAY_SLURM=false to use this machine alone"
        raise StartupError(f"this is a SLURM job, but {arguments[0]} is missing; {fix}") from None
    except subprocess.CalledProcessError as error:
        raise StartupError(f"{' '.join(arguments)} failed: {error.stderr.strip()}") from None
