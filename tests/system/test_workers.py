"""Real trials on one real service with embedded Ray."""

import contextlib
import ipaddress
import json
import os
import signal

import psutil
import pytest
from live import eventually, is_alive

COUNTING = """
    import os, random, time

    class Total:
        value = 0.0
        def state_dict(self): return self.value
        def load_state_dict(self, value): self.value = value

    def main(trial):
        total = Total()
        trial.track(total=total)
        for step in trial.steps():
            time.sleep(trial.params.get("nap", 0))
            time.sleep(not os.path.exists(trial.params.get("slow_until", "/")))
            total.value += random.random()
            print("trial", trial.number, "step", step)
            trial.report(loss=trial.params["x"] + 1 / step, total=total.value, pid=os.getpid())
"""
UNIT = {"type": "float", "low": 0, "high": 1}


def pids(served, id):
    return {m["pid"] for trial in served.trials(id) for m in served.metrics(trial["id"]).values()}


def totals(served, id):
    trials = served.trials(id)
    return {
        (t["number"], s): m["total"] for t in trials for s, m in served.metrics(t["id"]).items()
    }


def test_asha_on_warm_workers_gives_the_numbers_of_straight_training(served):
    paused = served.submit(COUNTING, limits={"trials": 12, "concurrent": 2})
    assert served.ended(paused)["state"] == "finished"
    straight = served.submit(COUNTING, limits={"trials": 12}, scheduler="full")
    served.ended(straight)
    assert totals(served, paused).items() < totals(served, straight).items()
    assert len(pids(served, paused)) <= 2
    winner = served.leaders(paused)[0]
    assert served.logs(winner["trial_id"]).splitlines() == [
        f"trial {winner['number']} step {step}" for step in range(1, 10)
    ]


def test_everything_listens_on_loopback_only(served):
    served.ended(served.submit(COUNTING, limits={"trials": 1}))
    connections = []
    for process in served.processes():
        with contextlib.suppress(psutil.NoSuchProcess):  # The worker is on its way out.
            connections += process.net_connections("tcp")
    addresses = {
        ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
        for connection in connections
        if connection.status == psutil.CONN_LISTEN
    }
    assert addresses and all(address.is_loopback for address in addresses)
    assert (served.home / "token").stat().st_mode & 0o077 == 0


def test_each_experiment_runs_its_own_code_as_it_was_submitted(served):
    code = "from search import VALUE\ndef main(trial): trial.report(loss=VALUE)"
    specs = [
        served.project(code, {"search.py": f"VALUE = {n}"}, limits={"trials": 2}) for n in (1, 2)
    ]
    ids = [served.cli("submit", spec).stdout.strip() for spec in specs]
    (specs[0].parent / "search.py").write_text("VALUE = 99")
    for id in ids:
        served.ended(id)
    served.api.patch(f"/experiments/{ids[0]}", json={"limits": {"trials": 4}})
    served.ended(ids[0])
    assert [[trial["value"] for trial in served.trials(id)] for id in ids] == [[1] * 4, [2] * 2]


def test_env_secrets_inputs_threads_and_a_private_folder(served):
    code = """
        import json, os, pathlib
        def main(trial):
            assert not os.path.exists("left-behind")
            open("left-behind", "w").close()
            print(json.dumps(dict(os.environ)))
            trial.report(loss=int(pathlib.Path("data/rows").read_text()))
            if trial.number == 2:
                raise ValueError(os.environ["HUB_TOKEN"])
    """
    id = served.submit(
        code,
        {"big/rows": "42"},
        env={"LEVEL": 3},
        secrets=["HUB_TOKEN"],
        inputs={"data": "big"},
        limits={"trials": 3, "concurrent": 1},
    )
    served.ended(id)
    assert [trial["state"] for trial in served.trials(id)] == ["completed", "completed", "failed"]
    assert served.leaders(id)[0]["value"] == 42
    env = json.loads(served.logs(f"{id}-0"))
    assert (env["LEVEL"], env["HUB_TOKEN"], env["OMP_NUM_THREADS"]) == ("3", "[HUB_TOKEN]", "1")
    assert env["HOME"] == os.environ["HOME"] and "UNLISTED" not in env
    assert not any(b"s3cr3t-value" in file.read_bytes() for file in served.home.glob("rungway.db*"))
    assert not any(b"big/rows" in file.read_bytes() for file in served.home.glob("files/code/*"))


