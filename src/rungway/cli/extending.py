"""`rungway extend`: reading the change, and saying what it leaves out."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rungway import wire
from rungway.cli.errors import BAD_INPUT, CommandError
from rungway.cli.lifecycle import apply_change
from rungway.cli.lookup import find_experiment
from rungway.cli.specs import prepare, read_spec_document
from rungway.client import Client
from rungway.common.terminal import ask, print_err, print_warning
from rungway.spec.errors import SpecError
from rungway.submission.prepare import Submission

_FLAGS = {"limits": "--trials, --time and so on", "max_steps": "--max-steps", "trial": "--code"}
_FLAGS |= {"space": "--space", "forbid": "--space", "resources": "--layout", "parallel": "--layout"}
_FLAGS |= {"priority": "--priority", "weight": "--weight", "name": "`rungway rename`"}


class Files(NamedTuple):
    """The spec files that the options name."""

    space: Path | None
    layout: Path | None
    code: Path | None


def _read_blocks(path: Path, required: str, optional: str, absent: object) -> dict[str, object]:
    """Read two blocks from a spec file. A missing `optional` one becomes `absent`."""
    document = read_spec_document(path)
    if not document.get(required):
        raise CommandError(f"{path} has no `{required}`", BAD_INPUT)
    return {required: document[required], optional: document.get(optional) or absent}


def extend(
    reference: str, change: dict[str, Any], files: Files, wait: bool, is_confirmed: bool
) -> None:
    if not (any(change.values()) or change.keys() - {"limits"} or any(files)):
        raise CommandError("name a change, such as --trials 100, --time 2h or --space", BAD_INPUT)
    change |= _read_blocks(files.space, "space", "forbid", []) if files.space else {}
    change |= _read_blocks(files.layout, "resources", "parallel", None) if files.layout else {}
    submission = prepare(files.code) if files.code else None

    def amend(client: Client) -> wire.Experiment:
        before = find_experiment(client, reference)
        low = "" if is_confirmed else "; ".join(_limits_below_use(before, change["limits"]))
        if low and ask(f"Limits are totals, and {low}. That ends the search. Go on?") is False:
            raise CommandError("nothing was changed")
        if submission and submission.code:
            client.upload_code(submission.code)
        code = submission.as_new_code() if submission else {}
        experiment = client.amend(before["id"], **change, **code)
        for path in dict.fromkeys(filter(None, files)):
            for warning in _left_out(path, experiment, submission if path == files.code else None):
                print_warning(warning)
        if submission:
            print_err(_code_line(before, experiment))
        for warning in experiment["warnings"] if not wait else ():
            if warning not in before["warnings"]:
                print_warning(warning)
        if experiment["state"] in wire.ENDED and (change["limits"] or not submission):
            print_err(
                f"These limits leave no work. They are totals, and it has used "
                f"{experiment['trials']} trials, {experiment['steps']} steps and "
                f"{experiment['seconds']:.0f} s. {experiment['reason'] or ''}"
            )
        return experiment

    apply_change(amend, wait)


def _limits_below_use(experiment: wire.Experiment, limits: Mapping[str, Any]) -> Iterator[str]:
    from rungway.spec.experiment import parse_amendment

    used = {"trials": experiment["trials"], "steps": experiment["steps"]}
    amounts = used | {"time": experiment["seconds"], "cost": experiment["usage"].get("cost", 0)}
    asked = parse_amendment({"limits": limits}).limits
    for name, amount in amounts.items():
        if (getattr(asked, name, None) or amount) < amount:
            yield f"--{name} {limits[name]} is below the {amount:g} that it has used"


def _code_line(before: wire.Experiment, after: wire.Experiment) -> str:
    if len(after["versions"]) == len(before["versions"]):
        return "The code is the same as before."
    failed = after["counts"]["failed"]
    hint = f" `rungway retry {after['id']}` runs the {failed} failed trials again." * bool(failed)
    return f"Later jobs run version {len(after['versions'])} of the code.{hint}"


def _left_out(path: Path, experiment: wire.Experiment, sent: Submission | None) -> Iterator[str]:
    """Say where a spec file, or the code beside it, differs from the changed experiment."""
    stored, given, whole = experiment["spec"], read_spec_document(path), sent
    with contextlib.suppress(SpecError, CommandError):  # The file may hold only a part of a spec.
        whole = whole or prepare(path)
    filled = whole.spec.as_json() if whole else given
    keys = [key for key in given if key != "code" and filled.get(key) != stored.get(key)]
    if keys:
        named = ", ".join(f"{key} (use {_FLAGS[key]})" if key in _FLAGS else key for key in keys)
        yield f"these keys of {path} differ from the search's, and were not taken: {named}"
    if whole and whole.spec.code != stored.get("code") and not sent:
        yield f"the code beside {path} has changed, and the search runs the old; --code sends it"
