"""The tables that `rungway cluster` prints."""

from collections.abc import Sequence

from rungway import wire
from rungway.common.terminal import table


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
