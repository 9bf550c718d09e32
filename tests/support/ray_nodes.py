"""A service on a real Ray cluster of several nodes, all on this machine."""

import contextlib
import json
import subprocess
import sys
import tempfile

from live import eventually

from rungway.common.settings import read_settings
from rungway.service.cluster.cluster import driver_environment

# `ray start` joins no second node while Ray keeps to loopback, but Ray's own test cluster does.
_NODES = """
import json, os, sys
from unittest.mock import patch
from ray.cluster_utils import Cluster

cluster = Cluster()
for cpus, (gpus, variables) in enumerate(json.loads(sys.argv[1]), start=2):
    with patch.dict(os.environ, variables, CUDA_VISIBLE_DEVICES=gpus):
        cluster.add_node(num_cpus=cpus, num_gpus=len(gpus.split(",")), include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def serving_on_nodes(live, nodes):
    """Each node is its GPUs' names and its variables. The first has 2 CPUs, and the next 3."""
    head_home = {"RUNGWAY_HOME": str(live.folder / "head")}
    env = driver_environment(read_settings(head_home), live.env) | {"RAY_AUTH_TOKEN": "a" * 32}
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        subprocess.Popen(
            [sys.executable, "-c", _NODES, json.dumps(nodes)],
            env=env | {"RAY_TMPDIR": folder},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Linux shares the CPUs out by session.
        ) as ray,
    ):
        live.env |= {name: value for name, value in env.items() if name.startswith("RAY_")}
        live.env["RAY_ADDRESS"] = ray.stdout.readline().strip()
        live.serve()
        eventually(lambda: len(live.get("/cluster")["nodes"]) == len(nodes))
        yield
        live.close()
