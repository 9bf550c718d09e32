"""Starting an experiment, or resuming an interrupted run of the same spec."""

import uuid
from collections.abc import Callable, Iterable
from os.path import getmtime
from typing import TYPE_CHECKING, Any

from rungway import wire
from rungway.client import Client
from rungway.common.terminal import ask, print_err, print_warning

if TYPE_CHECKING:
    from rungway.submission.prepare import Submission

Start = Callable[[Client], wire.Experiment]
"""Starts or resumes an experiment. It is called again after an outage, so it must be idempotent."""

_RECENT = 20  # experiments
_SCHEDULING_DEFAULTS = {"priority": 0, "weight": 1.0}


def start_or_resume(
    submission: "Submission", new: bool, new_option: str, may_ask: bool = False
) -> Start:
    """Return a `Start` that resumes an unfinished run of this spec, or else creates one.

    With `new`, it always creates one. `new_option` is how the user asks for that, such as `--new`,
    and is only used in a message. With `may_ask`, a user on a terminal is offered to go on with a
    search that differs only in its limits.
    """
    from rungway.spec.experiment import fingerprint

    spec, key = submission.spec, uuid.uuid4().hex
    document = spec.as_json()

    def matching(client: Client) -> Iterable[wire.Experiment]:
        if not submission.is_pickled:
            return client.experiments(mine=True, fingerprint=fingerprint(spec))
        return (e for e in client.experiments(mine=True) if _work(e["spec"]) == _work(document))

    def start(client: Client) -> wire.Experiment:
        for earlier in [] if new else matching(client):
            # An experiment from before `adaptive` has none, and goes on as it began.
            adaptive = earlier["spec"].get("adaptive", spec.adaptive)
            if earlier["state"] not in wire.ENDED and adaptive == spec.adaptive:
                print_err(
                    f"Going on with an interrupted run of this spec; {new_option} starts afresh."
                )
                if _scheduling(earlier["spec"]) != _scheduling(document):
                    client.amend(earlier["id"], **_scheduling(document))
                if earlier["spec"].get("trackers", []) != spec.trackers:
                    client.amend(earlier["id"], trackers=spec.trackers)
                return client.resume(earlier["id"])
        if not new and (continued := _with_new_limits(client, submission, may_ask)):
            return continued
        if submission.code:
            client.upload_code(submission.code)
        created = client.create(document, key=key, commit=submission.commit)
        for other in [] if new else client.experiments(mine=True, limit=5):
            is_unfinished = other["id"] != created["id"] and other["state"] not in wire.ENDED
            if is_unfinished and (change := _change_since(other, submission)):
                print_err(
                    f"{change} since {other['id']} began, so this starts afresh. "
                    f"`rungway resume {other['id']} --wait` resumes the old one."
                )
        return created

    return start


def _with_new_limits(
    client: Client, submission: "Submission", may_ask: bool
) -> wire.Experiment | None:
    """Go on with the latest search that differs only in its limits, if the user wants that."""
    document = submission.spec.as_json()
    limits = document["limits"]
    for other in client.experiments(mine=True, limit=_RECENT):
        spec, id = other["spec"], other["id"]
        has_code = submission.is_pickled or spec.get("code") == document.get("code")
        if not (has_code and _work(spec | {"limits": limits}) == _work(document)):
            continue
        if spec["limits"] == limits or other["state"] == "cancelled":
            return None
        found = f"Only the limits differ from those of {id}, which has {other['trials']} trials"
        answer = ask(f"{found}. Go on with it?") if may_ask else None
        if answer:
            client.amend(id, limits=dict.fromkeys(spec["limits"]) | limits)
            return client.resume(id) if other["state"] not in wire.ENDED else client.experiment(id)
        if answer is None:
            print_warning(f"{found}. This starts afresh; `rungway extend {id}` would go on with it")
        return None
    return None


def _change_since(other: wire.Experiment, submission: "Submission") -> str | None:
    """Say what has changed since `other` began, or return None if it seems unrelated."""
    spec = submission.spec
    if _work(other["spec"]) == _work(spec.as_json()):
        files = submission.files.items()
        newer = [n for n, path in files if path.is_file() and getmtime(path) > other["created_at"]]
        named = f" ({', '.join(newer[:3])}; .rungwayignore can leave files out)" if newer else ""
        return f"The uploaded files have changed{named}"
    is_named = spec.name != type(spec).model_fields["name"].default
    is_related = other["name"] == spec.name and (is_named or other["spec"].get("code") == spec.code)
    return "The spec or the code has changed" if is_related else None


def _scheduling(spec: dict[str, Any]) -> dict[str, object]:
    """Return a spec's priority and weight, which may change when a run is resumed."""
    return {key: spec.get(key, default) for key, default in _SCHEDULING_DEFAULTS.items()}


def _work(spec: dict[str, Any]) -> dict[str, Any]:
    """Return the keys that say what a spec trains, less the digest of its code."""
    return {
        key: value
        for key, value in spec.items()
        if key not in ("code", "adaptive", "trackers") and key not in _SCHEDULING_DEFAULTS
    }