def test_failures_keep_their_cause_and_do_not_stop_the_others(served):
    code = """
        import ctypes
        def main(trial):
            for step in trial.steps():
                match trial.params["fate"]:
                    case "raise": {}["missing"]
                    case "crash": print("last words"); ctypes.string_at(0)
                    case "nan": trial.report(loss=float("nan"))
                    case "typo": trial.report(los=1)
                    case "fine": trial.report(loss=1)
    """
    fates = ["raise", "crash", "nan", "typo", "fine"]
    id = served.submit(
        code,
        space={"fate": {"type": "choice", "values": fates}},
        sampler="grid",
        limits={"concurrent": 2},
    )
    assert served.ended(id)["state"] == "finished"
    trials = {fate: served.get(f"/trials/{id}-{number}") for number, fate in enumerate(fates)}
    states = ["failed", "failed", "diverged", "failed", "completed"]
    assert [trial["state"] for trial in trials.values()] == states
    assert '{}["missing"]' in trials["raise"]["error"]
    assert "signal 11" in trials["crash"]["reason"] and "last words" in trials["crash"]["error"]
    assert len(trials["crash"]["attempts"]) == 3
    assert "it reported los" in trials["typo"]["reason"]
    eventually(lambda: not served.workers())


def test_a_hang_fails_its_trial_and_the_next_gets_a_worker(served):
    code = "import time\ndef main(trial): time.sleep(600)"
    id = served.submit(code, limits={"trials": 2, "concurrent": 1, "trial_time": 1})
    served.ended(id)
    reasons = [(trial["state"], trial["reason"]) for trial in served.trials(id)]
    assert reasons == [("failed", "it ran past limits.trial_time (1 s)")] * 2
    eventually(lambda: not served.workers())


@pytest.mark.parametrize(
    ("code", "changes", "cause"),
    [
        ("import not_installed", {}, "No module named 'not_installed'"),
        ("def main(trial:", {}, "SyntaxError"),
        ("def mian(trial): pass", {}, "it defines mian"),
        ("def main(): pass", {}, "one argument"),
        ("import argparse; argparse.ArgumentParser().error('needs --lr')", {}, "needs --lr"),
        ("import os; os.abort()", {}, "signal 6"),
        (COUNTING, {"secrets": ["ABSENT"]}, "ABSENT is not set"),
    ],
)
def test_code_that_cannot_load_fails_the_experiment(served, code, changes, cause):
    ended = served.ended(served.submit(code, **changes))
    assert (ended["state"], ended["trials"]) == ("failed", 0)
    assert cause in ended["reason"]


def test_asha_stops_a_command_and_runs_each_only_once(served):
    script = "echo started; for s in $(seq 9); do echo rungway: loss={x}; sleep 0.02; done"
    id = served.submit(trial={"command": ["sh", "-c", script]})
    ended = served.ended(id)
    assert ended["counts"]["stopped"] and ended["warnings"] == []
    for trial in served.trials(id):
        assert served.logs(trial["id"]).count("started") == 1
    assert served.leaders(id)[0]["value"] == min(t["params"]["x"] for t in served.trials(id))


def test_a_function_that_saves_nothing_retrains_and_status_says_so(served):
    code = """
        def main(trial):
            done = 0
            for step in trial.steps():
                done += 1
                trial.report(loss=trial.number, done=done)
    """
    id = served.submit(code, limits={"trials": 9, "concurrent": 1})
    served.ended(id)
    assert [metrics["done"] for metrics in served.metrics(f"{id}-0").values()] == list(range(1, 10))
    assert "were trained again" in served.cli("status", id).stdout


def test_fresh_process(served):
    id = served.submit(
        COUNTING, resources={"fresh_process": True}, scheduler="full", limits={"trials": 5}
    )
    served.ended(id)
    assert len(pids(served, id)) == 5


def test_a_functions_leftover_child_is_gone_before_the_next_trial(served, tmp_path):
    code = f"""
        import contextlib, pathlib, psutil, subprocess
        def main(trial):
            note = pathlib.Path("{tmp_path}/pid")
            alive = False
            with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
                alive = psutil.Process(int(note.read_text())).status() != "zombie"
            note.write_text(str(subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 300"]).pid))
            trial.report(loss=alive)
    """
    id = served.submit(code, limits={"trials": 3, "concurrent": 1})
    served.ended(id)
    assert [trial["value"] for trial in served.trials(id)] == [0, 0, 0]


