"""Debian's Chromium, driven by Playwright."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright
from postgres import need

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    """It can reach only loopback."""
    need(shutil.which("chromium"), "chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        with contextlib.closing(browser):
            yield browser
