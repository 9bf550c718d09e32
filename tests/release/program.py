"""A user's program for release 7a58fd8. It must never be changed to suit a later release.

It uses every public name, command, flag and route. Run it in an empty folder, with a new
RUNGWAY_HOME. Its commands and requests are listed in `used.txt`.
"""

import contextlib
import io
import json
import os
import pickle
import random
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import gymnasium
import httpx
import torch

import rungway
from rungway import plugins
from rungway.huggingface import RungwayCallback as HuggingFaceCallback
from rungway.lightning import RungwayCallback as LightningCallback
from rungway.rl import Agent
from rungway.trainers.recipes.models import build_model

USED = []
SPEC = {
    "name": "program",
    "metric": "loss",
    "max_steps": 3,
    "space": {"x": {"type": "choice", "values": [3, 1, 2]}},
    "sampler": "grid",
    "keep_best": True,
    "trial": {"function": "train:main"},
    "limits": {"trials": 3},
}
TRAIN = """
import rungway

def rows(params):
    return [1, 2]

def main(trial: rungway.Trial):
    assert (trial.device, trial.rank, trial.world_size) == ("cpu", 0, 1)
    assert trial.data(rows) == [1, 2] and trial.seed != trial.data_seed
    trial.track(state=(state := {"steps": 0}))
    for step in trial.steps():
        state["steps"] += 1
        (trial.checkpoint_dir / "note.txt").write_text(f"{trial.number} {step}/{trial.max_steps}")
        print("trained", step)
        trial.report({"steps": state["steps"]}, loss=trial.params["x"] + abs(step - 2))
        if opponent := trial.opponent():
            assert isinstance(opponent, rungway.Opponent) and opponent in trial.opponents
            opponent.load(state=(theirs := {"steps": 0}))
            note = (opponent.checkpoint_dir / "note.txt").read_text()
            assert note.startswith(f"{opponent.number} {opponent.step}/")
            assert theirs["steps"] == opponent.step and opponent.params and opponent.share > 0
            trial.report_match(opponent, wins=2, draws=1, losses=trial.number)

def curve(params):
    return [(params["x"], 1.0)] * 3
"""
COMMAND = """
test "$RUNGWAY_PARAMS" = "{\\"x\\": $0}" -a "$RUNGWAY_CHECKPOINT_DIR" = "$1" || exit 1
for step in $(seq $((RUNGWAY_START_STEP + 1)) $RUNGWAY_STOP_STEP); do
    echo $RUNGWAY_TRIAL_NUMBER $RUNGWAY_SEED $RUNGWAY_DATA_SEED $RUNGWAY_MAX_STEPS >> $1/lines
    echo rungway: step=$step loss=$0 words=$(wc -w < $1/lines)
done
"""


def start(line, **variables):
    words = line.split()
    command = " ".join(["rungway", *words[: 2 if words[0] == "token" else words[0][0] != "-"]])
    USED.append(f"command {command}")
    USED.extend(f"flag {command} {word}" for word in words if word.startswith("-"))
    return subprocess.Popen(
        [sys.executable, "-m", "rungway", *words],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        text=True,
    )


def cli(line, **variables):
    process = start(line, **variables)
    printed = process.communicate()[0].strip()
    assert process.returncode == 0, line
    return json.loads(printed) if "--json" in line else printed


@contextlib.contextmanager
def raises(kind):
    caught = []
    try:
        yield caught
    except kind as error:
        caught.append(error)
    assert caught, kind