def test_a_request_beyond_the_cluster_says_why_it_waits_and_blocks_nobody(served):
    greedy = served.submit(COUNTING, resources={"gpus": 99})
    assert served.ended(served.submit(COUNTING))["state"] == "finished"
    assert "large enough node (cpus: 1, gpus: 99)" in served.experiment(greedy)["reason"]
    served.cli("cancel", greedy)


def test_pause_frees_the_workers_and_resume_redoes_nothing(served, tmp_path):
    id = served.submit(
        COUNTING,
        space={"x": UNIT, "slow_until": str(tmp_path / "hurry")},
        scheduler="full",
        max_steps=100,
        limits={"trials": 1},
    )
    eventually(lambda: served.experiment(id)["steps"])
    assert "paused" in served.cli("pause", id).stdout
    (pid,) = pids(served, id)
    eventually(lambda: not is_alive(int(pid)))
    (tmp_path / "hurry").touch()
    served.cli("resume", id, "--wait")
    first, second = served.get(f"/trials/{id}-0")["attempts"]
    assert 0 < first["end_step"] == second["start_step"] < second["end_step"] == 100


def test_cancel_kills_a_trial_in_mid_step(served):
    id = served.submit(trial={"command": ["sleep", "4321"]}, limits={"trials": 1})
    eventually(lambda: served.processes("sleep 4321"))
    served.cli("cancel", id)
    eventually(lambda: not served.processes("sleep 4321"))
    assert served.trials(id)[0]["state"] == "stopped"


def test_the_time_limit_ends_with_a_fully_trained_winner(served):
    id = served.submit(COUNTING, space={"x": UNIT, "nap": 0.1}, limits={"time": 15})
    ended = served.ended(id)
    assert ended["state"] == "finished" and ended["trials"] > 3
    assert served.leaders(id)[0]["step"] == 9


def test_a_native_call_longer_than_the_lease_is_not_a_freeze(served):
    code = f"""
        import itertools, time
        def main(trial):
            end = time.monotonic() + {served.env["RUNGWAY_LEASE_SECONDS"]} + 3
            sum(itertools.takewhile(end.__gt__, iter(time.monotonic, None)))  # It holds the lock.
            trial.report(loss=1)
    """
    id = served.submit(code, limits={"trials": 1, "retries": 0})
    assert served.ended(id)["state"] == "finished"


@pytest.mark.parametrize("frozen", ["worker", "worker and actor"])
def test_a_frozen_worker_loses_its_trial_and_writes_nothing_more(served, tmp_path, frozen):
    id = served.submit(
        COUNTING,
        space={"x": UNIT, "slow_until": str(tmp_path / "hurry")},
        scheduler="full",
        max_steps=60,
        limits={"trials": 1},
    )
    eventually(lambda: served.experiment(id)["steps"])
    worker = psutil.Process(int(pids(served, id).pop()))
    victims = [worker] if frozen == "worker" else [worker, worker.parent()]
    for victim in victims:
        victim.send_signal(signal.SIGSTOP)
    eventually(lambda: served.get(f"/trials/{id}-0")["attempts"][0]["outcome"] == "lost")
    before = served.metrics(f"{id}-0")
    (tmp_path / "hurry").touch()
    if frozen == "worker":
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.resume()
    assert served.ended(id)["state"] == "finished"
    after = served.metrics(f"{id}-0")
    assert list(after) == list(range(1, 61))
    assert {s for s, m in after.items() if m["pid"] == worker.pid} <= before.keys()
    eventually(lambda: not any(is_alive(victim.pid) for victim in victims))


def test_in_a_batch_a_crash_fails_only_its_trial_and_a_slow_trial_holds_up_none(served, tmp_path):
    code = f"""
        import os, time
        def main(trial):
            if trial.number == 150:
                os.abort()
            while trial.number == 300 and not os.path.exists("{tmp_path}/go"):
                time.sleep(0.05)
            trial.report(loss=trial.number)
    """
    id = served.submit(code, scheduler="full", limits={"trials": 400, "retries": 0})
    eventually(lambda: served.experiment(id)["counts"]["completed"] == 398)
    (tmp_path / "go").touch()
    served.ended(id)
    values = [trial["value"] for trial in served.trials(id)]
    assert values == [None if number == 150 else number for number in range(400)]
