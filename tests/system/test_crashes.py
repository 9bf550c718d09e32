"""`kill -9`, with real processes, on each database."""

import contextlib
import itertools
import json
import os
import random
import time

import psutil
import pytest
from live import eventually, is_alive
from ray._private.utils import get_num_cpus

# Each step is written in a ledger of the trial's own, which no crash can take back. At the
# ledger's limit the trial waits, so that a search cannot run away from a test that is slow.
TRAIN = """
    import os, random, time

    class Total:
        value = 0.0
        def state_dict(self): return self.value
        def load_state_dict(self, value): self.value = value

    def is_at_limit(ledger):
        with open(ledger) as lines:
            limit = ledger + ".limit"
            return os.path.exists(limit) and len(list(lines)) >= os.path.getsize(limit)

    def main(trial):
        total = Total()
        trial.track(total=total)
        for step in trial.steps():
            started = time.time()
            time.sleep(0.05)
            total.value += random.random() / 50
            with open(os.environ["LEDGER"], "a") as ledger:
                print(trial.number, step, started, time.time(), file=ledger)
            while is_at_limit(os.environ["LEDGER"]):
                time.sleep(0.05)
            trial.report(loss=(trial.params["x"] - 0.3) ** 2 + total.value / step)
"""


def entries(ledger):
    return [line.split() for line in ledger.read_text().splitlines()] if ledger.exists() else []


def limit(ledger, count=10_000):
    """The limit is a file's size, which changes in one go."""
    with ledger.with_suffix(".limit").open("a") as file:
        file.truncate(count)


def victim(live, name):
    if name == "service":
        return psutil.Process(live.service()["pid"])
    if name in ("worker", "actor"):
        (worker,) = eventually(live.workers)
        return worker if name == "worker" else worker.parent()
    if name == "driver":
        return live.processes("rungway.service.cluster.driver")[0]
    return live.processes(named=name)[0]


def history(live, id):
    trials = live.trials(id)
    return (
        [(t["params"], t["state"], t["step"], live.metrics(t["id"])) for t in trials],
        [item | {"trial_id": None} for item in live.leaders(id)],
    )


def test_kills_at_any_moment_change_no_trial_and_no_rank(live, database_url):
    live.env["RUNGWAY_DATABASE_URL"] = database_url
    changes = {"sampler": "tpe", "limits": {"trials": 50, "concurrent": 1}}
    ledger = live.folder / "ledger"
    spec = live.project(TRAIN, env={"LEDGER": str(ledger)}, **changes)
    victims = ["worker", "service", "actor", "gcs_server", "run", "raylet", "driver", "worker"]
    if database_url.startswith("postgresql"):  # To the database, Ray's deaths are lost workers.
        victims = ["run", "service", "worker", "actor"]
    moments = random.Random(database_url[:6])

    limit(ledger, 1)
    run = live.start("run", spec, "--json")
    for at, name in enumerate(victims):
        # Every second kill finds the trial waiting at the limit, and so is sure to hit a job.
        due = len(entries(ledger)) + moments.randint(7, 9)
        limit(ledger, due if at % 2 else due + 3)
        eventually(lambda due=due: len(entries(ledger)) >= due, longest_pause=0.05)
        worker = victim(live, "worker")
        time.sleep(moments.random() / 20)
        if name == "run":
            run.kill()
            run.communicate()
            live.assert_nothing_runs()
            run = live.start("run", spec, "--json")
        else:
            (worker if name == "worker" else victim(live, name)).kill()
        eventually(lambda worker=worker: not is_alive(worker.pid))
    limit(ledger)
    id = json.loads(live.outcome(run).stdout)["items"][0]["trial_id"].partition("-")[0]
    live.assert_nothing_runs()

    live.serve()
    calm = live.submit(TRAIN, env={"LEDGER": os.devnull}, **changes)
    live.ended(calm)
    assert history(live, id) == history(live, calm)
    attempts = [a for t in live.trials(id) for a in live.get(f"/trials/{t['id']}")["attempts"]]
    assert sum(attempt["outcome"] == "lost" for attempt in attempts) >= len(victims) // 2
    redone = len(entries(ledger)) - live.experiment(id)["steps"]
    assert 0 <= redone <= len(victims) * 6, "a kill costs at most the job that it hits"
    eventually(lambda: len(os.listdir(live.home / "files/checkpoints" / id)) == 50)


def test_no_kill_leaves_a_commands_children_behind(live):
    script = "trap '' TERM; sleep 7001 & setsid sleep 7001 & echo rungway: loss=1; wait"
    live.serve()
    live.submit(
        trial={"command": ["sh", "-c", script]},
        scheduler="full",
        limits={"trials": 1, "retries": 9},
    )

    def sleepers():
        return set(live.processes("sleep 7001", named="sleep"))

    for name in ("worker", "actor", "raylet", "service"):
        old = eventually(lambda: len(found := sleepers()) == 2 and found)
        victim(live, name).kill()
        eventually(lambda old=old: old.isdisjoint(sleepers()))
    live.assert_nothing_runs()

    # With the guards killed too, the next start has to find what is left.
    live.serve()
    old = eventually(lambda: len(found := sleepers()) == 2 and found)
    for process in [
        *live.processes("rungway-guard"),
        victim(live, "worker"),
        victim(live, "driver"),  # It would take Ray down by itself.
        victim(live, "service"),
    ]:
        process.suspend()
    for process in [*live.processes("rungway-guard"), victim(live, "service")]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert old == sleepers()
    rays_own = live.processes("ray::")
    assert rays_own
    live.serve()
    assert not any(is_alive(process.pid) for process in [*old, *rays_own])


def test_two_runs_share_one_home_and_never_book_a_device_twice(live, database_url):
    live.env["RUNGWAY_DATABASE_URL"] = database_url
    whole_machine = {"cpus": get_num_cpus()}
    ledger = live.folder / "ledger"
    specs = [
        live.project(TRAIN, env={"LEDGER": str(ledger)}, resources=whole_machine, seed=seed)
        for seed in (1, 2)
    ]
    limit(ledger, 1)
    runs = [live.start("run", spec, "--json") for spec in specs]
    live.attach()
    eventually(lambda: entries(ledger) and len(live.get("/experiments")["items"]) == 2)
    assert len(live.processes("rungway.service.cluster.driver")) == 1
    limit(ledger)
    for run in runs:
        assert len(json.loads(live.outcome(run).stdout)["items"]) == 9
    spans = sorted((float(start), float(end)) for _, _, start, end in entries(ledger))
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans))
    live.assert_nothing_runs()


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_trials_train_on_through_a_restart_of_postgresql(live, database_url, postgres):
    live.env["RUNGWAY_DATABASE_URL"] = database_url
    ledger = live.folder / "ledger"
    limit(ledger, 60)
    run = live.start("run", live.project(TRAIN, env={"LEDGER": str(ledger)}, scheduler="full"))
    eventually(lambda: len(entries(ledger)) > 10)
    postgres.restart()
    limit(ledger)
    assert "9 completed), 81 steps" in live.outcome(run).stderr
    assert len(entries(ledger)) == 81
