"""Changing a search from the page."""

import re

from pages import button, rows, settled, traces
from playwright.sync_api import expect
from rehearsal import TOKEN


def apply(page, action="Apply", **fields):
    dialog = page.get_by_role("dialog")
    for label, text in fields.items():
        dialog.get_by_label(re.compile(f"^{label}")).first.fill(text)
    dialog.get_by_role("button", name=action).click()


def shows(page, heading):
    expect(page.get_by_role("heading", level=1)).to_have_text(heading)
    expect(page.get_by_role("dialog")).to_have_count(0)


def warns(page, text):
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(text)


def test_extend_sends_only_what_was_changed_and_not_over_a_colleagues_change(page, service, visit):
    def limits():
        return service.views.spec(id)["limits"]

    id = service.create()
    worker = service.worker(id)
    worker.ask(), worker.train(), worker.train()
    visit(f"/experiments/{id}")
    button(page, "Extend").click()
    service.api.patch(f"/experiments/{id}", json={"limits": {"trials": 50}})
    apply(page, Trials="20")
    warns(page, "someone has changed limits.trials meanwhile: it is now 50")
    apply(page, Trials="9", Steps="500")
    shows(page, "experiment running")
    assert (limits()["trials"], limits()["steps"]) == (50, 500)

    button(page, "Extend").click()
    apply(page, Steps="1")
    warns(page, "That ends the search. Apply again to confirm.")
    assert limits()["steps"] == 500
    apply(page)
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert limits()["steps"] == 1


def test_a_double_click_pauses_and_then_it_can_be_tagged_and_deleted(page, service, visit):
    id = service.create()
    visit(f"/experiments/{id}")
    button(page, "Pause").dblclick(delay=150)
    shows(page, "experiment paused")
    button(page, "Tag").click()
    service.api.post(f"/experiments/{id}/tags", json={"add": ["theirs"]})
    apply(page, Tags="mine")
    expect(page.get_by_text("Tags: mine, theirs")).to_be_visible()
    assert service.views.experiment(id)["state"] == "paused"
    button(page, "Delete").click(), apply(page, "Delete it")
    expect(page.get_by_text("No experiments yet")).to_be_visible()


def test_trials_are_added_stopped_cloned_and_trained_longer(page, service, visit):
    id = service.finished()
    best = service.leaders(id)[0]
    visit(f"/experiments/{id}")
    button(page, "Add a trial").click(), apply(page, "Add it", x="much")
    warns(page, "x")
    apply(page, "Add it", x=".5")
    shows(page, "Trial 9 pending")
    button(page, "Stop").click(), apply(page, "Stop it")
    shows(page, "Trial 9 stopped")
    visit(f"/experiments/{id}")
    button(page, "Train longer").click(), apply(page, Steps="27")
    shows(page, "experiment running")
    visit(f"/trials/{best['trial_id']}")
    button(page, "Clone").click(), apply(page, "Add it", x="1e-3")
    shows(page, "Trial 10 pending")
    expect(page.get_by_text(f"a clone of #{best['number']} from step 9")).to_be_visible()
    assert [each["params"] for each in service.trials(id)[9:]] == [{"x": 0.5}, {"x": 0.001}]
    assert service.views.spec(id)["max_steps"] == 27


def test_a_search_that_failed_goes_on_by_a_retry(page, service, visit):
    id = service.create(limits={"trials": 9, "failures": 2, "retries": 0})
    worker = service.worker(id)
    for _ in range(2):
        worker.ask(), worker.call(ending={"outcome": "failed", "error": "OSError: no data"})
    visit(f"/experiments/{id}")
    shows(page, "experiment failed")
    button(page, "Retry 2 failed").click()
    shows(page, "experiment running")
    assert service.finish(id)["counts"]["failed"] == 0


def test_one_click_widens_a_range_whose_edge_is_best(page, service, visit):
    space = {"x": {"type": "float", "low": 1e-4, "high": 1, "log": True}}
    id = service.finished(lambda p, _: p["x"] ** 0.1, space=space, limits={"trials": 90}, seed=0)
    visit(f"/experiments/{id}/parameters")
    expect(page.get_by_text("lie at the low end of x")).to_be_visible()
    assert sum(len(each["x"]) for each in traces(page, "loss against x").values()) == 90
    page.get_by_role("button", name="Widen to").click()
    expect(page.get_by_text("lie at the low end of x")).to_have_count(0)
    assert service.views.spec(id)["space"]["x"]["low"] == 1e-6


def test_experiments_are_compared_over_time_and_cost(page, service, visit):
    ids = [service.finished(name=name, seed=at) for at, name in enumerate(("one", "two"))]
    visit("/")
    page.get_by_label("Choose one").check(), page.get_by_label("Choose two").check()
    page.get_by_role("link", name="Compare 2").click()
    expect(rows(page, "Experiments")).to_contain_text(["one", "two"])
    settled(page)
    for over in ("time", "cost"):
        ends = [trace["y"][-1] for trace in traces(page, f"The lowest loss over {over}").values()]
        assert ends == [service.leaders(id)[0]["value"] for id in ids]


def test_a_draft_does_not_outlast_its_user_nor_a_dialog_its_token(page, service, visit):
    def sign_in(token):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")

    editor = page.get_by_label("Spec, in YAML or JSON")
    visit("/new")
    editor.fill("env: {KEY: secret}")
    button(page, "Sign out").click()
    sign_in(service.api.post("/tokens", json={"name": "ada"}).json()["token"])
    expect(editor).to_have_value(re.compile("^name: digits"))
    visit(f"/experiments/{service.create()}")
    button(page, "Tag").click()
    service.api.delete("/tokens/ada")
    shows(page, "Sign in")

    link = service.client(TOKEN).post("/passes").json()["token"]
    service.close()
    page.evaluate("pass => (location.hash = `#/?pass=${pass}`)", link)
    expect(page.get_by_text("The service does not answer.")).to_be_visible()
    service.open()
    shows(page, "Experiments")
