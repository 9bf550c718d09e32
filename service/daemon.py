"""Runs the whole service, from locking the home folder to releasing it.

`rungway serve` runs it in the foreground. `rungway run` starts it as this module, in a process of
its own that stays for as long as any `run` uses the home.
"""

import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from rungway.common.errors import StartupError
from rungway.common.home import Home, ServiceAddress
from rungway.common.settings import Settings, read_settings, storage_at
from rungway.common.storage import StorageRefused, StorageUnavailable
from rungway.service.cluster.cluster import NoCluster, RayCluster
from rungway.service.cluster.messages import WarmUp
from rungway.service.errors import Unavailable
from rungway.service.former_storage import carry_over

if TYPE_CHECKING:
    from rungway.service.store.database import Database

_log = logging.getLogger("rungway.service.daemon")

HOME_IS_HELD = 75  # an exit code
_DRAIN_SECONDS = 5
_LINGER_SECONDS = 3  # for an open dashboard to see how the last search ended


class HomeIsHeld(StartupError):
    pass


def tune_interpreter() -> None:
    # After each round trip to PostgreSQL, the writer must win Python's lock back from the routes.
    sys.setswitchinterval(0.0002)
    gc.set_threshold(5000)  # A full collection stops every thread, and this makes them rare.


def serve(
    settings: Settings,
    host: str,
    port: int,
    embedded: bool = False,
    on_ready: Callable[[str], None] = lambda url: None,
    has_ray: bool = True,
) -> None:
    """Serve until a signal arrives, standing by whenever another service is active."""
    _configure_logs(settings)
    tune_interpreter()
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    home = Home(settings.home)
    with _hold(home), contextlib.ExitStack() as cleanup:
        cluster = _started_cluster(settings, has_ray)
        cleanup.callback(lambda: cluster.stop())
        # These imports take a second or two, which Ray now spends starting.
        from rungway.service.server import listen, open_database
        from rungway.service.standby import become_active

        _check_access(settings)
        if former := settings.former_storage_url:
            source = storage_at(former, "RUNGWAY_FORMER_STORAGE_URL")
            carry_over(source, storage_at(settings.storage_url))
        if has_ray and settings.slurm and settings.slurm.needs_srun and host == "127.0.0.1":
            host = settings.slurm.own_address()
        listener = cleanup.enter_context(listen(host, port))
        database = (
            open_database(settings) if embedded else become_active(settings, listener, stopping)
        )
        while database:
            is_deposed = _serve_term(
                settings, home, cluster, database, listener, stopping, embedded, on_ready
            )
            if not is_deposed:
                return
            if embedded:
                raise StartupError("another service has taken the database over")
            cluster = _started_cluster(settings, has_ray)
            database = become_active(settings, listener, stopping, waits_for_database=True)


def _check_access(settings: Settings) -> None:
    """Refuse to start with a remote store that will never take a checkpoint."""
    if (storage := storage_at(settings.storage_url)).is_remote:
        try:
            storage.write("checked", b"yes")
        except StorageRefused as error:
            raise StartupError(str(error)) from None
        except StorageUnavailable as error:
            _log.warning("%s", error)


def _started_cluster(settings: Settings, has_ray: bool) -> RayCluster:
    cluster = RayCluster(settings) if has_ray else NoCluster(settings)
    cluster.start()
    return cluster


def _serve_term(
    settings: Settings,
    home: Home,
    cluster: RayCluster,
    database: "Database",
    listener: socket.socket,
    stopping: threading.Event,
    embedded: bool,
    on_ready: Callable[[str], None],
) -> bool:
    """Serve as the active service. Return whether that ended because another took over."""
    from rungway.service.cluster.allocator import Allocator
    from rungway.service.server import Server
    from rungway.service.trackers.mirror import Mirrors

    token = settings.token or home.token()
    with contextlib.ExitStack() as cleanup:
        try:
            server = cleanup.enter_context(Server(settings, token, listener.dup(), database))
            if not embedded:
                server.build_routes()
                server.engine.activate_all()
                server.engine.sweep_all()
        except Unavailable:
            cluster.stop()
            return True
        mirrors = Mirrors(server.views, server.storage, home.folder, server.engine.replace_warning)
        cleanup.callback(mirrors.close)
        cleanup.callback(cluster.stop)  # Workers go first, so that none is left calling.
        url, (host, port) = settings.advertise_url or server.url, listener.getsockname()[:2]
        is_spread = settings.ray_address or (settings.slurm and settings.slurm.needs_srun)
        if is_spread and not settings.advertise_url and host in ("0.0.0.0", "::"):
            url = f"http://{socket.gethostname()}:{port}"
        allocator = Allocator(server.engine, cluster, settings, url, database.deployment)
        server.monitor.overview = lambda: allocator.overview
        allocator.start()
        cleanup.callback(allocator.close)
        if not (embedded or settings.ray_address):  # Others may want an outside cluster's CPUs.
            cluster.send(WarmUp(kind="warm up", storage_url=settings.storage_url))
        gc.freeze()  # The collector need not walk what was imported, time after time.
        job = settings.slurm.job if settings.slurm else None
        home.publish(ServiceAddress(server.url, os.getpid(), embedded, job))
        cleanup.callback(home.withdraw)
        _log.info("serving at %s", server.url, extra={"url": server.url})
        on_ready(server.url)

        needed_at = time.monotonic()
        while not stopping.wait(0.1):
            if not embedded or home.has_runs():
                needed_at = time.monotonic()
            elif time.monotonic() > min(server.monitor.watched_at, needed_at) + _LINGER_SECONDS:
                break
            if allocator.failure:
                raise StartupError(allocator.failure)
            if database.is_deposed:
                return True
        home.withdraw()
        server.monitor.is_stopping = True
        if not settings.ray_address:  # On an outside cluster, trials train on.
            stopping.clear()  # A second signal cuts the wait short.
            server.engine.drain()
            deadline = time.monotonic() + _DRAIN_SECONDS
            while server.engine.is_busy and time.monotonic() < deadline and not stopping.wait(0.05):
                pass
        return False


def _configure_logs(settings: Settings) -> None:
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        from pythonjsonlogger.json import JsonFormatter

        names = {"levelname": "level", "name": "logger"}
        handler.formatter = JsonFormatter(
            [*names, "message"], rename_fields=names, timestamp="time"
        )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("rungway").setLevel(settings.log_level.upper())


def _hold(home: Home) -> contextlib.ExitStack:
    """Lock the home folder, waiting for a short-lived holder to release it."""
    # A holder with no address is a passing command, or a service that is starting or stopping.
    deadline = time.monotonic() + 30
    while (held := home.hold()) is None:
        if address := home.address():
            raise HomeIsHeld(f"another service holds {home.folder}, at {address.url}")
        if time.monotonic() > deadline:
            raise HomeIsHeld(f"another process holds {home.folder}")
        time.sleep(0.05)
    return held


if __name__ == "__main__":
    try:
        serve(read_settings(), "127.0.0.1", 0, embedded=True)
    except HomeIsHeld:
        sys.exit(HOME_IS_HELD)
    except StartupError as error:
        sys.exit(str(error))
