"""The commands that start or change an experiment."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from rungway import wire
from rungway.cli.connect import connect
from rungway.cli.errors import BAD_INPUT, CommandError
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
        experiment = client.create(spec.as_json())
    print_out(experiment["id"])
    for warning in (*experiment["warnings"], *submission.warnings(is_local=False)):
        print_warning(warning)
    if not client.has_workers:
        print_err(no_service_hint(experiment["id"]))


def change_state(
    reference: str, action: Literal["pause", "resume", "cancel"], wait: bool = False
) -> None:
    _change(lambda client: getattr(client, action)(find_experiment(client, reference)["id"]), wait)


def _read_blocks(path: Path, required: str, optional: str, absent: object) -> dict[str, object]:
    """Read two blocks from a spec file. A missing `optional` one becomes `absent`."""
    from rungway.cli.specs import read_spec_document

    document = read_spec_document(path)
    if not document.get(required):
        raise CommandError(f"{path} has no `{required}`", BAD_INPUT)
    return {required: document[required], optional: document.get(optional) or absent}


def extend(
    reference: str,
    limits: dict[str, object],
    scheduling: dict[str, object],
    space: Path | None,
    layout: Path | None,
    wait: bool,
) -> None:
    if not (limits or scheduling or space or layout):
        raise CommandError("name a change, such as --trials 100, --time 2h or --space", BAD_INPUT)
    change: dict[str, object] = {"limits": limits} | scheduling
    change |= _read_blocks(space, "space", "forbid", []) if space else {}
    change |= _read_blocks(layout, "resources", "parallel", None) if layout else {}

    def amend(client: Client) -> wire.Experiment:
        experiment = client.amend(find_experiment(client, reference)["id"], **change)
        if experiment["state"] in wire.ENDED:
            print_err(
                f"These limits leave no work. They are totals, and it has used "
                f"{experiment['trials']} trials, {experiment['steps']} steps and "
                f"{experiment['seconds']:.0f} s. {experiment['reason'] or ''}"
            )
        return experiment

    _change(amend, wait)


def _change(change: Callable[[Client], wire.Experiment], wait: bool) -> None:
    """Apply a change and print the new state, or with `wait` watch the experiment to its end."""
    if wait:
        watch(change, as_json=False)
        return
    with connect() as client:
        experiment = change(client)
    print_out(f"{experiment['name']} ({experiment['id']}): {experiment['state']}")
    if experiment["state"] == "running" and not client.has_workers:
        print_err(no_service_hint(experiment["id"]))
