"""Each view names the API's leaders, or none. `../test_matrix.py` has every pair of these cases."""

import pytest
from pages import TABS, listed, names, rows, traces
from playwright.sync_api import expect
from searches import GOALS, search


@pytest.mark.parametrize(
    ("scheduler", "goal"),
    [
        *zip(("pb2", "bohb", "asha", "hyperband", "full", "asha"), GOALS, strict=True),
        ("pbt", "unmet"),
    ],
)
def test_the_views_agree_with_the_leaderboard(page, service, visit, scheduler, goal):
    id = search(service, scheduler, goal)
    leaders, has_means = service.leaders(id), "repeats" in GOALS[goal]
    for tab in TABS:
        visit(f"/experiments/{id}/{tab}")
        text = page.locator("main").inner_text()
        assert ("no trial is feasible" in text) == (goal == "unmet"), tab
        assert ("leader's mean" in text.lower()) == has_means, tab
        assert not {"undefined", "null", "[object"} & set(text.split()), tab
        assert "No results yet" not in text, tab
        if tab == "leaderboard":
            in_order = [each for each in listed(page).all_inner_texts() if each in names(leaders)]
            assert in_order == names(leaders)
            assert ("infeasible" in text) == ("constraints" in GOALS[goal])
        elif tab == "compare":
            compared = page.get_by_role("region", name="Side by side").get_by_role("link")
            expect(compared).to_have_text(names(leaders[:3]))
        elif tab == "curves":
            coloured = [name for name in traces(page, "Learning curves") if name.startswith("#")]
            assert coloured[-1:] == names(leaders[:1])
        elif tab == "front" and "objectives" in GOALS[goal]:
            front = service.views.leaderboard(id, 1)["pareto"]["front"]
            expect(rows(page, "On the front").get_by_role("link")).to_have_text(names(front))
        elif tab == "family" and scheduler.startswith("pb"):
            assert ("The winner's schedule" in text) == bool(leaders)
