"""`rungway tune-collectives`, which runs an experiment of one trial and then deletes it."""

import contextlib
import json
import string
import tempfile
import time
import uuid
from collections.abc import Iterator
from typing import Any

from rungway import wire
from rungway.cli.errors import BAD_INPUT, INTERRUPTED, CommandError
from rungway.cli.foreground import interrupt_on_signals
from rungway.client import Client
from rungway.common import size_limits
from rungway.common.protocol import TUNING_REPORT
from rungway.common.retry import Backoff
from rungway.common.terminal import (
    byte_size,
    print_err,
    print_json_page,
    print_out,
    table,
)
from rungway.common.units import parse_bytes
from rungway.launch.embedded import ServiceLauncher
from rungway.launch.watcher import ExperimentWatcher

_SMALLEST_BITS = 6
_MOST_DEFAULT_RANKS = 8
_NODES_SECONDS = 120


def tune(ranks: int | None, cpus: float | None, largest: str, as_json: bool) -> None:
    sizes = _sizes(largest)
    interrupt_on_signals()
    try:
        with contextlib.closing(ServiceLauncher()) as service:
            watcher = ExperimentWatcher(service, is_quiet=True)
            nodes = _nodes(watcher)
            reports = _run(watcher, _resources(nodes, ranks, cpus), sizes)
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
    if as_json:
        print_json_page(reports)
    else:
        print_out("\n\n".join(part for report in reports for part in _describe(report)))
    print_err("Stored. Recipes on this kind of hardware use it from their next job on.")
    if len(nodes) > 1 and all(report["span"] == "host" for report in reports):
        print_err("All ranks were on one host. To tune the network too, raise --ranks or --cpus.")


def _sizes(largest: str) -> list[int]:
    """Return the message sizes to measure: the powers of two up to `largest`, rounded up."""
    try:
        most = parse_bytes(largest)
    except ValueError as error:
        raise CommandError(f"--largest: {error}", BAD_INPUT) from None
    if not size_limits.KIB <= most <= 1024 * size_limits.MIB:
        raise CommandError("--largest must be from 1KiB to 1GiB", BAD_INPUT)
    return [2**bits for bits in range(_SMALLEST_BITS, (int(most) - 1).bit_length() + 1)]


def _nodes(watcher: ExperimentWatcher) -> list[wire.HeldNode]:
    """Wait until the cluster has nodes with CPUs, and return them."""
    backoff = Backoff(_NODES_SECONDS, first_delay=0.2, longest_delay=0.2)
    while True:
        cluster = watcher.call(Client.cluster)
        if nodes := [node for node in cluster["nodes"] if node["cpus"]]:
            return nodes
        if not backoff.wait():
            raise CommandError(cluster["reason"] or "the cluster has no node with CPUs")


def _resources(
    nodes: list[wire.HeldNode], ranks: int | None, cpus: float | None
) -> dict[str, float]:
    """Choose the ranks and the CPUs of each. With more ranks than CPUs, each gets a fraction."""
    total = sum(node["cpus"] for node in nodes)
    ranks = ranks or min(max(int(total / (cpus or 1)), 2), _MOST_DEFAULT_RANKS)
    shares = (1 / n for n in range(1, 101) if n * total >= ranks)
    cpus = cpus or int(100 * next(shares, 0.01)) / 100
    if sum(int(node["cpus"] / cpus + 1e-9) for node in nodes) < ranks:
        raise CommandError(
            f"{ranks} ranks of {cpus:g} CPUs do not fit the cluster's {total:g}", BAD_INPUT
        )
    return {"ranks": ranks, "cpus": cpus}


def _run(watcher: ExperimentWatcher, resources: dict[str, float], sizes: list[int]) -> list[Any]:
    spec = {
        "name": "tune-collectives",
        "trial": {"function": "rungway.trainers.collectives.tuning:main"},
        "space": {"sizes": sizes},
        "metric": "bytes",
        "max_steps": len(sizes),
        "scheduler": "full",
        "sampler": "grid",
        "resources": resources,
    }
    key, shown = uuid.uuid4().hex, ""
    id = watcher.call(lambda client: client.create(spec, key=key))["id"]
    try:
        while (found := watcher.call(lambda c: c.experiment(id)))["state"] not in wire.ENDED:
            at = min(found["steps"], len(sizes) - 1)
            doing = (
                f"{at + 1}/{len(sizes)}: {byte_size(sizes[at])} on up to {resources['ranks']} ranks"
            )
            line = found["reason"] or (doing if found["counts"]["running"] else shown)
            if line != shown:
                print_err(shown := line)
            time.sleep(0.3)
        if found["state"] != "finished":
            raise CommandError(f"the tuning is {found['state']}: {found['reason']}")
        with tempfile.TemporaryDirectory() as scratch:
            folder = watcher.call(lambda client: client.download_checkpoint(f"{id}-0", scratch))
            return list(json.loads((folder / TUNING_REPORT).read_bytes()))
    finally:
        watcher.call(lambda client: _remove(client, id))


def _remove(client: Client, id: str) -> None:
    if client.experiment(id)["state"] not in wire.ENDED:
        client.cancel(id)
    client.delete(id)


def _describe(report: dict[str, Any]) -> Iterator[str]:
    parts = report["collectives"]
    where = "within one host" if report["span"] == "host" else "across hosts"
    yield f"{report['hardware']}, {where}"
    yield table(
        ["model", "parameters", *(f"error in {collective}" for collective in parts)],
        (
            [name, parameters, *(f"{part['model_errors'][name]:.0%}" for part in parts.values())]
            for name, parameters in report["models"].items()
        ),
    )
    for collective, part in parts.items():
        yield (
            f"{collective}: {part['speed_up']:.1f} times as fast as gloo's own. {part['measured']} "
            f"measurements were made, and {part['skipped']} skipped as too slow to win."
        )
        yield table(
            ["function", "leaves", "mean penalty", "worst penalty", "used"],
            (
                [name, found["leaves"]]
                + [f"{found[key]:.1%}" for key in ("mean_penalty", "worst_penalty")]
                + ["yes" * (name == part["used"])]
                for name, found in part["functions"].items()
            ),
        )
        yield _decision_map(report["profile"], collective)


def _decision_map(profile: dict[str, Any], collective: str) -> str:
    """Draw the chosen method for each number of ranks and each message size."""
    rows = {row["ranks"]: row["methods"][collective] for row in reversed(profile["rows"])}
    names = sorted({name for methods in rows.values() for name in methods} - {"gloo"})
    marks = {"gloo": "."} | dict(zip(names, string.ascii_uppercase, strict=False))
    lines = ["ranks"]
    lines += [f"{ranks:5}  " + " ".join(marks[m] for m in row) for ranks, row in rows.items()]
    lines.append(" " * 7 + "".join(byte_size(size).ljust(8) for size in profile["sizes"][::4]))
    lines.append("   ".join(f"{mark} {name}" for name, mark in marks.items()))
    return "\n".join(line.rstrip() for line in lines)
