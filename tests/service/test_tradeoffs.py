"""The leaderboard under several objectives, the accounts, and workers made for a setting."""

import contextlib
import math
import time

import pytest
from live import eventually
from rehearsal import TOKEN, Rehearsal

import rungway
from rungway.common.errors import StartupError
from rungway.common.http import Refused
from rungway.common.settings import read_settings
from rungway.service.cluster.resources import Size
from rungway.service.cluster.sharing import ResourceRequest, plan
from rungway.service.errors import Invalid
from rungway.service.store.leaderboard import Question

MODELS = [  # accuracy, price, latency_ms
    (0.99, 9, 8),
    (0.985, 4, 6),
    (0.985, 5, 4),
    (0.95, 2, 3),
    (0.90, 3, 2),
    (0.50, 1, 1),
]
TABLE = {
    "metric": None,
    "objectives": {"accuracy": "max", "price": "min"},
    "space": {"at": {"type": "int", "low": 0, "high": len(MODELS) - 1}},
    "sampler": "grid",
    "scheduler": "full",
    "max_steps": 2,
}
SECOND = 1 / 3600  # of one CPU, at the default prices


def of_table(params, step):
    return dict(zip(("accuracy", "price", "latency_ms"), MODELS[params["at"]], strict=True))


def numbers(items):
    return [item["number"] for item in items]


@pytest.fixture
def service(tmp_path, database_url):
    with contextlib.closing(Rehearsal(tmp_path, database_url)) as made:
        made.user = rungway.Client(made.url, TOKEN)
        yield made


def test_the_front_its_hypervolume_its_knee_and_the_two_questions(service):
    id, user = service.finished(of_table, **TABLE), service.user
    page = user.leaderboard_page(id, reference=[0.5, 10])
    assert [(item["number"], item["front"]) for item in page["items"]] == [
        *((0, 1), (1, 1), (3, 1), (5, 1), (2, 2), (4, 2))
    ]
    assert numbers(page["pareto"]["front"]) == [0, 1, 3, 5]
    assert page["pareto"]["knee"] == f"{id}-3"
    assert page["pareto"]["hypervolume"] == pytest.approx(0.49 * 1 + 0.485 * 5 + 0.45 * 2)
    second = user.leaderboard_page(id, limit=2, cursor=2)
    assert (second["items"], second["next"]) == (page["items"][2:4], "4")

    assert numbers(user.leaderboard(id, where="latency_ms < 5")) == [2, 3, 5, 4]
    assert numbers(user.leaderboard(id, within="1%")) == [1, 2, 0]
    assert numbers(user.leaderboard(id, within=0.05, prefer="latency_ms")) == [3, 2, 1, 0]
    assert numbers(user.leaderboard(id, within="1%", step=1)) == [1, 2, 0]
    assert user.leaderboard_page(id, where="price<1")["note"] == "no trial has price<1"
    for bad, words in [
        ({"where": "latency<5"}, "latency_ms"),
        ({"where": "price=5"}, "not understood"),
        ({"where": "price<1,5"}, "not understood"),
        ({"within": "-1%"}, "such as 1%"),
        ({"reference": [1]}, "each objective"),
    ]:
        with pytest.raises(Refused, match=words):
            user.leaderboard_page(id, **bad)


@pytest.mark.parametrize("repeats", [1, 2])
def test_the_infeasible_never_lead_and_a_tolerance_picks_the_winner(harness, repeats):
    goals = {"constraints": {"latency_ms": {"max": 6}}, "tolerance": "5%", "repeats": repeats}
    id = harness.create(**TABLE, **goals, limits={})
    assert harness.finish(id, of_table)["counts"]["completed"] == 6 * repeats
    for how in ({}, {"by_best": True}, {"step": 1}):
        assert [item["params"]["at"] for item in harness.leaders(id, **how)] == [3, 1, 2, 4, 5]


def test_it_says_so_when_nothing_is_feasible(harness):
    id = harness.create(**TABLE, constraints={"latency_ms": {"max": 0.5}})
    ended, page = harness.finish(id, of_table), harness.views.leaderboard(id, 10)
    note = "no trial is feasible; the closest is trial 5, where latency_ms is 1, and its max is 0.5"
    assert (ended["state"], ended["reason"]) == ("finished", note)
    assert (page["items"], page["note"]) == ([], note)


def test_the_result_says_that_nothing_is_feasible(service):
    id = service.finished(of_table, **TABLE, constraints={"latency_ms": {"max": 0.5}})
    with pytest.raises(LookupError, match="no winner: no trial is feasible"):
        _ = rungway.Result(id, service.user).best


def test_a_result_that_was_feasible_stands_at_its_own_step(harness):
    id = harness.create(**TABLE, constraints={"size": {"max": 9}})
    harness.finish(
        id, lambda params, step: (own := of_table(params, step)) | {"size": own["price"] * step}
    )
    assert not {0, 2} & set(numbers(harness.leaders(id)))
    for how in ({"step": 1}, {"by_best": True}):
        assert numbers(harness.leaders(id, **how)) == [0, 1, 3, 5, 2, 4]
    assert "at step 5" in harness.views.leaderboard(id, 10, step=5)["note"]


