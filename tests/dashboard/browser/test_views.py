"""What each view shows, and how a user gets around."""

import io
import json
import re
import tarfile
import time

import pytest
from leagues import LEAGUE, play
from pages import TABS, box, button, drag, listed, names, poll, rows, settled, traces
from playwright.sync_api import expect
from rehearsal import TOKEN
from specs import document

import rungway

UNIT = {"type": "float", "low": 0, "high": 1}
POPULATION = {"name": "pbt", "population": 6, "interval": 1, "mutate": ["x"]}


def test_the_links_that_commands_print_sign_in_to_real_training(page, live):
    code = """
    import pathlib, time
    def main(trial):
        for step in trial.steps():
            print("step", step, flush=True)
            while not pathlib.Path(trial.params["gates"], str(step)).exists():
                time.sleep(0.05)
            trial.report(loss=1 / step)
    """
    spec = live.project(
        code, max_steps=2, space={"gates": str(live.folder)}, limits={"trials": 1}, name="gated"
    )
    keeper = live.start("dashboard")
    page.goto(keeper.stdout.readline().strip())
    expect(page.get_by_text("No experiments yet")).to_be_visible()
    button(page, "Sign out").click()
    live.attach()

    run = live.start("run", spec)
    page.goto(next(line for line in run.stderr if "Dashboard" in line).split()[1])
    expect(page.get_by_role("heading", level=1)).to_have_text("gated running")
    page.get_by_role("link", name="Cluster").click()
    rows(page, "Holders of 127.0.0.1").get_by_role("link", name="#0").click()
    output = page.get_by_role("region", name="Output")
    expect(output).to_have_text("step 1")
    (live.folder / "1").touch()
    expect(output).to_contain_text("step 2")
    (live.folder / "2").touch()
    expect(page.get_by_text("It trained all 2 steps.")).to_be_visible()
    live.outcome(run)
    watched_at = time.monotonic()
    live.get("/dashboard/experiments")
    keeper.terminate()
    live.outcome(keeper)
    assert time.monotonic() - watched_at > 2, "it stays a moment for an open page"
    expect(page.get_by_text("prints a new link")).to_be_visible()

    printed = next(line for line in live.serve().stdout if "Dashboard" in line)
    page.goto(printed.split()[1])
    expect(rows(page, "Experiments")).to_contain_text("finished")
    assert "pass" not in page.url


