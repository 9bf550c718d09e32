"""An experiment as one table, for a data frame or a spreadsheet."""

import math
from typing import Any, NamedTuple

from rungway import wire
from rungway.client import Client

_FIRST_COLUMNS = ("rank", "number", "trial_id", "state", "step", "value")
_LAST_COLUMNS = ("seconds", "origin", "parent", "reason")


class TrialTable(NamedTuple):
    columns: list[str]
    rows: list[list[Any]]


def tabulate(client: Client, experiment: wire.Experiment, history: bool) -> TrialTable:
    """Build a row for each trial, best first, or with `history` a row for each step.

    The columns of parameters and metrics have a prefix, so that their names cannot clash.
    """
    records = list(client.records(experiment["id"], history=history))
    if history:
        first, last = ["number", "trial_id", "step"], []
        rows = [
            {"number": record["number"], "trial_id": record["id"], "step": report["step"]}
            | _prefixed(record["params"], report["metrics"])
            for record in records
            for report in record["history"]
        ]
    else:
        first, last = list(_FIRST_COLUMNS), list(_LAST_COLUMNS)
        ranks = {
            repeat["trial_id"]: standing["rank"]
            for standing in client.leaderboard(experiment["id"])
            for repeat in standing.get("repeats", [standing])
        }
        records.sort(key=lambda record: ranks.get(record["id"], math.inf))
        rows = [_summary(record, ranks.get(record["id"])) for record in records]
    names = dict.fromkeys(f"params.{name}" for name in experiment["spec"]["space"])
    names |= dict.fromkeys(name for row in rows for name in row if "." in name)
    params, metrics, notes, usage = (
        [name for name in names if name.startswith(part)]
        for part in ("params.", "metrics.", "notes.", "usage.")
    )
    columns = [*first, *params, *metrics, *last, *usage, *notes]
    return TrialTable(columns, [[row.get(column) for column in columns] for row in rows])


def _summary(record: wire.Record, rank: int | None) -> dict[str, Any]:
    parent, value = record["parent"], record["value"]
    return {
        "rank": rank,
        "number": record["number"],
        "trial_id": record["id"],
        "state": record["state"],
        "step": record["step"],
        "value": None if value is None else float(value),
        "seconds": sum(attempt["seconds"] for attempt in record["attempts"]),
        "origin": record["origin"],
        "parent": parent and int(parent.rpartition("-")[2]),
        "reason": record["reason"],
        **{f"usage.{name}": amount for name, amount in record.get("usage", {}).items()},
        **{f"notes.{name}": value for name, value in record.get("notes", {}).items()},
    } | _prefixed(record["params"], record["metrics"])


def _prefixed(params: wire.Params, metrics: wire.Metrics) -> dict[str, Any]:
    return {f"params.{name}": value for name, value in params.items()} | {
        f"metrics.{name}": float(value) for name, value in metrics.items()
    }