def commands():
    assert cli("--version") == rungway.__version__
    assert "max_steps" in json.loads(cli("schema"))["properties"]
    Path("sweep.yaml").write_text("method: grid\nparameters: {x: {values: [1, 2]}}")
    assert "space:" in cli("import sweep.yaml")
    assert cli("plan spec.json --json")["total_steps"] == 5
    noise = "--stragglers 0.1 --losses 0.01 --speedup 1.5"
    assert cli(f"simulate spec.json --curve train:curve --workers 2 --seconds 99 {noise} --json")
    assert "The trial runs" in cli("check spec.json")

    assert cli("run spec.json --new --json")["items"][0]["value"] == 2
    assert cli("status program --json")["state"] == "finished"
    id = cli("list --json")["items"][0]["id"]
    assert cli(f"leaderboard {id} --by best --limit 1 --json")["items"][0]["value"] == 1
    asked = "--step 1 --where loss<4 --within 1 --prefer steps"
    assert len(cli(f"leaderboard {id} {asked} --json")["items"]) == 2
    assert cli(f"logs {id} 1") == "trained 1\ntrained 2\ntrained 3"
    assert cli(f"lineage {id}-1 --json")["items"][0]["params"] == {"x": 1}
    folder = Path(cli("checkpoint"))
    files = set(os.listdir(folder)) - {".rungway-checksums.json"}  # Later releases add this one.
    assert files == {".rungway.pkl", "note.txt", "state.pkl"}
    assert pickle.loads((folder / ".rungway.pkl").read_bytes())["objects"] == {"state": "state.pkl"}
    assert Path(cli("checkpoint --best -o ../best"), "note.txt").read_text() == "1 2/3"
    assert Path(cli("checkpoint --step 3 --output ../last"), "note.txt").read_text() == "1 3/3"
    assert cli("export --format csv --history").startswith("number,trial_id,step,params.x")
    cli("export -o ../all.json")
    assert json.loads(Path("../all.json").read_text())["format"] == 1
    cli("export --output ../study.db")

    wider = SPEC | {"space": {"x": {"type": "choice", "values": [0]}}, "resources": {"cpus": 1}}
    Path("../wider.json").write_text(json.dumps(wider))
    limits = "--trials 4 --steps 99 --time 1h --cost 9 --concurrent 1 --failures 2"
    files = "--space ../wider.json --layout ../wider.json"
    cli(f"extend {id} {limits} {files} --priority 1 --weight 2 --wait")
    assert cli("status --json")["trials"] == 4
    id = cli("submit endless.json")
    assert cli(f"pause {id}").endswith("paused") and cli(f"resume {id}").endswith("running")
    assert cli(f"cancel {id}").endswith("cancelled")
    assert "Best checkpoint" in cli(f"resume {cli('submit slow.json')} --wait")

    assert cli("cluster --json")["nodes"] and "#/?pass=" in cli("dashboard")
    assert cli("tune-collectives --ranks 2 --cpus 0.5 --largest 1KiB --json")["items"]
    assert cli("token create reader --read-only")
    assert cli("token list --json")["items"][0]["read_only"]
    cli("token revoke reader")
    cli("backup ../backup")
    assert "Restored 3" in cli("restore ../backup --replace-files", RUNGWAY_HOME="../restored")


def routes(url, token):
    api = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}, trust_env=False)

    def call(route, id="", body=None, **query):
        method, path = route.split()
        path = path if path in ("/healthz", "/metrics") else f"/api/v1{path}"
        USED.extend([f"route {method} {path}", *(f"query {method} {path} {q}" for q in query)])
        content = {"content" if isinstance(body, bytes) else "json": body}
        answer = api.request(method, re.sub(r"\{\w+\}", id, path), params=query, **content)
        is_json = answer.raise_for_status().headers.get("content-type") == "application/json"
        return answer.json() if is_json and answer.content else answer.content

    assert call("GET /healthz", ready=True) == {"status": "ok"}
    assert b"rungway_reports_total" in call("GET /metrics") and call("GET /cluster")["nodes"]
    assert call("POST /plans", body=SPEC)["brackets"][0][0] == {"trials": 3, "steps": 1}
    code = call("POST /code", body=tar_of("train.py"))["id"]
    id = call("POST /experiments", body=SPEC | {"max_steps": 10**6}, code=code)["id"]
    for action, state in {"pause": "paused", "resume": "running", "cancel": "cancelled"}.items():
        assert call(f"POST /experiments/{{id}}/{action}", id)["state"] == state
    call("DELETE /experiments/{id}", id)
    population = {"name": "league", "population": 3, "interval": 1, "mutate": "x"}
    league = SPEC | {"metric": None, "scheduler": population, "keep_best": False, "limits": {}}
    id = call("POST /experiments", body=league, code=code)["id"]
    assert b"event: played" in call("GET /experiments/{id}/events", id, cursor=0)
    assert call("GET /experiments/{id}/league", id)["matches"]
    assert call("GET /trials/{id}/checkpoint", f"{id}-0", step=1)

    id = call("POST /experiments", body=SPEC, code=code)["id"]
    call("GET /experiments/{id}/events", id)
    assert call("PATCH /experiments/{id}", id, {"priority": 2})["spec"]["priority"] == 2
    assert call("GET /experiments/{id}", id)["state"] == "finished"
    assert call("GET /experiments", limit=1, cursor=10**6, mine=True)["items"][0]["id"] == id
    assert call("GET /experiments", fingerprint="0" * 64)["items"] == []
    page = {"limit": 1, "cursor": 1}
    assert call("GET /experiments/{id}/trials", id, state="completed", **page)["items"]
    assert call("GET /experiments/{id}/records", id, history=True, **page)["items"][0]["history"]
    board = "GET /experiments/{id}/leaderboard"
    assert call(board, id, by="last", step=1, **page)["items"][0]["value"] == 3
    assert call(board, id, where="loss<9", within="1%", prefer="steps", reference=9)["items"]
    assert call("GET /trials/{id}", f"{id}-1")["checkpoint_step"] == 3
    assert call("GET /trials/{id}/metrics", f"{id}-1", **page)["next"] == "2"
    assert call("GET /trials/{id}/lineage", f"{id}-1", **page)["items"][0]["end_step"] == 3
    assert call("GET /trials/{id}/logs", f"{id}-1").startswith(b"trained 1")
    with tarfile.open(
        fileobj=io.BytesIO(call("GET /trials/{id}/checkpoint", f"{id}-1", best=True))
    ) as archive:
        assert archive.extractfile("note.txt").read() == b"1 2/3"
    assert call("GET /spending")["items"][0]["owner"] == "admin" and call("POST /passes")["token"]
    assert call("POST /tokens", body={"name": "a"})["token"] and call("GET /tokens")["items"]
    call("DELETE /tokens/{name}", "a")