def test_a_token_signs_in_with_its_rights_until_it_is_revoked(page, service):
    id = service.create()
    token = service.api.post("/tokens", json={"name": "wall", "read_only": True}).json()["token"]
    page.goto(f"{service.url}/#/experiments/{id}?pass=pass~admin~1~00")
    expect(page.get_by_text("That link has expired.")).to_be_visible()
    page.get_by_label("Token").fill("wröng")
    page.keyboard.press("Enter")
    expect(page.get_by_text("no such token")).to_be_visible()
    page.get_by_label("Token").fill(f" {token} ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("experiment running")
    expect(page.locator(".title").get_by_role("button")).to_have_count(0)
    assert token not in page.evaluate("JSON.stringify(localStorage)")
    service.api.delete("/tokens/wall")
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")
    expect(page.get_by_text("Your token was revoked")).to_be_visible()


def test_it_follows_a_search_through_an_outage(page, service, visit):
    id = service.create()
    visit(f"/experiments/{id}")
    expect(page.get_by_text("No trials")).to_be_visible()
    worker = service.worker(id)
    worker.ask(), worker.train(wanted=0)
    page.get_by_label("Choose trial 0").focus()
    expect(page.locator(".tiles")).to_contain_text(re.compile("Time left.*about"))
    service.close()
    expect(page.get_by_text("The service does not answer.")).to_be_visible()
    expect(listed(page)).to_have_text(["#0"])
    service.open()
    service.finish(id)
    expect(listed(page)).to_have_text(names(service.leaders(id)))
    expect(page.get_by_text("The service does not answer.")).to_have_count(0)
    expect(page.get_by_label("Choose trial 0")).to_be_focused()
    best = service.leaders(id)[0]["value"]
    expect(
        page.get_by_role("img", name=f"The best loss over time: {best:.3f}"[:-1])
    ).to_be_visible()
    page.locator(".progress circle").last.click()
    expect(page.get_by_text("It trained all 9 steps.")).to_be_visible()


def test_the_leaderboard_sorts_filters_and_compares_and_the_address_keeps_it(page, service, visit):
    space = {"x": UNIT, "kind": {"type": "choice", "values": ["a b", "c"]}}
    id = service.finished(space=space, limits={"trials": 70})
    leaders = service.leaders(id)
    visit(f"/experiments/{id}")
    expect(listed(page)).to_have_text(names(leaders[:50]))
    button(page, "Next").click()
    expect(listed(page)).to_have_text(names(leaders[50:]))
    shown = rows(page, "Trials").first.locator("td").nth(6).inner_text()
    for text in (f"x = {shown}", names(leaders)[50], f"trial = {names(leaders)[50]}"):
        page.get_by_label("Filter trials").fill(text)
        expect(listed(page)).to_have_text(names(leaders[50:51]))
    page.get_by_label("Filter trials").fill("y > 1")
    expect(page.get_by_text("There is no column named y.")).to_be_visible()
    page.get_by_label("Filter trials").fill('x >= 2e-1 kind = "a b" stopped')
    button(page, "x").click(click_count=2)
    kept = [
        each
        for each in sorted(leaders, key=lambda each: -each["params"]["x"])
        if each["params"]["x"] >= 0.2
        and (each["params"]["kind"], each["state"]) == ("a b", "stopped")
    ]
    for each in kept[:2]:
        page.get_by_label(f"Choose trial {each['number']}", exact=True).check()
    page.reload()
    expect(listed(page)).to_have_text(names(kept))
    page.get_by_role("link", name="Compare 2").click()
    compared = page.get_by_role("region", name="Side by side").get_by_role("link")
    expect(compared).to_have_text(names(kept[:2]))
    settled(page)
    assert list(traces(page, "loss by step")) == names(kept[:2])
    page.go_back()
    expect(listed(page)).to_have_text(names(kept))


def test_the_charts_hold_the_searchs_numbers(page, service, visit):
    id = service.finished(space={"x": UNIT, "y": UNIT}, limits={"trials": 27})
    leaders = service.leaders(id)
    visit(f"/experiments/{id}/curves")
    drawn, curve = traces(page, "Learning curves"), service.metrics(id, leaders[0]["number"])
    assert drawn[names(leaders)[0]]["y"] == [metrics["loss"] for metrics in curve.values()]
    assert drawn["cut"]["x"] == [1, 3]
    assert drawn["cut"]["y"][0] == sorted(each["params"]["x"] for each in leaders)[8] + 1

    visit(f"/experiments/{id}/parameters")
    expect(rows(page, "Importance").locator("td:first-child")).to_have_text(["x", "y"])
    page.get_by_label("Filter trials").fill("x < 2")
    settled(page)
    axis = box(page, ".xgrid")
    drag(page, (axis["x"] - 10, axis["y"] + axis["height"] / 2), (axis["x"] + 10, axis["y"] + 5))
    expect(page.get_by_label("Filter trials")).to_have_value(re.compile(r"^x>=0\.[45]\d* x<="))
    expect(page.get_by_text(re.compile(r"1\d of 27 trials"))).to_be_visible()

    visit(f"/experiments/{id}/timeline")
    attempts = sum(len(record["attempts"]) for record in records(service, id))
    bars = traces(page, "Jobs by worker")
    assert len(bars["reached its stop"]["x"]) + len(bars["completed"]["x"]) == attempts


@pytest.mark.parametrize("tab", ["curves", "timeline"])
def test_a_zoom_outlasts_live_updates_and_the_filter(page, service, visit, tab):
    id = service.create()
    worker = service.worker(id)
    worker.ask(), worker.train(), worker.train()
    visit(f"/experiments/{id}/{tab}")
    plot, chart = box(page, ".nsewdrag"), page.locator(".chart")
    drag(page, (plot["x"] + 100, plot["y"] + 5), (plot["x"] + 400, plot["y"] + plot["height"] / 2))
    poll(page, 'document.querySelector(".chart").layout.xaxis.autorange === false')
    zoomed = chart.evaluate("node => node.layout.xaxis.range")
    worker.train(wanted=0), service.finish(id)
    legend = {"curves": "others", "timeline": "completed"}[tab]
    expect(page.locator(".legendtext", has_text=legend)).to_be_visible()
    if tab == "curves":
        page.get_by_label("Filter trials").fill("x > 0")
        settled(page)
    assert chart.evaluate("node => node.layout.xaxis.range") == zoomed


def test_a_filter_gives_the_right_rows_or_a_message(page, service, visit):
    choices = {"a": [0, 1, 2], "b": [2, 3], "bn": [True, False], "opt": ["adam", "sgd"]}
    space = {name: {"type": "choice", "values": values} for name, values in choices.items()}
    id = service.finished(lambda p, _: p["a"], space=space, sampler="grid", limits={})
    visit(f"/experiments/{id}")
    for text, keeps in {
        "bn != True": lambda p: not p["bn"],
        "opt != 'adam'": lambda p: p["opt"] == "sgd",
        "a < 1, b >= 3": lambda p: p["a"] < 1 and p["b"] >= 3,
        "a = 1 or a = 2": lambda p: p["a"] > 0,
        "a==0 and bn=false || b>2": lambda p: (p["a"], p["bn"]) == (0, False) or p["b"] > 2,
    }.items():
        page.get_by_label("Filter trials").fill(text)
        expect(listed(page)).to_have_text(
            names(e for e in service.leaders(id) if keeps(e["params"]))
        )
    for text, message in {
        "opt != adma": "No trial has opt = adma.",
        "a in [1, 2]": "join terms with spaces or with or.",
        "a = 1,2": "several values with or.",
        "a < one": "one is not a number.",
    }.items():
        page.get_by_label("Filter trials").fill(text)
        expect(page.locator(".filter")).to_contain_text(message)
        expect(listed(page)).to_have_count(0)


def test_what_is_left_out_is_said(page, service, visit):
    paths = [f"/a/very/long/path/that/all/of/these/values/have/in/common/{n}.json" for n in "ab"]
    space = {"x": UNIT, "path": {"type": "choice", "values": paths}, "tokens": 123456789}
    metrics = {f"m{n}": n for n in range(8)}
    id = service.finished(lambda p, _: {"loss": p["x"]} | metrics, space=space)
    visit(f"/experiments/{id}")
    shown = rows(page, "Trials").locator("td[title^='/a/very']").all_inner_texts()
    assert len(shown) == 9 and len(set(shown)) == 2
    visit(f"/experiments/{id}/compare?trials=0,77")
    expect(page.locator(".chart")).to_have_count(9)
    expect(page.get_by_text("There is no trial 77.")).to_be_visible()
    expect(page.get_by_role("region", name="Side by side")).to_contain_text("123456789")
    visit(f"/experiments/{id}/compare?trials=77")
    expect(page.get_by_text("No such trials")).to_be_visible()


def test_a_large_search_shows_its_curves_without_plotly_and_its_slow_parts_later(
    page, service, visit
):
    id = service.finished(limits={"trials": 500})
    page.route("**/plotly.js", lambda route: route.abort())
    page.goto(f"{service.url}/#/experiments/{id}/curves")
    expect(page.locator(".preview path")).to_have_count(200)
    expect(rows(page, "Rungs")).to_have_count(2)
    page.unroute("**/plotly.js")
    settled(page)
    expect(page.locator(".preview")).to_be_hidden()
    visit(f"/experiments/{id}/parameters")
    expect(rows(page, "Importance")).to_contain_text("100%")


def records(service, id):
    return service.api.get(f"/experiments/{id}/records").json()["items"]


def test_a_population_shows_its_tree_and_the_winners_schedule(page, service, visit):
    id = service.finished(scheduler=POPULATION, limits={})
    winner = service.leaders(id)[0]
    line = service.api.get(f"/trials/{winner['trial_id']}/lineage").json()["items"]
    assert len(line) > 1
    visit(f"/experiments/{id}/family")
    expect(rows(page, "The winner's schedule").get_by_role("link")).to_have_text(names(line))
    assert traces(page, "The winner's x")[0]["y"][::2] == [each["params"]["x"] for each in line]
    ends = traces(page, "The family tree")[2]["customdata"]
    assert sorted(ends) == sorted(trial["id"] for trial in service.trials(id))
    end = box(page, ".point")
    page.mouse.move(end["x"] + end["width"] / 2, end["y"] + end["height"] / 2)
    expect(page.locator(".hovertext")).to_contain_text(names([winner]))
    page.mouse.down(), page.mouse.up()
    expect(page.get_by_text("a clone of")).to_be_visible()


def test_a_league_shows_who_beats_whom(page, service, visit):
    id = service.create(**LEAGUE)
    league = play(service, id)
    visit(f"/experiments/{id}")
    page.get_by_role("link", name="League").click()
    match = league["matches"][-1]
    own, other = (
        f"#{each['number']}{'' if each['role'] == 'main' else chr(0xD7)} at {each['step']}"
        for each in (league["snapshots"][match[side]] for side in ("player", "opponent"))
    )
    cell = page.get_by_title(f"{own} against {other}: {match['wins']} won")
    share = 100 * match["wins"] / (match["wins"] + match["losses"])
    assert int(cell.inner_text()) == pytest.approx(share, abs=0.5)
    mains = [each["rating"] for each in league["snapshots"] if each["role"] == "main"]
    assert len(mains) < len(league["snapshots"])
    expect(rows(page, "Snapshots").first).to_contain_text(f"{max(mains):g} ±")
    expect(rows(page, "Snapshots")).to_have_count(min(len(mains), 20))
    page.get_by_label("Up to step").select_option("4")
    expect(rows(page, "Win rates")).to_have_count(10)
    expect(page.get_by_title(re.compile(r"at 4 against \S+ at 6:")).first).to_be_attached()


def test_the_form_checks_previews_and_starts_a_spec_with_its_code(page, service, visit):
    visit("/new")
    expect(rows(page, "The plan")).to_have_count(4)
    editor = page.get_by_label("Spec, in YAML or JSON")
    editor.fill(json.dumps(document(mod="max")))
    expect(page.get_by_text("did you mean 'mode'")).to_be_visible()
    expect(button(page, "Start")).to_be_disabled()
    editor.fill(json.dumps(document(space={"x": UNIT, "share": 1.0}, seed=2**31 - 1)))
    expect(rows(page, "The plan")).to_have_text(["119", "33", "91"])

    def attach(content):
        file = {"name": "code.tar", "mimeType": "application/x-tar", "buffer": content}
        page.get_by_label("Your code").set_input_files(file)

    attach(b"not an archive")
    button(page, "Start").click()
    expect(page.locator("form .error")).to_contain_text("archive")
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        tar.addfile(tarfile.TarInfo("train.py"))
    attach(archive.getvalue())
    button(page, "Start").evaluate("start => { start.click(); start.click(); }")
    for _ in range(2):  # An edit of the copy must not come back.
        page.get_by_role("link", name="Spec", exact=True).click()
        page.get_by_role("link", name="Start another like it").click()
        expect(editor).to_have_value(re.compile("share: 1.0"))
        editor.fill("name: edited")
        page.go_back()
    page.get_by_role("link", name="Start another like it").click()
    button(page, "Start").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("experiment running")
    copy, first = (each["spec"] for each in service.api.get("/experiments").json()["items"])
    assert repr(copy) == repr(first) and first["code"] and repr(first["space"]["share"]) == "1.0"


def test_the_controls_and_themes_work_by_keyboard_alone(page, service, visit):
    def press(text):
        for _ in range(60):
            if page.evaluate("document.activeElement.textContent") == text:
                return page.keyboard.press("Enter")
            page.keyboard.press("Tab")
        pytest.fail(f"Tab never reaches {text}")

    def shows(state):
        expect(page.get_by_role("heading", level=1)).to_have_text(f"mine {state}")
        assert service.views.experiment(id)["state"] == state

    id = service.finished(name="mine")
    expect(rows(page, "Experiments")).to_have_count(1)
    press("mine")
    shows("finished")
    page.keyboard.press("/")
    expect(page.get_by_label("Filter trials")).to_be_focused()
    press("Extend")
    page.keyboard.press("Control+a"), page.keyboard.type("many\n")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("limits.trials")
    page.keyboard.press("Control+a"), page.keyboard.type("4\n")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("the old ones stay")
    assert service.views.experiment(id)["spec"]["limits"]["trials"] == 9
    page.keyboard.press("Control+a"), page.keyboard.type("12\n")
    shows("running")
    assert service.views.experiment(id)["spec"]["limits"]["trials"] == 12
    expect(page.get_by_role("dialog")).to_have_count(0)
    press("Pause"), shows("paused")
    press("Resume"), shows("running")
    press("Cancel"), press("Back"), shows("running")
    press("Cancel"), press("Cancel it"), shows("cancelled")

    body, light, dark = page.locator("body"), "rgb(245, 246, 249)", "rgb(15, 17, 24)"
    expect(body).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    press("Use light theme")
    page.reload()
    expect(button(page, "Use dark theme")).to_be_visible()
    expect(body).to_have_css("background-color", light)


def test_a_trials_page_says_why_and_gives_its_checkpoint(page, service, visit):
    id = service.finished()
    last = service.leaders(id)[-1]["trial_id"]
    visit(f"/trials/{last}")
    expect(page.locator(".notice")).to_contain_text("9th of 9 at step 1; the cut was")
    expect(rows(page, "Attempts")).to_contain_text(["0 to 1"])
    visit(f"/trials/{service.leaders(id)[0]['trial_id']}")
    with page.expect_download() as download:
        button(page, "Download the latest").click()
    assert download.value.suggested_filename == f"{service.leaders(id)[0]['trial_id']}.tar"
    expect(rows(page, "Files")).to_contain_text(["optimizer", "weights"])
    expect(page.get_by_role("region", name="Code that loads it")).to_contain_text(
        f'download_checkpoint("{service.leaders(id)[0]["trial_id"]}"'
    )
    with tarfile.open(download.value.path()) as saved:
        assert saved.extractfile("weights").read() == b"9"


def test_users_text_stays_text_in_every_view(page, service, visit):
    markup = '<a href="x">%{y}</a>'
    space = {
        "x": UNIT,
        "constructor": {"type": "choice", "values": [markup, [1]]},
    }
    name = "<img src=x onerror=alert(1)>"
    id = service.create(name=name, space=space, scheduler=POPULATION, limits={})
    worker = service.worker(id)
    worker.ask()
    worker.call([{"step": 1, "metrics": {"loss": 1, markup: 2, "__proto__": 3}}])
    worker.call(output=f"10%\r\x1b[32m{name}\x1b[0m\n")
    worker.call(ending={"outcome": "failed", "error": f"Traceback\nValueError: {markup}"})
    service.finish(id)

    views = [f"/experiments/{id}/{tab}?trials=0,1&metric={markup}" for tab in TABS]
    for path in ["/", "/cluster", f"/compare?ids={id}", *views, f"/trials/{id}-0"]:
        visit(path)
        expect(page.locator("main")).to_contain_text(name)
        expect(page.locator("main :is(img, b, script, svg a, a[href=x])")).to_have_count(0)
    expect(page.get_by_role("region", name="Output")).to_have_text(name)
    expect(page.locator("pre").first).to_contain_text(f"ValueError: {markup}")
    visit(f"/experiments/{id}/curves?metric={markup}")
    expect(page.locator(".ytitle")).to_have_text(markup)
    visit(f"/experiments/{id}/parameters")
    expect(page.locator(".annotation", has_text=markup[:6])).to_have_count(1)


def test_empty_failed_and_missing_things_say_so_and_fit_a_phone(page, service, visit):
    page.set_viewport_size({"width": 380, "height": 700})
    untried, failed = service.create(), service.finished(lambda *_: float("nan"))
    for id in (untried, failed):
        for tab in TABS:
            visit(f"/experiments/{id}/{tab}")
            expect(page.locator(".tabs ~ .card").first).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") == 380, tab
    expect(page.locator(".notice.error")).to_have_text(service.views.experiment(failed)["reason"])
    for path in ("/no", "/experiments/no", f"/experiments/{id}/no", f"/trials/{id}-99"):
        visit(path)
        expect(page.get_by_text("Not found")).to_be_visible()


def test_the_front_is_drawn_with_its_knee_and_spending_is_shown(page, service, visit):
    def curve(params, step):
        return {
            "loss": params["x"] + params["y"],
            "<b>ms": (1 - params["x"]) ** 2,
            "y": params["y"],
        }

    goals = {"objectives": {"loss": "min", "<b>ms": "min"}, "space": {"x": UNIT, "y": UNIT}}
    id = service.finished(curve, **goals, constraints={"y": {"max": 0.8}}, limits={"trials": 60})
    answer = rungway.Client(service.url, TOKEN).leaderboard_page(id, limit=10)
    visit(f"/experiments/{id}")
    expect(listed(page).nth(9)).to_be_visible()
    assert listed(page).all_inner_texts()[:10] == names(answer["items"])
    page.get_by_role("link", name="Front").click()
    settled(page)
    drawn, front = traces(page, "The Pareto front"), answer["pareto"]["front"]
    assert set(drawn["front"]["customdata"]) == {each["trial_id"] for each in front}
    assert drawn["knee"]["customdata"] == [answer["pareto"]["knee"]]
    assert drawn["infeasible"]["x"] and drawn["trained less"]["x"]
    expect(rows(page, "On the front")).to_have_count(len(front))
    expect(page.locator(".xtitle")).to_have_text("<b>ms")

    id = service.finished(curve, **goals, constraints={"y": {"max": -1}})
    visit(f"/experiments/{id}/front")
    expect(page.get_by_text("So far, no trial is feasible")).to_be_visible()
    visit("/")
    expect(rows(page, "Spending")).to_contain_text("admin2")
