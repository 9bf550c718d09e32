"""Retrying, adding and stopping trials."""

from rungway import wire
from rungway.cli.connect import connect
from rungway.cli.errors import BAD_INPUT, CommandError
from rungway.cli.lifecycle import apply_change
from rungway.cli.lookup import find_experiment, find_named_trial, read_params
from rungway.client import Client
from rungway.common.terminal import print_err, print_out


def retry(reference: str, numbers: list[int] | None, wait: bool) -> None:
    def send(client: Client) -> wire.Experiment:
        retried = client.retry(find_experiment(client, reference)["id"], numbers)
        listed = ", ".join(map(str, retried["numbers"][:20])) + ", ..." * bool(
            retried["numbers"][20:]
        )
        print_err(f"Running again: trials {listed}." if listed else "No failed trial is left.")
        return retried["experiment"]

    apply_change(send, wait)


def add(reference: str, text: str, parent: str | None, wait: bool) -> None:
    params = read_params(text)

    def send(client: Client) -> wire.Experiment:
        id = find_experiment(client, reference)["id"]
        known = client.experiment(id)["trials"]
        source = parent if parent is None or parent.isdecimal() else _trial_id(client, parent)
        trial = client.add(id, params, parent=source)
        listed = ", ".join(f"{name}={value}" for name, value in trial["params"].items())
        what = "Added trial" if trial["number"] >= known else "This was added before, as trial"
        origin = f", from step {trial['start_step']} of {trial['parent']}" if parent else ""
        print_err(f"{what} {trial['id']}{origin}: {listed}")
        return client.experiment(id)

    apply_change(send, wait)


def _trial_id(client: Client, reference: str) -> str:
    if trial := find_named_trial(client, reference):
        return trial["id"]
    raise CommandError(f"{reference!r} is not a trial; give one such as {reference}-3", BAD_INPUT)


def stop(reference: str, number: int | None) -> None:
    with connect() as client:
        if number is not None:
            reference = f"{find_experiment(client, reference)['id']}-{number}"
        trial = client.stop(_trial_id(client, reference))
    print_out(f"Trial {trial['id']}: {trial['state']} at step {trial['step']}")