def tar_of(name):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.add(name)
    return buffer.getvalue()


def client(url, token):
    api = rungway.Client(url, token, patience=5, timeout=60)
    assert api.is_ready() and api.cluster()["nodes"] and "rungway_up" in api.service_metrics()
    command = {"command": ["sh", "-c", COMMAND, "{x}", "{checkpoint_dir}"], "resumable": True}
    spec = SPEC | {"trial": command, "keep_best": False}
    id = api.submit(spec, None, folder=".", key="once")["id"]
    assert api.plan(spec)["warnings"] == [] and api.wait(id, timeout=99)["state"] == "finished"
    (best,) = api.leaderboard(id, by="last", step=3, limit=1, where="loss<2", within=1, prefer=None)
    trial = best["trial_id"]
    assert api.trial(trial)["metrics"] == {"loss": 1, "words": 12} and "loss=1" in api.logs(trial)
    assert len([*api.metrics(trial)]) == 3 and len(api.lineage(trial)) == 1
    assert os.listdir(api.download_checkpoint(trial, "../own", best=False, step=None)) == ["lines"]
    assert len([*api.trials(id, state="stopped", limit=1)]) == 1
    assert len([*api.records(id, history=True)]) == len(api.leaderboard_page(id)["items"]) == 3
    assert next(api.events(id, after=0))["id"] == 1 and id in api.dashboard_link(id)
    assert next(api.experiments(mine=True, limit=1)) == api.experiment(id) and api.spending()
    with raises(rungway.Refused) as caught:
        api.league(id)
    assert caught[0].status == caught[0].problem["status"] == 404

    code = api.upload_code(tar_of("train.py"))["id"]
    id = api.create(SPEC | {"code": code, "max_steps": 10**6}, key="twice")["id"]
    assert api.amend(id, limits={"trials": 2})["spec"]["limits"]["trials"] == 2
    states = [change(id)["state"] for change in (api.pause, api.resume, api.cancel)]
    assert states == ["paused", "running", "cancelled"]
    api.delete(id)
    assert api.create_token("b", read_only=True)["token"] and api.tokens()[0]["name"] == "b"
    api.revoke_token("b")
    api.close()
    with raises(rungway.Unreachable), rungway.Client("http://127.0.0.1:1", "t", patience=0) as away:
        away.cluster()


