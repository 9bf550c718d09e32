"""A real S3 server, with keys that are limited to a prefix. Its network has only loopback."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import threading

import s3fs
from live import eventually
from postgres import need
from stack import PATH, own_network

ACTIONS = ("Read", "Write", "List")
IDENTITIES = {"admin": ["Admin"], "team": [f"{action}:shared/team/*" for action in ACTIONS]}
ENDPOINT = "http://127.0.0.1:8333"


@contextlib.contextmanager
def _client():
    """fsspec's own IO thread stays for good in the network where it began, so this has another."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    admin = s3fs.S3FileSystem(
        key="admin", secret="admin", endpoint_url=ENDPOINT, loop=loop, skip_instance_cache=True
    )
    try:
        yield admin
    finally:
        asyncio.run_coroutine_threadsafe(admin.s3.close(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(loop.shutdown_default_executor())


@contextlib.contextmanager
def s3_server(folder):
    weed = shutil.which("weed", path=PATH)
    need(weed and shutil.which("bwrap") and not os.geteuid(), "root, bubblewrap and `make tools`")
    identities = [
        {"name": name, "actions": may, "credentials": [{"accessKey": name, "secretKey": name}]}
        for name, may in IDENTITIES.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    options = "-dir=. -ip=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=64"
    options += " -volume.max=0 -s3 -s3.config=s3.json -s3.port.iceberg=0"
    # A server's parts talk through sockets with fixed names in /tmp, so each needs its own /tmp.
    command = [
        *("bwrap", "--die-with-parent", "--dev-bind", "/", "/", "--bind", folder, "/tmp"),
        *("--ro-bind", weed, "/tmp/weed", "--chdir", "/tmp", "./weed", "server", *options.split()),
    ]
    with own_network(), _client() as admin:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        server = subprocess.Popen(command, env={"PATH": PATH}, **quiet)
        try:

            def is_up():
                with contextlib.suppress(Exception):
                    admin.makedirs("shared", exist_ok=True)
                    return admin.pipe_file("shared/data/number", b"5") or True
                return False

            eventually(is_up)
            yield admin
        finally:
            server.kill()
            server.wait()


def bucket(name, key="team", secret="team"):
    return {"RUNGWAY_S3_BUCKET": f"http://{key}:{secret}@127.0.0.1:8333/{name}"}
