"""Calls the operator's webhook when a search ends, fails or cannot get workers."""

import html
import json
import logging
import threading
import time
import urllib.request

from rungway import wire
from rungway.service.engine.engine import Engine
from rungway.service.store.views import Views

_log = logging.getLogger(__name__)

_ROUND_SECONDS = 1
_TIMEOUT_SECONDS = 5
_RETRY_SECONDS = 30
_STARVED_SECONDS = 120  # Starting Ray and loading code can take a minute.
_LONGEST_REASON = 500


class Webhook:
    """An end is marked in the database, so it is told at least once, whatever crashes."""

    def __init__(self, url: str, engine: Engine, views: Views) -> None:
        self._url, self._engine, self._views = url, engine, views
        self._starved_since: dict[str, float] = {}
        self._closing = threading.Event()
        engine.transactions.announces = True
        self._thread = threading.Thread(target=self._run, name="webhook", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Try once more to tell what is left, and stop."""
        self._closing.set()
        self._thread.join(2 * _TIMEOUT_SECONDS)

    def _run(self) -> None:
        is_last, seconds = False, _ROUND_SECONDS
        while not is_last:
            is_last, seconds = self._closing.wait(seconds), _ROUND_SECONDS
            try:
                self._tell_ends()
                self._tell_starvation()
            except Exception as error:
                # The address is a secret, and an error's text may hold it.
                status = getattr(error, "code", "")
                _log.warning("could not call the webhook: %s %s", type(error).__name__, status)
                seconds = _RETRY_SECONDS

    def _tell_ends(self) -> None:
        for ended in self._engine.unannounced():
            experiment = self._views.experiment(ended.id)
            if experiment["state"] == ended.state:
                self._post(experiment, ended.state, f"has {ended.state}")
            with self._engine.row(ended.id) as row:
                # If it has been extended and has ended again meanwhile, that end is still to tell.
                row.is_unannounced &= (row.state, row.seconds) != (ended.state, ended.seconds)

    def _tell_starvation(self) -> None:
        now, starved = time.monotonic(), {}
        for id in list(self._engine.transactions.active):
            experiment = self._views.experiment(id)
            is_waiting = experiment["state"] == "running" and experiment["reason"]
            if is_waiting and not experiment["counts"]["running"]:
                starved[id] = self._starved_since.get(id, now)
                if now - starved[id] >= _STARVED_SECONDS:
                    self._post(experiment, "waiting", "cannot get workers")
                    starved[id] = self._starved_since[id] = float("inf")
        self._starved_since = starved

    def _post(self, experiment: wire.Experiment, event: str, what: str) -> None:
        id, reason = experiment["id"], (experiment["reason"] or "")[:_LONGEST_REASON]
        text = f"The search {experiment['name']} ({id}) {what}" + (
            f": {reason}." if reason else "."
        )
        for best in self._views.leaderboard(id, 1)["items"]:
            text += (
                f" Best {experiment['spec']['metric']}: {best['value']:.5g}, by {best['trial_id']}."
            )
        # Slack would read a name such as <!channel> as a command.
        body = {"text": html.escape(text, quote=False), "mrkdwn": False}
        body |= {"event": event, "experiment_id": id}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._url, json.dumps(body).encode(), headers)
        urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS).close()
