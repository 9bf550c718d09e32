"""The dashboard in real Chromium. Any test fails at a script's error or an outside request."""

import contextlib

import pytest
from chromium import chromium
from pages import settled
from playwright.sync_api import expect
from rehearsal import TOKEN, Rehearsal

import rungway

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1280, "height": 1000}) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: faults.append(error.stack or error.message))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("request", lambda r: "http://127.0.0.1:" in r.url or faults.append(r.url))
        page.on(
            "console",
            lambda m: m.type != "error" or "Failed to load" in m.text or faults.append(m.text),
        )
        yield page
    assert faults == []


@pytest.fixture
def service(tmp_path):
    with contextlib.closing(Rehearsal(tmp_path)) as made:
        yield made


@pytest.fixture
def visit(page, service):
    def visit(path):
        page.goto(f"{service.url}/#{path}")
        settled(page)

    page.goto(rungway.Client(service.url, TOKEN).dashboard_link())
    expect(page.get_by_text("No experiments yet")).to_be_visible()
    return visit