def test_a_misspelt_constraint_ends_the_search_after_three_full_trainings(harness):
    id = harness.create(constraints={"los": {"max": 1}}, limits={"trials": 27})
    ended = harness.finish(id)
    assert ended["state"] == "failed" and "it never reported los;" in ended["reason"]
    assert sum(trial["step"] == 9 for trial in harness.trials(id)) == 3


POPULATION = {"name": "pbt", "population": 4, "interval": 2, "mutate": ["x"]}


def run_in_time(harness, id, step_seconds):
    worker = harness.worker(id)
    while harness.views.experiment(id)["state"] == "running":
        if worker.job or worker.ask():
            seconds = step_seconds * (worker.job["stop_step"] - worker.step)
            harness.engine.tick(seconds)
            request = worker.last_request()
            request["updates"][0]["ending"] |= {"seconds": seconds, "step_seconds": step_seconds}
            worker.send(request)
    return harness.views.experiment(id)


def test_a_clone_is_not_cheaper_for_having_begun_late(harness):
    id = harness.create(scheduler=POPULATION, limits={})
    run_in_time(harness, id, 1)
    page = harness.views.answer(id, Question(prefer="cost"), 100)
    trained = [each for each in page["items"] if each["step"] == 9]
    assert max(numbers(trained)) >= 4
    assert [each["usage"]["cost"] for each in trained] == pytest.approx([9 * SECOND] * len(trained))


def test_a_population_finishes_its_leader_before_the_last_of_the_money(harness):
    id = harness.create(scheduler=POPULATION, max_steps=20, limits={"cost": 29 * SECOND})
    assert run_in_time(harness, id, 0.5)["usage"]["cost"] <= 29 * SECOND
    assert harness.leaders(id)[0]["step"] == 20


@pytest.mark.parametrize(
    ("objective", "curve", "state", "reason"),
    [
        ("other", lambda *_: {"loss": 1}, "failed", "it never reported other"),
        ("other", lambda *_: {"loss": 1, "other": math.inf}, "diverged", "other was Infinity"),
        ("energy", lambda *_: {"loss": 1}, "failed", "energy was not measured"),
    ],
)
def test_a_trial_needs_all_its_objectives(harness, objective, curve, state, reason):
    id = harness.create(objectives={"loss": "min", objective: "min"}, limits={"trials": 1})
    assert harness.finish(id, curve)["state"] == "failed"
    (trial,) = harness.trials(id)
    assert trial["state"] == state and trial["reason"].startswith(reason)


def test_the_whole_front_keeps_its_checkpoints(harness):
    id = harness.create(**TABLE, limits={"checkpoint_bytes": 1})
    harness.finish(id, of_table)
    assert [each["number"] for each in harness.leaders(id) if each["checkpoint_step"]] == [
        0,
        1,
        3,
        5,
    ]


def used(worker, upto, seconds, save=False, **own):
    """A call that reports up to a step, so many seconds into its job."""
    usage = {"seconds": seconds, "cpu_seconds": seconds / 2, "peak_memory": 10 * upto}
    request = worker.request(worker.reports(upto, save))
    request["updates"][0]["usage"] = request["updates"][0]["reports"][-1]["usage"] = usage
    request["updates"][0]["reports"][-1]["metrics"] |= own
    return worker.send(request)


def test_a_lost_attempt_is_spent_but_is_not_what_the_model_cost(harness):
    resources = {"cpus": 2, "gpus": 0.5}
    measure = ["cost", "gpu_seconds", "peak_memory"]
    id = harness.create(scheduler="full", measure=measure, resources=resources)
    first, second = harness.worker(id), harness.worker(id)
    first.ask()
    used(first, 4, 40, save=True)
    used(first, 6, 60)
    harness.engine.tick(5)
    harness.engine.remove_worker(first.id, "died", blame=True)
    harness.restart()
    second.ask()
    used(second, 7, 30)
    used(second, 8, 40, cost=-1)
    metrics = harness.metrics(id, 0)
    assert metrics[7] == pytest.approx(
        {
            "loss": metrics[7]["loss"],
            "cost": 70 * 2.5 * SECOND,
            "gpu_seconds": 35,
            "peak_memory": 70,
        }
    )
    assert metrics[8]["cost"] == -1, "a trial's own report stands"
    total = {"seconds": 105, "cpu_seconds": 50, "gpu_seconds": 52.5, "peak_memory": 80}
    total = pytest.approx(total | {"cost": 105 * 2.5 * SECOND})
    assert harness.views.trial(f"{id}-0")["usage"] == total
    assert harness.views.experiment(id)["usage"] == total
    assert harness.views.spending() == [{"owner": "admin", "experiments": 1, "usage": total}]
    with pytest.raises(Invalid, match="usage"):
        used(second, 9, math.nan)


def test_a_lone_metric_named_cost_stays_the_trials_own(harness):
    id = harness.create(metric="cost", scheduler="full")
    worker = harness.worker(id)
    worker.ask()
    used(worker, 1, 10)
    assert list(harness.metrics(id, 0)[1]) == ["loss"]


