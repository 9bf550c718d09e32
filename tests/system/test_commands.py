"""The command line, as a user runs it."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from live import eventually
from postgres import free_port
from specs import EXAMPLES

import rungway
from rungway.common.settings import read_settings
from rungway.service.cluster.cluster import driver_environment

TRAIN = """
    import os, time

    class Weights:
        steps = 0
        def state_dict(self): return {"steps": self.steps}
        def load_state_dict(self, state): self.steps = state["steps"]

    def main(trial):
        weights = Weights()
        trial.track(weights=weights)
        for step in trial.steps():
            time.sleep(not os.path.exists(trial.params.get("slow_until", "/")))
            weights.steps += 1
            print("at step", step)
            trial.report(loss=trial.params.get("x", 0) + 1 / weights.steps)
"""


def test_run_then_read_and_extend_with_no_service(live):
    spec = live.project(TRAIN, name="[bold]mine\x1b[2J")
    board = json.loads(live.cli("run", spec, "--json").stdout)
    # The guards outlive what they guard by a moment.
    assert not live.processes("rungway.service") + live.processes("rungway.trainers")
    live.assert_nothing_runs()
    winner = board["items"][0]
    id = winner["trial_id"].partition("-")[0]
    assert (len(board["items"]), winner["rank"], winner["step"]) == (9, 1, 9)

    assert f"{id}  [bold]mine\\x1b[2J  finished" in live.cli("list").stdout
    assert f"by trial {winner['trial_id']}" in live.cli("status", id[:6]).stdout
    assert json.loads(live.cli("leaderboard", "--json").stdout) == board
    assert live.cli("leaderboard", id, "--step", "1", "--limit", "2").stdout.count("\n") == 3
    assert live.cli("logs", winner["trial_id"]).stdout.endswith("at step 9\n")
    for options in ([], [winner["number"], "-o", "copy"]):
        folder = Path(live.cli("checkpoint", id, *options).stdout.strip())
        assert pickle.loads((folder / "weights.pkl").read_bytes()) == {"steps": 9}
    assert "in the way" in live.cli("checkpoint", id, "-o", "copy", code=2).stderr
    assert "there is no experiment" in live.cli("status", "nonsense", code=1).stderr
    assert "is finished" in live.cli("pause", id, code=1).stderr
    assert "They are totals" in live.cli("extend", id, "--trials", "5").stderr

    assert "No service is running" in live.cli("extend", id, "--trials", "12").stderr
    again = live.cli("run", spec)
    assert "12/12 trials" in again.stderr and f"Best checkpoint: {live.home}" in again.stdout
    assert len(json.loads(live.cli("list", "--json").stdout)["items"]) == 1


def test_ctrl_c_leaves_nothing_running_and_the_same_command_goes_on(live):
    hurry = live.folder / "hurry"
    spec = live.project(TRAIN, space={"slow_until": str(hurry)}, scheduler="full", max_steps=60)
    bystander = live.cli("submit", live.project(TRAIN)).stdout.strip()
    run = live.start("run", spec)
    live.attach()
    id = eventually(lambda: [e["id"] for e in live.get("/experiments")["items"] if e["steps"]])[0]
    os.killpg(run.pid, signal.SIGINT)
    assert f"rungway resume {id} --wait" in live.outcome(run, code=130).stderr
    assert not live.processes("ray")
    live.assert_nothing_runs()

    hurry.touch()
    assert "Going on" in live.cli("run", spec).stderr
    assert live.cli("logs", id).stdout.splitlines() == [f"at step {n}" for n in range(1, 61)]
    assert json.loads(live.cli("status", bystander, "--json").stdout)["trials"] == 0
    live.serve()
    assert live.ended(bystander)["state"] == "finished"


def test_run_uses_the_service_at_rungway_url(served, live):
    remote = {
        "RUNGWAY_URL": served.service()["url"],
        "RUNGWAY_TOKEN": (served.home / "token").read_text(),
    }
    finished = live.cli("run", EXAMPLES / "command/spec.yaml", **remote)
    assert "18/18 trials" in finished.stderr
    failed = live.cli("run", live.project("import absent"), code=1, **remote)
    assert "No module named 'absent'" in failed.stderr
    assert "RUNGWAY_TOKEN" in live.cli("list", code=1, **remote | {"RUNGWAY_TOKEN": "x"}).stderr
    assert not live.home.exists()
    assert "another service holds" in served.cli("serve", "--port", "0", code=1).stderr


def test_the_function_example_learns(served):
    board = json.loads(served.cli("run", EXAMPLES / "function/spec.yaml", "--json").stdout)
    assert board["items"][0]["step"] == 27 and board["items"][0]["value"] < 0.2


@pytest.mark.parametrize("command", ["run", "submit", "plan", "check"])
def test_a_bad_spec_exits_2_and_starts_nothing(live, command):
    refused = live.cli(command, live.project(TRAIN, limits={"trails": 3}), code=2)
    assert "limits.trails: is not a known key; did you mean 'trials'?" in refused.stderr
    assert "No such file" in live.cli(command, "absent.yaml", code=2).stderr
    assert refused.stdout == "" and not live.home.exists()


def test_another_tools_file_is_pointed_to_import(live):
    (live.folder / "sweep.yaml").write_text("method: grid\nparameters: {x: {values: [1]}}")
    assert "rungway import sweep.yaml" in live.cli("run", "sweep.yaml", code=2).stderr
    assert live.cli("--version").stdout.strip() == rungway.__version__


def test_a_bad_setting_is_named(live):
    spec = live.project(TRAIN)
    refused = live.cli("run", spec, code=1, RUNGWAY_DATABASE_URL="mysql://db")
    assert "RUNGWAY_DATABASE_URL must be" in refused.stderr
    assert "must start with http" in live.cli("list", code=1, RUNGWAY_URL="host:1").stderr
    live.assert_nothing_runs()


@pytest.mark.parametrize(
    "example", sorted(path.parent.name for path in EXAMPLES.glob("*/spec.yaml"))
)
def test_every_example_has_a_plan_and_no_warning(live, example):
    plan = json.loads(live.cli("plan", EXAMPLES / example / "spec.yaml", "--json").stdout)
    assert plan["brackets"][0][0]["trials"] > 1 and plan["warnings"] == []


@pytest.mark.parametrize(
    ("code", "exit_code", "words"),
    [
        (TRAIN, 0, "the same numbers after a pause"),
        (TRAIN.replace("loss=", "clock=time.time(), loss="), 0, "the same numbers after a pause"),
        (TRAIN.replace("trial.track(weights=weights)", ""), 1, "Not saved: weights"),
        (TRAIN.replace("weights=weights", "other=Weights()"), 1, "Not saved: weights"),
        (
            TRAIN.replace("for step", "best = 0\n        for step")
            .replace("print(", "best += 1; print(")
            .replace("loss=", "best=best, loss="),
            1,
            "Not saved: best",
        ),
        (
            TRAIN.replace("for step", "best = 0\n        for step").replace(
                "print(", "best += 1; print("
            ),
            0,
            "a pause resets best",
        ),
        (TRAIN.replace("loss=", "los="), 1, "reported los, but not loss"),
        (TRAIN.replace("+= 1", "/= 0"), 1, "ZeroDivisionError"),
    ],
    ids=["sound", "timing", "nothing", "object", "number", "latent", "typo", "raises"],
)
def test_check(live, code, exit_code, words):
    checked = live.cli("check", live.project(code), code=exit_code)
    assert words in checked.stdout + checked.stderr
    assert not live.home.exists()


@pytest.mark.parametrize(
    ("max_steps", "exit_code", "words"),
    [(10**9, 0, "not yet reported size,"), (9, 1, "ended without reporting size.")],
)
def test_check_names_a_goal_that_is_not_reported(live, max_steps, exit_code, words):
    bounds = {"size": {"max": 5}, "cost": {"max": 5}}
    spec = live.project(TRAIN, max_steps=max_steps, constraints=bounds)
    checked = live.cli("check", spec, code=exit_code)
    assert words in checked.stdout + checked.stderr


def test_an_outside_ray_cluster_shares_out_its_gpus(live):
    """Ray is told that it has GPUs, so this tests their assignment and no device."""
    address = f"127.0.0.1:{free_port()}"
    head_home = {"RUNGWAY_HOME": str(live.folder / "head")}
    env = driver_environment(read_settings(head_home), live.env) | {"RAY_AUTH_TOKEN": "a" * 32}
    env.pop("CUDA_VISIBLE_DEVICES", None)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        options = [
            "--num-cpus=4",
            "--num-gpus=2",
            "--include-dashboard=false",
            f"--temp-dir={folder}",
        ]
        start = [Path(sys.executable).with_name("ray"), "start", "--head", *options]
        start.append(f"--port={address.split(':')[1]}")
        # Linux shares the CPUs out by session, and Ray gives itself only 30 s to start.
        subprocess.run(start, env=env, check=True, start_new_session=True)
        live.env |= {name: value for name, value in env.items() if name.startswith("RAY_")}
        live.env["RAY_ADDRESS"] = address
        live.serve()
        code = f"""
            import os, time
            def main(trial):
                assert trial.device == "cuda"
                os.mkdir(f"{live.folder}/here-{{trial.number}}")
                while sum(name.startswith("here-") for name in os.listdir("{live.folder}")) < 4:
                    time.sleep(0.05)
                trial.report(loss=int(os.environ["CUDA_VISIBLE_DEVICES"]))
        """
        id = live.submit(code, resources={"gpus": 0.4, "cpus": 0.5}, limits={"trials": 4})
        live.ended(id)
        assert sorted(trial["value"] for trial in live.trials(id)) == [0, 0, 1, 1]
        code = "import os\ndef main(trial): trial.report(loss=int(os.environ['OMP_NUM_THREADS']))"
        ended = live.ended(live.submit(code, resources={"cpus": 3.5}, limits={"trials": 1}))
        assert "the cluster has GPUs" in ended["warnings"][0]
        assert live.leaders(ended["id"])[0]["value"] == 3
        live.close()


def test_a_copy_of_a_live_home_is_a_service_of_its_own(live):
    live.serve()
    eventually(lambda: live.get("/cluster")["nodes"])
    (raylet,) = live.processes(named="raylet")
    subprocess.run(["cp", "-a", live.home, copy := live.folder / "copy"])
    other = live.start("serve", "--port", "0", RUNGWAY_HOME=str(copy))
    assert "serving at" in other.stdout.readline()
    eventually(lambda: len(live.processes(named="raylet")) == 2)
    assert raylet.is_running()
