"""Starting an experiment or going on with it, and following it to its end."""

import contextlib
import sys
import time
import uuid
from collections.abc import Callable, Iterable
from os.path import getmtime
from typing import TYPE_CHECKING, Any, TypeVar

from rungway import wire
from rungway.client import Client
from rungway.common.http import Refused, Unreachable
from rungway.common.terminal import dashboard_line, progress, tell
from rungway.launch.progress import ProgressDisplay
from rungway.launch.services import WorkingService

if TYPE_CHECKING:
    from rungway.launch.submission import Submission

_T = TypeVar("_T")
Start = Callable[[Client], wire.Experiment]

_OUTAGE_SECONDS = 300
_SAVE_SECONDS = 10
_CLAIM = {"priority": 0, "weight": 1.0}


def starter(submission: "Submission", new: bool, afresh: str) -> Start:
    """`afresh` is how this caller's user asks for a new experiment."""
    from rungway.spec.experiment import fingerprint

    spec, key = submission.spec, uuid.uuid4().hex
    document = spec.as_json()

    def alike(client: Client) -> Iterable[wire.Experiment]:
        if not submission.is_pickled:
            return client.experiments(mine=True, fingerprint=fingerprint(spec))
        return (e for e in client.experiments(mine=True) if _work(e["spec"]) == _work(document))

    def start(client: Client) -> wire.Experiment:
        for earlier in [] if new else alike(client):
            if earlier["state"] not in wire.ENDED:
                tell(f"Going on with an interrupted run of this spec; {afresh} starts afresh.")
                if _claim(earlier["spec"]) != _claim(document):
                    client.amend(earlier["id"], **_claim(document))
                return client.resume(earlier["id"])
        if submission.code:
            client.upload_code(submission.code)
        created = client.create(document, key=key)
        for other in [] if new else client.experiments(mine=True, limit=5):
            is_unfinished = other["id"] != created["id"] and other["state"] not in wire.ENDED
            if is_unfinished and (change := _change_since(other, submission)):
                tell(
                    f"{change} since {other['id']} began, so this starts afresh. "
                    f"`rungway resume {other['id']} --wait` goes on with the old one."
                )
        return created

    return start


def _change_since(other: wire.Experiment, submission: "Submission") -> str | None:
    """None if the other seems to be unrelated."""
    spec = submission.spec
    if _work(other["spec"]) == _work(spec.as_json()):
        files = submission.files.items()
        newer = [n for n, path in files if path.is_file() and getmtime(path) > other["created_at"]]
        named = f" ({', '.join(newer[:3])}; .rungwayignore can leave files out)" if newer else ""
        return f"The uploaded files have changed{named}"
    is_named = spec.name != type(spec).model_fields["name"].default
    is_related = other["name"] == spec.name and (is_named or other["spec"].get("code") == spec.code)
    return "The spec or the code has changed" if is_related else None


def _claim(spec: dict[str, Any]) -> dict[str, object]:
    return {key: spec.get(key, default) for key, default in _CLAIM.items()}


def _work(spec: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in spec.items() if key != "code" and key not in _CLAIM}


class Follower:
    def __init__(self, service: WorkingService, is_quiet: bool = False) -> None:
        self._is_quiet = is_quiet
        self._service = service
        self._client: Client | None = None
        self._id: str | None = None

    def ask(self, question: Callable[[Client], _T]) -> _T:
        """Rides out a restart of the service. One at a wrong address is reported at once."""
        deadline = time.monotonic() + _OUTAGE_SECONDS
        is_told = False
        while True:
            try:
                if self._client is None:
                    self._client = self._service.connect()
                    # An embedded service drives only what it is asked for.
                    if self._id and self._client.experiment(self._id)["state"] == "running":
                        self._client.resume(self._id)
                return question(self._client)
            except Unreachable as error:
                self._client = None
                if time.monotonic() > deadline or (self._service.is_remote and not self._id):
                    raise
                if self._id and not is_told:
                    tell(f"Lost the service, and will go on when it is back ({error})")
                    is_told = True
                time.sleep(0.2)

    def follow(self, start: Start) -> wire.Experiment:
        try:
            return self._watch(start)
        except KeyboardInterrupt:
            self._interrupt()
            raise

    def _watch(self, start: Start) -> wire.Experiment:
        experiment = self.ask(start)
        id = self._id = experiment["id"]
        if not self._is_quiet:
            tell(f"Experiment {experiment['name']} ({id})")
            self._tell_link(id)
        told: set[str] = set()
        with contextlib.closing(ProgressDisplay()) as display:
            leaders: list[wire.Standing] = []
            began = time.monotonic()
            while experiment["state"] not in wire.ENDED:
                for warning in experiment["warnings"]:
                    if warning not in told:
                        display.close()  # It is drawn again below the warning.
                        tell(f"Warning: {warning}")
                        told.add(warning)
                if not self._is_quiet:
                    if experiment["steps"]:
                        leaders = self.ask(lambda client: client.leaderboard(id, limit=5))
                    display.show(experiment, leaders)
                # Often at first; later, asking would only take time from the trials.
                time.sleep(min(max((time.monotonic() - began) / 50, 0.03), 0.5))
                experiment = self.ask(lambda client: client.experiment(id))
        return experiment

    def _tell_link(self, id: str) -> None:
        with contextlib.suppress(Refused):  # An older service has no dashboard.
            link = self.ask(lambda client: client.dashboard_link(id))
            is_exposed = self._service.is_remote and not sys.stderr.isatty()
            tell(dashboard_line(link, is_exposed))

    def _interrupt(self) -> None:
        """Pause, so that nothing trains on unwatched, and give the trials a moment to save."""
        if self._id is None:
            tell("Interrupted before the experiment began.")
            return
        is_paused = False
        with contextlib.suppress(KeyboardInterrupt, Unreachable, Refused):
            if client := self._client:
                experiment = client.pause(self._id)
                is_paused = True
                tell("Pausing: trials save at the end of their step. Ctrl-C again skips the wait.")
                deadline = time.monotonic() + _SAVE_SECONDS
                while experiment["counts"]["running"] and time.monotonic() < deadline:
                    time.sleep(0.05)
                    experiment = client.experiment(self._id)
        if not is_paused and self._service.is_remote:
            tell(f"It could not be paused, and may train on; try `rungway pause {self._id}`.")
        tell(f"Interrupted. To go on, run the same again, or `rungway resume {self._id} --wait`.")


def summary(client: Client, experiment: wire.Experiment) -> list[str]:
    notes = [f"{experiment['state'].capitalize()}: {progress(experiment)}"]
    notes += [f"Reason: {experiment['reason']}"] if experiment["reason"] else []
    return notes + troubles(client, experiment)


def troubles(client: Client, experiment: wire.Experiment) -> list[str]:
    lines = [f"Warning: {warning}" for warning in experiment["warnings"]]
    if count := experiment["counts"]["failed"]:
        failed = client.trials(experiment["id"], state="failed", limit=3)
        lines.append(f"{count} failed; `rungway logs TRIAL` shows more:")
        lines += [f"  {trial['id']}: {trial['reason']}" for trial in failed]
    return lines