def test_a_pack_that_dies_is_billed_once(harness):
    recipe = {"recipe": {"model": "mlp", "data": "digits"}}
    id = harness.create(trial=recipe, metric="val_loss", pack=4, scheduler="full")
    worker = harness.worker(id)
    assert len(worker.send(worker.request(wanted=4) | {"is_pack": True})["jobs"]) == 4
    harness.engine.tick(8)
    harness.engine.remove_worker(worker.id, "died", blame=False)
    assert harness.views.experiment(id)["usage"]["cost"] == pytest.approx(8 * SECOND)


def test_limits_cost_asks_to_save_then_stops_within_the_budget_and_can_be_raised(harness):
    id = harness.create(scheduler="full", limits={"cost": 40 * SECOND})
    workers = [harness.worker(id) for _ in range(2)]
    for worker in workers:
        worker.ask()
        used(worker, 1, 1)
    orders = []
    while harness.views.experiment(id)["state"] == "running":
        orders += workers[0].call()["orders"]
        harness.engine.tick(0.25)
    ended = harness.views.experiment(id)
    assert orders[0]["action"] == "pause" and "within limits.cost" in ended["reason"]
    assert 36 * SECOND < ended["usage"]["cost"] <= 40 * SECOND
    harness.engine.amend(id, {"limits": {"cost": 1, "trials": 2}})
    assert harness.finish(id)["counts"]["completed"] == 2


def test_prices_are_by_kind():
    def read(text):
        return read_settings({"RUNGWAY_PRICES": text}).prices

    assert read(" CPU = .04, gpu=1.5,H100=4,") == {"cpu": 0.04, "gpu": 1.5, "h100": 4}
    for bad in ("cpu=0,04,gpu=1", "cpu=$1,gpu=1", "cpu=-1,gpu=1", "cpu=1"):
        with pytest.raises(StartupError, match="RUNGWAY_PRICES"):
            read(bad)


@pytest.mark.parametrize("sampler", ["random", "auto"])
def test_each_trial_gets_a_worker_of_its_own_setting_through_restarts(harness, sampler):
    space = {
        "x": {"type": "float", "low": 0, "high": 1},
        "ranks": {"type": "int", "low": 1, "high": 3},
    }
    id = harness.create(space=space, apply="ranks", sampler=sampler, limits={"trials": 20})
    workers, jobs = {}, 0
    while harness.views.experiment(id)["state"] == "running":
        harness.engine.tick(0)
        for workload in harness.engine.workloads():
            for spare in workers.keys() - workload.needs.in_use:
                harness.engine.remove_worker(workers.pop(spare).id, "left", blame=False)
            if workload.needs.missing_setting is not None and len(workers) < 2:
                worker = harness.worker(id, setting=workload.needs.missing_setting)
                workers[worker.id] = worker
        for worker in workers.values():
            if worker.job or worker.ask():
                assert worker.job["params"]["ranks"] == worker.spec["resources"]["ranks"]
                worker.train()
                if (jobs := jobs + 1) % 10 == 0:
                    harness.restart()
        time.sleep(0.001)  # for the sampler
    ended = harness.views.experiment(id)
    assert (ended["state"], ended["trials"]) == ("finished", 20)
    assert all(trial["step"] for trial in harness.trials(id))


@pytest.mark.parametrize("repeats", [1, 2])
@pytest.mark.parametrize(
    "change",
    [{"forbid": ["threads > 2"]}, {"space": {"threads": {"type": "int", "low": 1, "high": 2}}}],
)
def test_ruling_out_a_setting_frees_the_trials_that_wait_behind_it(harness, change, repeats):
    space = {"threads": {"type": "choice", "values": [64, 1]}}
    id = harness.create(space=space, apply="threads", sampler="grid", repeats=repeats)

    def lacking():
        harness.engine.tick(0)
        return harness.engine.workloads()[0].needs.missing_setting

    assert eventually(lacking) == {"threads": 64}
    harness.engine.amend(id, change)
    assert eventually(lacking)["threads"] <= 2
    dropped = harness.trials(id)[:repeats]
    assert all(each["state"] == "failed" and "ruled out" in each["reason"] for each in dropped)


def test_a_trial_that_asked_for_its_ranks_fails_on_them(harness):
    id = harness.create(space={"ranks": 2}, apply="ranks")
    worker = harness.worker(id, setting={"ranks": 2})
    worker.ask()
    worker.call(ending={"outcome": "failed", "error": "its own fault"})
    assert harness.trials(id)[0]["state"] == "failed"


def test_unlike_workers_are_placed_by_their_kind_and_do_not_preempt_each_other():
    nodes = (("plain", Size(2, 0)), ("a", Size(2, 1, "A100")), ("h", Size(2, 1, "H100")))
    held = {"held": (("w", ("h",)),), "sizes": (Size(2, 0),)}
    assert plan((ResourceRequest(Size(1, 1, "A100"), 2, **held),), nodes).launches == ((0, ("a",)),)
    waiting = plan((ResourceRequest(Size(1, 1, "H100"), 2, **held),), nodes)
    assert (waiting.kept, waiting.launches) == ({"w"}, ())
