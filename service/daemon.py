"""The whole service, from taking the home to letting go of it.

`rungway serve` runs it in the foreground. `rungway run` starts it as this module, in a process of
its own that stays for as long as any `run` attends the home.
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
from typing import IO

from rungway.service.cluster.cluster import Cluster
from rungway.service.errors import StartupError
from rungway.service.home import Address, Home
from rungway.service.settings import Settings, read_settings

HOME_IS_HELD = 75  # an exit code
_DRAIN_SECONDS = 5


class HomeIsHeld(StartupError):
    pass


def serve(
    settings: Settings,
    host: str,
    port: int,
    embedded: bool = False,
    on_ready: Callable[[str], None] = lambda url: None,
) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    home = Home(settings.home)
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(_hold(home))
        cluster = Cluster(settings)
        cluster.start()
        cleanup.callback(cluster.stop)
        # These imports take a second or two, which Ray now spends starting.
        from rungway.service.cluster.allocator import Allocator
        from rungway.service.server import Server, listen

        listener = listen(host, port)
        server = cleanup.enter_context(Server(settings, settings.token or home.token(), listener))
        cleanup.callback(cluster.stop)  # Workers go first, so that none is left calling.
        url = settings.advertise_url or server.url
        if settings.ray_address and not settings.advertise_url and host in ("0.0.0.0", "::"):
            url = f"http://{socket.gethostname()}:{listener.getsockname()[1]}"
        allocator = Allocator(server.engine, cluster, settings, url)
        if not embedded:
            server.engine.drive_all()
        allocator.start()
        cleanup.callback(allocator.close)
        gc.freeze()  # The collector need not walk what was imported, time after time.
        home.publish(Address(server.url, os.getpid(), embedded))
        cleanup.callback(home.withdraw)
        on_ready(server.url)

        while not stopping.wait(0.1) and not (embedded and not home.is_attended()):
            if allocator.failure:
                raise StartupError(allocator.failure)
        home.withdraw()
        stopping.clear()  # A second signal cuts the wait short.
        server.engine.drain()
        deadline = time.monotonic() + _DRAIN_SECONDS
        while server.engine.is_busy and time.monotonic() < deadline and not stopping.wait(0.05):
            pass


def _hold(home: Home) -> IO[bytes]:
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
