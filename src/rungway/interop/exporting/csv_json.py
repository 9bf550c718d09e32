"""Exporting to CSV and JSON."""

import csv
import json
import math
import re
from typing import IO

from rungway import wire
from rungway.client import Client
from rungway.common.templates import as_text
from rungway.common.terminal import escape_controls
from rungway.interop.table import tabulate

JSON_FORMAT = 1
# What a spreadsheet would run as a formula, or turn into a number or a date: =1+1, 007, 1e5, 3-4.
_NOT_PLAIN = re.compile(r"[\t\r\n']|\s*[=+\-@]|\s*[\d.$][\d\s.,:/%-]*(e[+-]?\d+)?\s*$", re.I)


def write_csv(client: Client, experiment: wire.Experiment, file: IO[str], history: bool) -> None:
    table = tabulate(client, experiment, history)
    writer = csv.writer(file)
    shown = escape_controls if file.isatty() else str
    writer.writerow(map(shown, table.columns))
    writer.writerows((shown(_cell(value)) for value in row) for row in table.rows)


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf" if value > 0 else "'-Inf"
    if isinstance(value, int | float):
        return as_text(value)
    text = as_text(value)
    return f"'{text}" if _NOT_PLAIN.match(text) else text


def write_json(client: Client, experiment: wire.Experiment, file: IO[str]) -> None:
    document = {
        "format": JSON_FORMAT,
        "experiment": experiment,
        "leaderboard": client.leaderboard(experiment["id"]),
        "trials": list(client.records(experiment["id"], history=True)),
    }
    file.write(json.dumps(document, allow_nan=False) + "\n")
