"""The commands that start or change an experiment."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from rungway import wire
from rungway.cli.connect import connect
from rungway.cli.foreground import watch
from rungway.cli.lookup import find_experiment
from rungway.cli.results import no_service_hint
from rungway.client import Client
from rungway.common.terminal import print_err, print_out, print_warning


def submit(path: Path) -> None:
    from rungway.cli.specs import prepare

    spec, code, *_ = submission = prepare(path)
    with connect() as client:
        if code:
            client.upload_code(code)
        experiment = client.create(spec.as_json(), commit=submission.commit)
    print_out(experiment["id"])
    for warning in (*experiment["warnings"], *submission.warnings(is_local=False)):
        print_warning(warning)
    if not client.has_workers:
        print_err(no_service_hint(experiment["id"]))


def change_state(
    reference: str, action: Literal["pause", "resume", "cancel"], wait: bool = False
) -> None:
    apply_change(
        lambda client: getattr(client, action)(find_experiment(client, reference)["id"]), wait
    )


def apply_change(change: Callable[[Client], wire.Experiment], wait: bool) -> None:
    """Apply a change and print the new state, or with `wait` watch the experiment to its end."""
    if wait:
        watch(change, as_json=False)
        return
    with connect() as client:
        experiment = change(client)
    print_out(f"{experiment['name']} ({experiment['id']}): {experiment['state']}")
    if experiment["state"] == "running" and not client.has_workers:
        print_err(no_service_hint(experiment["id"]))
