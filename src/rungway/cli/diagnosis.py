"""`rungway doctor`, which asks the service to test its nodes and prints the findings."""

import contextlib
import textwrap
from collections import Counter
from collections.abc import Iterator

from rungway import wire
from rungway.cli.errors import FAILED, INTERRUPTED
from rungway.cli.foreground import interrupt_on_signals
from rungway.client import Client
from rungway.common.terminal import print_err, print_json, print_out
from rungway.launch.embedded import ServiceLauncher
from rungway.launch.watcher import ExperimentWatcher


def run(as_json: bool) -> None:
    interrupt_on_signals()
    print_err("Checking every node. This takes about two minutes.")
    try:
        with contextlib.closing(ServiceLauncher()) as service:
            found = ExperimentWatcher(service, is_quiet=True).call(Client.doctor)
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
    print_json(found) if as_json else print_out("\n".join(_describe(found)))
    if found["state"] != "passed":
        raise SystemExit(FAILED)


def _describe(found: wire.Diagnosis) -> Iterator[str]:
    headings: dict[str | None, str] = {
        node["id"]: f"Node {node['id'][:8]} at {node['address']} "
        f"(CPUs: {node['cpus']:g}, GPUs: {node['gpus']:g})"
        for node in found["nodes"]
    }
    width = max((len(check["name"]) for check in found["checks"]), default=0)
    for node, heading in (headings | {None: "The cluster"}).items():
        yield heading
        for check in (each for each in found["checks"] if each["node"] == node):
            status = "FAILED" if check["status"] == "failed" else check["status"]
            start = f"  {status:7}  {check['name']:{width}}  "
            text = check["detail"] + (f"\nFix: {check['fix']}" if check["fix"] else "")
            yield start + textwrap.indent(text, " " * len(start)).lstrip()
        yield ""
    counts = Counter(check["status"] for check in found["checks"])
    yield f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped."
    if found["state"] == "cancelled":
        yield "The other checks were cancelled."
