"""Finding the experiment or the trial that a user names."""

import json
import re
from typing import Literal

from rungway import wire
from rungway.cli.errors import BAD_INPUT, CommandError
from rungway.client import Client
from rungway.common.errors import StartupError
from rungway.common.http import Refused, Unreachable
from rungway.service.errors import Unavailable


def find_experiment(client: Client, reference: str | None) -> wire.Experiment:
    """Find an experiment by id, id prefix or name. A shared name, or none, gives the newest."""
    if reference is None:
        for newest in client.experiments(limit=1):
            return newest
        raise CommandError("there are no experiments yet; start one with `rungway run SPEC`")
    if re.fullmatch("[0-9a-f]+", reference):
        try:
            return client.experiment(reference)
        except Refused as refusal:
            if refusal.status != 404:
                raise
    known = list(client.experiments())
    named = [experiment for experiment in known if experiment["name"] == reference]
    prefixed = [experiment for experiment in known if experiment["id"].startswith(reference)]
    if named or (reference and len(prefixed) == 1):
        return (named or prefixed)[0]
    problem = "several experiments start with" if prefixed else "there is no experiment"
    raise CommandError(f"{problem} {reference!r}; see `rungway list`")


def completions(start: str) -> list[str]:
    """Return ids and names for shell completion, with no errors and none that needs quoting."""
    try:
        with Client(patience=0, timeout=2) as client:
            known = list(client.experiments(limit=200))
    except (Refused, StartupError, Unavailable, Unreachable):
        return []
    words = dict.fromkeys(word for each in known for word in (each["id"], each["name"]))
    return [word for word in words if word.startswith(start) and re.fullmatch(r"\w[\w.-]*", word)]


def find_named_trial(client: Client, reference: str) -> wire.TrialDetail | None:
    """Find the trial that `EXPERIMENT-NUMBER` names, unless an experiment has that whole name."""
    if re.fullmatch("[0-9a-f]{10}-[0-9]+", reference):
        return client.trial(reference)
    parts = re.fullmatch("(.+)-([0-9]+)", reference)
    if not parts or any(each["name"] == reference for each in client.experiments()):
        return None
    return client.trial(f"{find_experiment(client, parts[1])['id']}-{parts[2]}")


def read_params(text: str) -> wire.Params:
    """Read the value of `--params`."""
    try:
        params = json.loads(text)
        if not isinstance(params, dict):
            raise ValueError("it is not a mapping")
    except ValueError as error:
        raise CommandError(
            f"--params takes JSON in quotes, such as '{{\"lr\": 0.01}}': {error}", BAD_INPUT
        ) from None
    return params


def find_trial(
    client: Client, reference: str | None, number: int | None, by: Literal["last", "best"] = "last"
) -> wire.TrialDetail:
    """Find a trial by its id, or by experiment and number. With no number, take the best one."""
    if reference and number is None and (trial := find_named_trial(client, reference)):
        return trial
    id = find_experiment(client, reference)["id"]
    if number is not None:
        return client.trial(f"{id}-{number}")
    for leader in client.leaderboard(id, by=by, limit=1):
        return client.trial(leader["trial_id"])
    raise CommandError(f"experiment {id} has no best trial; name a trial, such as {id}-0")