def results():
    recipe = {"recipe": {"model": "mlp", "data": "digits"}}
    spec = SPEC | {"metric": "val_loss", "space": {"width": 8}, "trial": recipe}
    found = rungway.run(spec, None, folder=None, new=True, progress=False)
    result = rungway.Result(found.id, client=rungway.Client())
    best, model = result.best, build_model("mlp", result.best.params, shape=(1, 8, 8), outputs=10)
    assert (best.number, best.step, best.trial_id) == (0, 3, f"{result.experiment['id']}-0")
    assert best.value == best.metrics["val_loss"] and len(result.to_pandas(history=True)) == 3
    result.load(model=model, best_step=True)
    folder = result.checkpoint("../winner", best_step=True)
    torch.testing.assert_close(torch.load(folder / "model.pt"), model.state_dict())
    assert result.state("optimizer", best_step=False)["param_groups"]
    with raises(rungway.SpecError):
        rungway.run(SPEC | {"max_steps": 0})
    with raises(rungway.ExperimentFailed) as caught:
        rungway.run(SPEC, lambda trial: 1 / 0, progress=False)
    assert caught[0].result.experiment["counts"]["failed"] == 3

    env = gymnasium.make("CartPole-v1")
    agent = Agent(env.observation_space, env.action_space, {}, policy="mlp", device="cpu", seed=1)
    assert agent.act(env.reset()[0], mask=[0, 1], greedy=True) == 1 and agent.model.state_dict()
    # The tests of the stored home train under both callbacks.
    assert LightningCallback(trial=None) and HuggingFaceCallback(trial=None).checkpoint_for


class Dice(plugins.Sampler):
    works_ahead = True

    def observe(self, event: plugins.Event):
        assert not isinstance(event, plugins.Recalled) or 0 < event.quantile <= 1

    def propose(self, number):
        setup: plugins.Setup = self.setup
        first = setup.space.build(lambda _, p: p.values[0] if p.type == "choice" else p.low)
        assert first.keys() <= setup.space.parameters.keys()
        return [setup.space.draw(random.Random(setup.seed + number), {})]


class Halfway(plugins.Scheduler):
    pauses = False

    def observe(self, event: plugins.TrialEvent):
        if isinstance(event, plugins.Opened):
            assert event.params and event.origin and (event.parent, event.start_step) == (None, 0)
        elif isinstance(event, plugins.Result):
            assert event.is_valid == (event.outcome in ("reached", "completed")) and event.cost >= 0

    def next_stop(self, trial, step):
        return self.setup.max_steps if step else self.setup.options["at"]

    def verdict(self, result) -> plugins.Move:
        if result.trial and self.setup.ordering.key(result.metrics) > 1:
            return plugins.Stopped(result.trial, reason=f"at step {result.step}")
        return plugins.Promoted(result.trial, stop_step=self.setup.max_steps)

    def moves(self, outlook: plugins.Outlook):
        return ()

    def standing(self, trial):
        return None

    def plan(self, trials):
        return [[{"trials": trials, "steps": self.setup.max_steps}]]


def methods():
    (installed := Path("../plugins/own-1.dist-info")).mkdir(parents=True)
    (installed / "METADATA").write_text("Name: own\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(
        "[rungway.samplers]\ndice = __main__:Dice\n[rungway.schedulers]\nhalf = __main__:Halfway"
    )
    sys.path.append(str(installed.parent.resolve()))
    scheduler = {"name": "half", "options": {"at": 2}}
    plugins.check_sampler("dice")
    plugins.check_scheduler(scheduler)
    assert issubclass(plugins.NonConformance, AssertionError)
    spec = SPEC | {"sampler": "dice", "scheduler": scheduler}
    conditions = {"workers": 1, "seconds": 99, "stragglers": 0, "losses": 0, "speedup": 1.5}
    reports = rungway.simulate(spec, lambda params: [(params["x"], 1.0)] * 3, **conditions)
    first = reports[0]
    assert (first.time, first.number, first.step, first.value) == (1, 0, 1, first.params["x"])


if __name__ == "__main__":
    os.mkdir("project")
    os.chdir("project")
    Path("train.py").write_text(TRAIN)
    specs = {"spec": {}, "endless": {"max_steps": 10**6}}
    specs["slow"] = {"trial": {"command": ["sh", "-c", "sleep 3; echo rungway: loss=1"]}}
    specs["slow"] |= {"keep_best": False, "limits": {"trials": 1}}
    for name, changes in specs.items():
        Path(f"{name}.json").write_text(json.dumps(SPEC | changes))
    service = start("serve --host 127.0.0.1 --port 0")
    try:
        address = service.stdout.readline().split()[-1]
        secret = Path(os.environ["RUNGWAY_HOME"], "token").read_text()
        commands()
        routes(address, secret)
        client(address, secret)
        results()
        methods()
    finally:
        service.terminate()
        service.wait()
    Path("../used.txt").write_text("\n".join(USED))
