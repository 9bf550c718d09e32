"""Probes the database every second, which keeps its lock, and holds the service's status."""

import logging
import math
import threading
import time
from collections.abc import Callable

from rungway.service.cluster.overview import ClusterOverview
from rungway.service.engine.engine import Engine
from rungway.service.errors import Unavailable

_log = logging.getLogger(__name__)

_PROBE_SECONDS = 1.0


class HealthMonitor:
    def __init__(self, engine: Engine, database_is_local: bool) -> None:
        self.is_stopping = False
        self.watched_at = -math.inf
        """When a dashboard last asked for data."""
        self.overview: Callable[[], ClusterOverview] = lambda: ClusterOverview(
            "no service is running"
        )
        self._engine = engine
        self._database_is_local = database_is_local
        self._probed_at = time.monotonic()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="health monitor", daemon=True)
        self._thread.start()

    def is_still_active(self) -> bool:
        """Return whether a recent probe shows that no standby has taken over."""
        return self._database_is_local or time.monotonic() - self._probed_at < 3 * _PROBE_SECONDS

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        is_out = False
        while not self._closing.wait(_PROBE_SECONDS):
            began = time.monotonic()
            try:
                self._engine.probe()
            except Unavailable as error:
                if not is_out:
                    _log.warning("work is paused: %s", error)
                is_out = True
            except Exception:
                _log.exception("the database could not be probed")
            else:
                if is_out:
                    _log.warning("the database is back, and work goes on")
                is_out, self._probed_at = False, began
