"""Reads the dashboard in a browser."""

import pytest
from playwright.sync_api import expect

TABS = (
    *("leaderboard", "front", "league", "curves", "parameters"),
    *("compare", "family", "timeline", "spec"),
)


def settled(page):
    page.evaluate("new Promise(setTimeout)")  # By then it has heard of a new address.
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")
    poll(page, '[...document.querySelectorAll(".chart")].every((n) => n.address === location.hash)')


def poll(page, expression):
    """Its first true value. Playwright's own wait needs `eval`, which the page forbids."""
    for _ in range(600):
        if value := page.evaluate(expression):
            return value
        page.wait_for_timeout(50)
    pytest.fail(f"never true: {expression}")


def box(page, selector):
    """Found and measured in one go, as a chart that is drawn again replaces its parts."""
    return poll(page, f"document.querySelector({selector!r})?.getBoundingClientRect().toJSON()")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def rows(page, table):
    return page.get_by_role("region", name=table, exact=True).locator("tbody tr")


def listed(page):
    return rows(page, "Trials").get_by_role("link")


def names(trials):
    return [f"#{trial['number']}" for trial in trials]


def traces(page, chart):
    found = page.get_by_role("img", name=chart).evaluate("node => node.data")
    return {trace.get("name", at): trace for at, trace in enumerate(found)}


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=5)
    page.mouse.up()
