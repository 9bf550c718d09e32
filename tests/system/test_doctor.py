"""`rungway doctor` on real Ray: on one machine with no service, and on a cluster of three nodes."""

import json
import re

import pretend_gpu
from doc_pages import blocks
from ray_nodes import serving_on_nodes

ON_A_CPU = {
    *("worker", "torch", "compiler", "shared memory", "storage", "plain trial", "paused trial"),
    *("pack", "gloo between ranks", "two-rank layout"),
}
HIDING_TORCH = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)
"""


def test_a_machine_with_no_gpu_and_no_service_passes_the_rest(live):
    (command,) = blocks("guides/doctor")
    printed = live.cli(*command.split()[1:], CUDA_VISIBLE_DEVICES="").stdout
    assert set(re.findall(r"^  passed +(.+?)  ", printed, re.M)) == ON_A_CPU, printed
    assert re.search(r"skipped +devices +this node has no GPU", printed)
    assert "GB/s" in printed and ", 0 failed," in printed
    assert json.loads(live.cli("list", "--json").stdout)["items"] == []
    assert not list(live.home.glob("files/doctor/*"))
    live.assert_nothing_runs()


def test_a_missing_torch_is_said_and_the_rest_is_checked(live):
    (live.folder / "sitecustomize.py").write_text(HIDING_TORCH)
    path = f"{live.folder}:{live.env.get('PYTHONPATH', '')}".rstrip(":")
    done = live.cli("doctor", "--json", PYTHONPATH=path, CUDA_VISIBLE_DEVICES="")
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert "pip install torch" in checks["torch"]["detail"]
    passed = {name for name, check in checks.items() if check["status"] == "passed"}
    assert passed == {"worker", "compiler", "shared memory", "storage"}


def test_each_node_of_a_cluster_is_checked_on_its_own(live):
    """Two nodes have pretend GPUs, and one of those a broken compiler. The third lacks its GPU."""
    (compiler := live.folder / "cc").write_text("#!/bin/sh\necho 'cannot run cc1' >&2; exit 1\n")
    compiler.chmod(0o755)
    pretend = pretend_gpu.environment()
    nodes = [("0,1", pretend), ("0", pretend | {"CC": str(compiler)}), ("99", {})]
    with serving_on_nodes(live, nodes):
        found = json.loads(live.cli("doctor", "--json", code=1).stdout)
        assert live.get("/experiments")["items"] == []
    print(json.dumps(found, indent=1))

    def checks(node, status):
        return {c["name"]: c for c in found["checks"] if (c["node"], c["status"]) == (node, status)}

    two, one, none = (node["id"] for node in sorted(found["nodes"], key=lambda node: node["cpus"]))
    on_a_gpu = ON_A_CPU | {"storage between nodes", "driver", "device 0"}
    linked = on_a_gpu - {"gloo between ranks"} | {"device 1", "nccl between devices"}
    assert checks(two, "passed").keys() == linked
    assert checks(two, "failed").keys() == {"triton"}  # It needs a real driver.
    assert checks(one, "passed").keys() == on_a_gpu - {"compiler"}
    (broken,) = checks(one, "failed").values()
    assert "cc1" in broken["detail"] and "apt-get" in broken["fix"]
    assert checks(none, "failed").keys() == {"driver"}
    assert "`driver`" in checks(none, "skipped")["device 99"]["detail"]
    assert {"compiler", "gloo between ranks", "storage between nodes"} <= {*checks(none, "passed")}
    for name, ranks in (("gloo between nodes", 3), ("nccl between nodes", 2)):
        link = checks(None, "passed")[name]
        assert link["detail"].startswith(f"{ranks} ranks") and link["bytes_per_second"] > 0
