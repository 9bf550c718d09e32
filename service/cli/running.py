"""`rungway run`: start an experiment or go on with it, and follow it to its end."""

import contextlib
import signal
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from rungway import wire
from rungway.connection import Refused, Unreachable
from rungway.service.cli.client import Client
from rungway.service.cli.errors import FAILED, INTERRUPTED
from rungway.service.cli.progress import Progress
from rungway.service.cli.results import troubles
from rungway.service.cli.services import WorkingService
from rungway.service.cli.text import progress, say, say_json, standings, tell

_T = TypeVar("_T")

_OUTAGE_SECONDS = 300
_SAVE_SECONDS = 10


def run(path: Path, as_json: bool, new: bool) -> None:
    from rungway.service.cli.specs import prepare
    from rungway.spec.experiment import Spec, fingerprint

    spec, code = prepare(path)
    key = uuid.uuid4().hex

    def start(client: Client) -> wire.Experiment:
        alike = client.every("/experiments", fingerprint=fingerprint(spec), mine=True)
        for earlier in [] if new else alike:
            if earlier["state"] not in wire.ENDED:
                tell("Going on with an interrupted run of this spec; --new starts afresh.")
                claim = {"priority": spec.priority, "weight": spec.weight}
                if any(
                    earlier["spec"].get(key, Spec.model_fields[key].default) != claim[key]
                    for key in claim
                ):
                    client.connection.call("PATCH", f"/experiments/{earlier['id']}", claim)
                return client.command(earlier["id"], "resume")
        created = client.submit(spec.as_json(), code, key)
        for other in [] if new else client.get("/experiments", limit=5, mine=True)["items"]:
            is_unfinished = other["id"] != created["id"] and other["state"] not in wire.ENDED
            if is_unfinished and other["name"] == spec.name:
                tell(
                    f"The spec or the code differs from that of {other['id']}, so this starts "
                    f"afresh. `rungway resume {other['id']} --wait` goes on with the old one."
                )
        return created

    follow(start, as_json)


def follow(start: Callable[[Client], wire.Experiment], as_json: bool) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            signal.signal(number, signal.default_int_handler)
    with contextlib.closing(WorkingService()) as service:
        follower = _Follower(service)
        try:
            experiment = follower.follow(start)
        except KeyboardInterrupt:
            follower.interrupt()
            raise SystemExit(INTERRUPTED) from None
        follower.ask(lambda client: _print_outcome(client, experiment, as_json))
    if experiment["state"] != "finished":
        raise SystemExit(FAILED)


class _Follower:
    def __init__(self, service: WorkingService) -> None:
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
                        self._client.command(self._id, "resume")
                return question(self._client)
            except Unreachable as error:
                self._client = None
                if time.monotonic() > deadline or (self._service.is_remote and not self._id):
                    raise
                if self._id and not is_told:
                    tell(f"Lost the service, and will go on when it is back ({error})")
                    is_told = True
                time.sleep(0.2)

    def follow(self, start: Callable[[Client], wire.Experiment]) -> wire.Experiment:
        experiment = self.ask(start)
        id = self._id = experiment["id"]
        tell(f"Experiment {experiment['name']} ({id})")
        for warning in experiment["warnings"]:
            tell(f"Warning: {warning}")
        with contextlib.closing(Progress()) as display:
            leaders: list[wire.Standing] = []
            began = time.monotonic()
            while experiment["state"] not in wire.ENDED:
                if experiment["steps"]:
                    leaders = self.ask(lambda client: client.leaders(id, 5))["items"]
                display.show(experiment, leaders)
                # Often at first; later, asking would only take time from the trials.
                time.sleep(min(max((time.monotonic() - began) / 50, 0.03), 0.5))
                experiment = self.ask(lambda client: client.experiment(id))
        return experiment

    def interrupt(self) -> None:
        """Pause, so that nothing trains on unwatched, and give the trials a moment to save."""
        if self._id is None:
            tell("Interrupted before the experiment began.")
            return
        is_paused = False
        with contextlib.suppress(KeyboardInterrupt, Unreachable, Refused):
            if client := self._client:
                experiment = client.command(self._id, "pause")
                is_paused = True
                tell("Pausing: trials save at the end of their step. Ctrl-C again skips the wait.")
                deadline = time.monotonic() + _SAVE_SECONDS
                while experiment["counts"]["running"] and time.monotonic() < deadline:
                    time.sleep(0.05)
                    experiment = client.experiment(self._id)
        if not is_paused and self._service.is_remote:
            tell(f"It could not be paused, and may train on; try `rungway pause {self._id}`.")
        tell(f"Interrupted. To go on, run the same command, or `rungway resume {self._id} --wait`.")


def _print_outcome(client: Client, experiment: wire.Experiment, as_json: bool) -> None:
    id = experiment["id"]
    notes = [f"{experiment['state'].capitalize()}: {progress(experiment)}"]
    notes += [f"Reason: {experiment['reason']}"] if experiment["reason"] else []
    notes += troubles(client, experiment)
    if as_json:
        items = list(client.every(f"/experiments/{id}/leaderboard"))
        tell("\n".join(notes))
        say_json({"items": items, "next": None})
        return
    leaders = client.leaders(id, 10)["items"]
    location = client.trial(leaders[0]["trial_id"])["checkpoint_url"] if leaders else None
    tell("\n".join(notes))
    if leaders:
        say(standings(experiment, leaders))
        say(f"Best checkpoint: {location or 'none, as the trial saved nothing'}")
