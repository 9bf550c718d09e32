"""Plain output. Results go to standard output, and all else to standard error."""

import json
import re
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from rungway import wire
from rungway.common.goals import Goals
from rungway.common.templates import as_text
from rungway.common.usage import derived

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(text: str) -> str:
    """Users' text must not steer the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(text: str) -> None:
    print(inert(text), flush=True)


def tell(text: str) -> None:
    print(inert(text), file=sys.stderr, flush=True)


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Never wraps or cuts a cell, so that an id can always be copied or piped."""
    lines = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cell(value: object) -> str:
    text = f"{value:.5g}" if isinstance(value, float) else as_text(value)
    return inert(text).replace("\n", "\\n").replace("\t", "\\t")


def dashboard_line(link: str, is_exposed: bool) -> str:
    """Others may read a log, so it gets no pass to a service that they could reach."""
    if is_exposed:
        return f"Dashboard: {link.partition('?')[0]} (`rungway dashboard` signs in)"
    return f"Dashboard: {link}"


def date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def byte_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} GiB"


def searched_names(spec: dict[str, Any]) -> list[str]:
    return [name for name, entry in spec["space"].items() if isinstance(entry, dict)]


def standings(
    experiment: wire.Experiment, items: Sequence[wire.Standing], asked: Sequence[str] = ()
) -> str:
    """`asked` are more metrics to show."""
    if not items:
        return "No trial has a result."
    spec = experiment["spec"]
    searched, (first, *others) = (
        searched_names(spec),
        dict.fromkeys([*Goals.of(spec).names, *derived(spec)[-1:], *asked]),
    )
    places = ["rank", "front"] if "front" in items[0] else ["rank"]
    return table(
        [*places, "trial", "step", first, *others, *searched],
        (
            [*map(dict(item).get, places), item["trial_id"], item["step"], item["value"]]
            + [(item.get("usage", {}) | item["metrics"]).get(name, "-") for name in others]
            + [item["params"].get(name, "-") for name in searched]
            for item in items
        ),
    )


def board(experiment: wire.Experiment, page: wire.Leaderboard, asked: Sequence[str] = ()) -> str:
    if note := page.get("note"):
        return f"{note[0].upper()}{note[1:]}."
    text = standings(experiment, page["items"], asked)
    if pareto := page.get("pareto"):
        reference = ", ".join(f"{name} {value:.4g}" for name, value in pareto["reference"].items())
        reached = [each["step"] for each in pareto["front"]]
        first, last = min(reached), max(reached)
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        text += (
            f"\nPareto front: {len(pareto['front'])} at {steps}, with "
            f"its knee at {pareto['knee']}. "
            f"Hypervolume: {pareto['hypervolume']:.4g}, from {reference}."
        )
    return text


def spent(usage: wire.Usage) -> str:
    parts = [f"cost {usage['cost']:.4g}", f"{usage.get('cpu_seconds', 0):,.0f} CPU s"]
    parts += [f"{usage['gpu_seconds']:,.0f} GPU s"] if usage["gpu_seconds"] else []
    parts += [f"{usage['energy'] / 3600:.4g} Wh"] if "energy" in usage else []
    return ", ".join(parts)


def progress(experiment: wire.Experiment) -> str:
    limits = experiment["spec"]["limits"]
    counts = ", ".join(f"{count} {state}" for state, count in experiment["counts"].items() if count)

    def out_of(name: str) -> str:
        return f"/{limits[name]}" if name in limits else ""

    time = duration(experiment["seconds"])
    return (
        f"{experiment['trials']}{out_of('trials')} trials{f' ({counts})' if counts else ''}, "
        f"{experiment['steps']}{out_of('steps')} steps, "
        + (f"{time}/{duration(limits['time'])}" if "time" in limits else time)
        + (
            f", cost {experiment['usage'].get('cost', 0):.3g}{out_of('cost')}"
            if "cost" in limits
            else ""
        )
    )


def occupancy(cluster: wire.Cluster) -> str:
    nodes, holders = [], []
    for node in cluster["nodes"]:
        cpus, gpus = (sum(holder[kind] for holder in node["holders"]) for kind in ("cpus", "gpus"))
        name = node["id"][:8]
        nodes.append(
            [name, node["address"], f"{cpus:g}/{node['cpus']:g}", f"{gpus:g}/{node['gpus']:g}"]
        )
        for holder in node["holders"]:
            work = ", ".join(holder["trial_ids"]) or f"{holder['experiment_id']} (idle)"
            work += " (leaving)" * holder["is_leaving"]
            devices = ",".join(holder["devices"]) or "-"
            holders.append(
                [
                    name,
                    devices,
                    holder["gpus"],
                    holder["cpus"],
                    holder["owner"],
                    work,
                    holder["rank"],
                ]
            )
    waiting = [
        [
            w["experiment_id"],
            w["name"],
            w["owner"],
            w["priority"],
            w["weight"],
            f"{w['workers']}/{w['wanted']}",
            w["reason"],
        ]
        for w in cluster["waiting"]
    ]
    sections: list[tuple[list[str], Sequence[Sequence[object]]]] = [
        (["node", "address", "cpus held", "gpus held"], nodes),
        (["node", "devices", "gpus", "cpus", "owner", "trial", "rank"], holders),
        (["waiting", "name", "owner", "priority", "weight", "workers", "reason"], waiting),
    ]
    tables = [table(header, rows) for header, rows in sections if rows]
    return "\n\n".join(filter(None, [cluster["reason"], *tables]))
