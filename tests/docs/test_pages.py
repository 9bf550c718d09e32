"""Runs the code blocks of the README, the guides and the reference against a service."""

import json
import os
import random
import re
import shutil
import socket
import sys
import tomllib
from pathlib import Path

import gymnasium
import pytest
import torch
from doc_pages import PAGES, ROOT, Terminal, blocks
from live import eventually
from specs import document, example
from torch.distributed import TCPStore
from torch.distributed.run import parse_args

import rungway
from rungway.spec.document import read_document
from rungway.spec.experiment import parse_spec

TORCH = """
import rungway, torch
from torch.nn.parallel import DistributedDataParallel
Net = Network = lambda width=2: torch.nn.Linear(1, width)
def validate(model): return model(torch.ones(1)).square().mean()
def fit(model, optimizer, **shard):
    optimizer.zero_grad()
    validate(model).backward()
    optimizer.step()
"""
PLAIN = """
import os, random
def main(trial):
    trial.track(dice=random.Random())
    for step in trial.steps():
        trial.report(loss=random.random(), val_loss=random.random())
"""


class Reader(Terminal):
    """Someone who tries the docs in a folder of their own, beside a running service."""

    def __init__(self, served, folder):
        super().__init__(folder, served.env)
        self.client = rungway.Client(served.service()["url"], (served.home / "token").read_text())
        (folder / ".rungwayignore").write_text("examples")
        (folder / "examples").symlink_to(ROOT / "examples")
        self.write("train.py", PLAIN)

    def search(self, *fragments, folder=None, **changes):
        """Run a small spec that includes these lines of YAML."""
        spec = document(limits={"trials": 2}, max_steps=3)
        for fragment in fragments:
            spec |= read_document(fragment.encode())
        id = self.client.submit(spec | changes, folder=folder or self.folder)["id"]
        ended = self.client.wait(id, 200)
        assert (ended["state"], ended["counts"]["failed"]) == ("finished", 0), ended["reason"]
        return rungway.Result(id, self.client)


@pytest.fixture
def reader(served, tmp_path):
    return Reader(served, tmp_path)


def test_readme(reader):
    # test_commands.py checks the first two blocks, which install.
    _, _, function, spec, commands = blocks("../README")
    reader.write("train.py", TORCH + function)
    reader.write("spec.yaml", spec)
    assert Path(reader.shell(commands).splitlines()[-1], "model.pt").exists()


def test_spec(reader):
    whole, environment = blocks("reference/spec")
    assert reader.search(whole).experiment["trials"] == 60
    (reader.folder / "data").mkdir()
    reader.write("words", "a b")
    environment = environment.replace("HF_TOKEN", "HUB_TOKEN")
    reader.search(re.sub(r"https://[^\"]*", f"file://{reader.folder}/words", environment))


def test_search(reader):
    methods, rungs, population, steering, estimate, simulation, python = blocks("guides/search")
    space = {name: {"type": "float", "low": 1e-4, "high": 0.5} for name in ("lr", "dropout")}
    reader.search(methods)
    earlier = reader.search(population, space=space, limits={}, max_steps=6)
    space |= {
        "width": {"type": "choice", "values": [16, 256]},
        "optimizer": {"type": "choice", "values": ["sgd", "adam"]},
        "batch_size": 16,
    }
    steering = re.sub(r'"[0-9a-f]{10}"', f'"{earlier.id}"', steering)
    reader.search(steering, space=space, limits={"trials": 6}, sampler="auto")
    noisy = reader.search(finals=3, limits={"trials": 20}, scheduler={"pause": False})
    status = re.sub(r"-?[\d.]+(e-\d+)?", "N", reader.shell(f"rungway status {noisy.id}"))
    for line in (rungs, estimate.replace("val_loss", "loss")):
        assert re.sub(r"[\d.]+", "N", line) in status
    simulated = json.loads(reader.shell(f"{simulation.strip()} --json"))["items"]
    assert simulated[0]["time"] > 0 and max(report["step"] for report in simulated) == 27
    first = next(report for report in simulated if report["number"] == 0)
    assert first["params"] == example("simulation")["try_first"][0]
    assert int(reader.python(f"import rungway\n{python}\nprint(len(reports))")) > 200


def test_steering(reader):
    longer, mending, adding, after, trackers = blocks("guides/steering")
    assert parse_spec(document() | read_document(trackers.encode())).trackers
    changes = {"space": {"lr": {"type": "float", "low": 1e-4, "high": 0.1}}, "max_steps": 3}
    changes |= {"limits": {"trials": 13}}
    reader.write("spec.yaml", json.dumps(document(**changes)))
    id = reader.search(**changes).id
    waiting = [t["number"] for t in reader.client.trials(id) if t["state"] == "stopped"]
    script = (longer + mending + adding + after).replace("ID-7", f"ID-{waiting[0]}")
    script = script.replace("ID-12", f"ID-{waiting[1]}").replace("ID", id)
    script = script.replace(
        "rungway check", f"rungway extend {id} --weight 1 --wait; rungway check"
    )
    said = reader.shell(script.replace("81", "4"))
    assert f"Deleted resnet-baseline ({id}), with 15 trials" in said


def test_objectives(reader):
    goals, questions, phases, applied = blocks("guides/objectives")
    assert read_document(goals.encode()).items() <= example("tradeoff").items()
    assert read_document(phases.encode()).items() <= example("pipeline").items()
    lenient = {"metric": None, "constraints": {"latency_ms": {"max": 1e9}}}
    small = example("tradeoff") | lenient | {"max_steps": 1, "limits": {"trials": 2}}
    reader.search(**small)
    front, fast, cheap = (
        json.loads(reader.shell(f"{line.partition('#')[0]} --json"))
        for line in questions.splitlines()
    )
    trials = {item["number"]: item["metrics"] for item in front["items"]}
    assert len(trials) == 2 and front["pareto"]["hypervolume"] > 0
    assert [item["number"] for item in fast["items"]] == [
        number for number, metrics in trials.items() if metrics["latency_ms"] < 5
    ]
    bar = 0.99 * max(metrics["val_accuracy"] for metrics in trials.values())
    close = [number for number, metrics in trials.items() if metrics["val_accuracy"] >= bar]
    assert [item["number"] for item in cheap["items"]] == sorted(
        close, key=lambda number: trials[number]["cost"]
    )
    folder, one = ROOT / "examples/pipeline", {"limits": {"trials": 1}}
    best = reader.search(folder=folder, **example("pipeline") | lenient | one).best
    assert best.value > 0 and best.metrics["cpu_seconds"] > 0
    reader.search(applied)


def test_tables(reader, monkeypatch):
    from sample_tables import customers

    plain, predicting, preparing, function = blocks("guides/tables")
    customers().to_parquet(reader.folder / "sales.parquet")
    (new := customers(50, 1)).drop(columns="churned").to_csv(reader.folder / "new.csv")
    result = reader.search(plain, space={"lr": 0.02, "batch_size": 16}, limits={"trials": 1})
    monkeypatch.chdir(reader.folder)
    exec(predicting, names := {"result": result})
    assert (names["classes"] == new.churned).mean() > 0.85 and names["chances"].shape == (50, 2)
    reader.write("prepare.py", function)
    assert reader.search(preparing, metric="val_loss").best.value < 0.7
    assert "The trial runs, and gives" in reader.shell("rungway check examples/table/spec.yaml")
    found = json.loads(reader.shell("rungway run examples/table/spec.yaml --json"))
    assert found["items"][0]["metrics"]["val_accuracy"] > 0.9


def test_agents(reader):
    spec, central, policy, winner = blocks("guides/agents")
    # tests/rl/test_central_inference.py runs such a gang.
    held = parse_spec(document(**read_document(spec.encode()) | read_document(central.encode())))
    assert sum(map(held.with_applied({}).resources.gpus_of, range(4))) == 1
    reader.write("nets.py", f"import torch\n{policy}")
    own = {"name": "impala", "env": "CartPole-v1", "frames": 6000, "policy": "nets:build"}
    assert read_document(spec.encode())["trial"]["recipe"].keys() <= own.keys()
    # Three ranks learn through a pause, from frames that are a little stale.
    trained = reader.search(
        spec,
        trial={"recipe": own},
        space={"lr": 0.03, "discount": 0.9, "reward_scale": 0.1, "envs": 16, "unroll": 8},
        resources={"ranks": 3, "cpus": 0.5},
        limits={"trials": 1},
        max_steps=6,
    ).best.metrics
    # Random play gives 22. The actors' timing varies the return from about 170 to 380.
    assert trained["return"] > 100 and 1 <= trained["policy_lag"] <= 3
    assert 0 <= trained["frames"] - 36_000 < 3 * 16 * 8

    small = example("cartpole") | {"max_steps": 6, "limits": {}}
    small["scheduler"] |= {"population": 4, "interval": 2}
    result = reader.search(**small)
    assert result.best.value > 150 and result.experiment["trials"] > 4
    exec(winner, {"gymnasium": gymnasium, "result": result})


def test_leagues(reader, monkeypatch):
    scheduler, recipe, function, mixture = blocks("guides/leagues")
    assert read_document(recipe.encode())["trial"]["recipe"].items() <= (
        example("tictactoe")["trial"]["recipe"].items()
    )
    small = example("rps") | {"max_steps": 2, "metric": None, "limits": {}}
    small["trial"]["recipe"] |= {"frames": 100, "episodes": 4}
    assert reader.client.league(reader.search(folder=ROOT / "examples/rps", **small).id)["matches"]

    game = """
def train_against(rival, model, optimizer):
    fit(model, optimizer)
    return (9, 0, 1) if validate(model) < validate(rival) else (1, 0, 9)
"""
    reader.write("train.py", TORCH + game + function)
    space = {"lr": {"type": "float", "low": 0.01, "high": 0.1}}
    result = reader.search(scheduler, space=space, metric=None, limits={})
    reader.write("spec.json", json.dumps(result.experiment["spec"] | {"code": None}))
    said = reader.shell(f"rungway check spec.json; rungway leaderboard {result.id}")
    assert Path(
        reader.shell(f"rungway checkpoint {result.id} 1 --step 1").strip(), "model.pt"
    ).exists()
    assert "reports the matches" in said and "rating_error" in said
    assert "played" in {event["kind"] for event in reader.client.events(result.id)}
    monkeypatch.chdir(reader.folder)
    exec(mixture, {"client": reader.client, "id": result.id, "random": random})
    assert Path("snapshot/model.pt").exists()


def test_accounting(reader):
    _, measure = blocks("guides/accounting")  # test_commands.py checks the prices.
    assert reader.search(measure).best.metrics["peak_memory"] > 2**20


def test_plugins(reader):
    entry_points, methods, test = blocks("guides/plugins")
    (installed := reader.folder / "my_methods-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: my_methods\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
            for group, points in tomllib.loads(entry_points)["project"]["entry-points"].items()
        )
    )
    shutil.copy(ROOT / "examples/plugin/my_methods.py", reader.folder)
    spec = document() | read_document(methods.encode())
    search = f"import rungway\nprint(len(rungway.simulate({spec}, lambda p: [(p['x'], 1)] * 9)))"
    assert int(reader.python(f"{test}\ntest_my_methods()\n{search}")) > 9


def test_trials(reader):
    named, function, command, line, patterns, recipe, loading = blocks("guides/trials")
    reader.write("train.py", TORCH + function)
    reader.search(named, metric="val_loss", space={"lr": 0.1, "width": 2})
    reader.write("train.py", f"print({line!r})")
    assert reader.search(command, metric="val_loss", space={"lr": 0.1}).best.value == 0.41
    script = ROOT / "examples/script"
    best = reader.search(
        (script / "spec.yaml").read_text(), patterns, folder=script, limits={"trials": 2}
    ).best
    assert best.step == 9 and best.metrics["train_percent"] > best.value > 0.5
    small = {"metric": "val_loss", "space": {"batch_size": 1024}, "max_steps": 1}
    folder = reader.search(
        recipe.replace("lenet, data: fashion-mnist", "mlp, data: digits"), **small
    )
    assert read_document(recipe.encode())["trial"] == example("fashion")["trial"]
    folder.checkpoint(reader.folder / "best")
    reader.python(f"import torch\nparams, folder = {{}}, 'best'\n{loading}")


def test_pauses(reader):
    check, function, outputs, fresh = blocks("guides/pauses")
    space = {"lr": {"type": "float", "low": 0.01, "high": 0.2}}
    reader.write("train.py", TORCH + function)
    reader.write("spec.yaml", json.dumps(document(metric="val_loss", space=space, max_steps=3)))
    assert "Trial 0: lr=0.1\n" in reader.shell(check)

    reader.write("train.py", f"{PLAIN}    open('last.pt', 'w').close()")
    assert (reader.search(outputs).checkpoint(reader.folder / "best") / "last.pt").exists()

    reader.write("train.py", "import os\ndef main(trial): trial.report(loss=os.getpid())")
    id = reader.search(fresh, limits={"trials": 3, "concurrent": 1}).id
    assert len({trial["value"] for trial in reader.client.trials(id)}) == 3


def test_dashboard(reader):
    (command,) = blocks("guides/dashboard")
    url, credential = re.search(r"(http://[^/]+)/\S*pass=(\S+)", reader.shell(command)).groups()
    with rungway.Client(url, credential) as signed_in:
        assert signed_in.plan(document())["total_steps"] > 0


def test_packs(reader):
    space = {"lr": {"type": "float", "low": 0.001, "high": 0.1}}
    limits = {"trials": 2 * os.cpu_count()}
    packed = reader.search(*blocks("guides/packs"), metric="val_loss", space=space, limits=limits)
    assert packed.experiment["packing"].startswith("up to 64")


def test_data(reader):
    (function,) = blocks("guides/data")
    reader.write("train.py", f"import torch\n{function}")
    assert reader.search(space={"size": 2}).experiment["data_wait"] > 0


def test_collectives(reader):
    (command,) = blocks("guides/collectives")
    measured = json.loads(reader.shell(f"{command.strip()} --ranks 2 --largest 4KiB --json"))
    profile = measured["items"][0]["profile"]
    (row,) = profile["rows"]
    assert row["ranks"] == 2 and profile["sizes"][-1] == 4096
    assert len(row["methods"]["all_reduce"]) == len(profile["sizes"])


def test_parallel(reader):
    four_ranks, seven_ranks, relayout, function = blocks("guides/parallel")
    # The tests of gangs run that example.
    assert read_document(four_ranks.encode()).items() <= example("resnet").items()
    reader.write("seven.json", json.dumps(example("resnet") | read_document(seven_ranks.encode())))
    assert "Stage 2: blocks" in reader.shell("rungway check seven.json")
    reader.write("train.py", TORCH + function)
    id = reader.search(metric="val_loss", space={"lr": 0.1}, resources={"ranks": 2}).id
    reader.write("other.yaml", "resources: {ranks: 3}")
    reader.shell(relayout.replace("ID", id))
    assert reader.client.experiment(id)["spec"]["resources"]["ranks"] == 3


def test_own_loop(reader):
    import transformers

    function, layout, large, script, torchrun = blocks("guides/own-loop")
    assert read_document(layout.encode()).items() <= example("llama").items()
    llama = """
import os, rungway, torch
from transformers import LlamaConfig, LlamaForCausalLM
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
config = LlamaConfig(vocab_size=8, **sizes)
train_loader = val_loader = [dict.fromkeys(["input_ids", "labels"], torch.arange(8).view(2, 4))]
"""
    reader.write("train.py", llama + function)
    one = {"metric": "val_loss", "space": {"lr": 0.1}, "limits": {"trials": 1}}
    assert reader.search(layout, **one).best.value < 2
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1
    )
    (base := transformers.LlamaForCausalLM(config)).save_pretrained(reader.folder / "base")
    names = {name: getattr(transformers, name) for name in ("AutoConfig", "AutoModelForCausalLM")}
    names |= {"torch": torch, "trial": rungway, "name": str(reader.folder / "base")}
    exec(large, names := names | {"optimizer": torch.optim.SGD, "loss": lambda out, _: out.loss})
    batch = dict.fromkeys(["input_ids", "labels"], torch.arange(8).view(2, 4))
    assert names["trainer"].evaluate([batch]) == pytest.approx(base(**batch).loss.item())

    reader.write("train.py", llama + script)
    # torchrun's own store would listen on every interface, so its ranks are started by hand.
    assert parse_args(torchrun.split()[1:]).nproc_per_node == "2"
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    place |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo"}
    both = "RANK=1 python train.py & RANK=0 python train.py; wait $!"
    reader.shell(both, **place, CUDA_VISIBLE_DEVICES="")
    assert torch.load(reader.folder / "last.pt")["updates"] == 1


def test_python(reader):
    search, client = blocks("guides/python")
    printed = reader.python(f"{search}\nassert model.score(x, y) > 0.8\n{client}")
    leaders = [line.split() for line in printed.splitlines()[-3:]]
    assert [float(value) > 0.8 and "/checkpoints/" in url for value, url in leaders] == [True] * 3
    assert next(reader.client.experiments())["trials"] == 40
    assert "Test accuracy: 0.9" in reader.run(sys.executable, "examples/sklearn/search.py")


def test_frameworks(reader):
    lightning, huggingface = blocks("guides/frameworks")
    stand_ins = """
import lightning, pathlib, sys, torch, transformers
from transformers import Trainer, TrainingArguments
from examples.lightning.train import Classifier
from local import Local

train_loader = val_loader = torch.utils.data.DataLoader([(torch.ones(64), 1)])
train = val = [dict.fromkeys(["input_ids", "labels"], [1, 2])]
small = transformers.GPT2Config(vocab_size=4, n_embd=4, n_layer=1, n_head=1)
load_model = lambda: transformers.GPT2LMHeadModel(small)

def paused(name, metric):
    (folder := pathlib.Path(name).absolute()).mkdir()
    local = Local(folder, main, params={"lr": 0.1, "dropout": 0}, metric=metric, max_steps=3)
    assert len(local.train(1, 3)) == 3, local.endings
"""
    script = f"{stand_ins}\n{lightning}\npaused('a', 'val_loss')\n"
    script += f"{huggingface}\npaused('b', 'eval_loss')"
    reader.python(script, PYTHONPATH=str(ROOT / "tests/support"), CUDA_VISIBLE_DEVICES="")


def test_exchange(reader):
    importing, exporting, editing = blocks("guides/exchange")
    sweep = {"program": "train.py", "method": "grid", "metric": {"name": "loss"}}
    sweep["parameters"] = {"x": {"values": [2, 1, 3]}}
    sweep["early_terminate"] = {"type": "hyperband", "max_iter": 3, "s": 1}
    reader.write("sweep.yaml", json.dumps(sweep))
    script = "import sys, wandb\nwandb.init()\nwandb.log({'loss': float(sys.argv[1][4:])})"
    reader.write("train.py", script)
    reader.shell(importing + editing)
    assert reader.search((reader.folder / "spec.yaml").read_text(), limits={}).best.value == 1
    reader.shell(exporting)
    assert {"trials.csv", "everything.json", "runs", "study.db"} <= set(os.listdir(reader.folder))


def test_optuna(reader):
    script, spec, importing = blocks("guides/optuna")
    assert "'x':" in reader.python(script)
    reader.write("train.py", script.partition("study = ")[0])
    reader.write("spec.yaml", spec)
    assert json.loads(reader.shell("rungway run spec.yaml --json"))["items"][0]["step"] == 10
    stored = script.replace("from rungway ", "").replace(
        "load_if", 'storage="sqlite:///study.db", load_if'
    )
    assert "'x':" in reader.python(stored)
    assert "shifted" in reader.shell(importing)


def test_tune(reader):
    assert "'depth': 1" in reader.python(*blocks("guides/tune"))


def test_wandb(reader):
    script, sweep, commands = blocks("guides/wandb")
    reader.write("train.py", script)
    reader.write("sweep.yaml", sweep)
    leaders = json.loads(reader.shell(f"{commands.strip()} --json"))["items"]
    assert [each["value"] for each in leaders] == [0.1 / 3, 0.3 / 3]


def test_external(live):
    spec, commands, script = blocks("guides/external")
    serve, submit = commands.splitlines()
    assert "serving at" in live.start(*serve.split()[1:-1], "--port", 0).stdout.readline()
    terminal = Terminal(live.folder, live.env)
    terminal.write("spec.yaml", spec)
    id = terminal.shell(submit).strip()
    terminal.python(script)
    live.attach()
    best = min(trial["params"]["x"] for trial in live.trials(id))
    assert live.leaders(id)[0]["value"] == best + 1 / 9 and live.experiment(id)["steps"] < 12 * 9
    assert not live.processes("raylet")


def test_api(reader, served):
    (script,) = blocks("reference/api")
    start, alias, post, get = script.splitlines()
    assert start == "rungway serve &"  # It is running already, on another port.
    alias = alias.replace("~/.rungway", str(served.home))

    def call(line):
        line = line.replace("http://127.0.0.1:8642", served.service()["url"])
        return json.loads(reader.shell(f"{alias}\n{line}", no_proxy="*"))

    id = call(post)["id"]
    eventually(lambda: len(list(reader.client.leaderboard(id))) > 3)
    reader.client.cancel(id)
    assert [item["rank"] for item in call(get.replace("ID", id))["items"]] == [1, 2, 3]


def test_the_api_reference_lists_every_route(served):
    paths = served.api.get(f"{served.service()['url']}/openapi.json").json()["paths"]
    real = {
        f"{method.upper()} {path.removeprefix('/api/v1')}"
        for path, methods in paths.items()
        for method in methods
        if re.match(r"/api/v1/(?!dashboard|workers)", path)
    }
    listed = re.findall(r"^\| `([A-Z]+ /\S+)`", PAGES["reference/api"].read_text(), re.M)
    assert set(listed) == real


def test_sharing(reader):
    reader.shell(*blocks("guides/sharing"))
    assert [token["name"] for token in reader.client.tokens()] == ["prometheus"]


def test_operations(reader, tmp_path):
    commands, _ = blocks("guides/operations")  # test_commands.py checks the block for Docker.
    backup, restore = commands.splitlines()
    found = reader.search()
    reader.shell(backup)
    new_home = {"RUNGWAY_HOME": str(tmp_path / "new")}
    reader.shell(restore, **new_home)
    leaderboard = f"rungway leaderboard {found.id} --json"
    assert reader.shell(leaderboard, **new_home) == reader.shell(leaderboard)
    folder = Path(reader.shell(f"rungway checkpoint {found.id}", **new_home).strip())
    assert folder.is_relative_to(tmp_path / "new") and (folder / "dice.pkl").exists()


def test_finetune(reader, monkeypatch):
    from finetuning import pretrained

    spec, commands, loading, metric, function = blocks("guides/finetune")
    assert read_document(spec.encode()).items() <= example("finetune").items()
    hub_id, base = example("finetune")["trial"]["recipe"]["model"], pretrained(reader.folder)
    chats = (ROOT / "examples/finetune/chats.jsonl").read_text().splitlines(keepends=True)
    reader.write("chats.jsonl", "".join(chats[:20]))
    reader.write("score.py", metric)
    own = 'llama, metrics: "score:exact_matches", validation_rows: 1'
    reader.write(
        "spec.yaml", spec.replace(hub_id, own).replace("trials: 9", "trials: 3, concurrent: 1")
    )
    best = json.loads(reader.shell("rungway run spec.yaml --json"))["items"][0]
    assert best["step"] == 9 and best["metrics"]["exact_match"] == 0
    reader.shell(commands)
    monkeypatch.chdir(reader.folder)
    exec(loading.replace(hub_id, base), names := {})
    tokens = torch.arange(9)[None]
    adapted, merged = (names[model](tokens).logits for model in ("adapted", "merged"))
    torch.testing.assert_close(merged, adapted, rtol=0, atol=1e-4)
    with names["adapted"].disable_adapter():
        assert torch.dist(names["adapted"](tokens).logits, adapted) > 0.05

    helpers = f"""
NAME = {base!r}
def validate(model): return model(tokens := torch.arange(9)[None], labels=tokens).loss
def fit(model, optimizer):
    optimizer.zero_grad()
    validate(model).backward()
    optimizer.step()
"""
    reader.write("train.py", function + helpers)
    space = {"lr": {"type": "choice", "values": [0, 0.01, 0.02]}, "rank": 2}
    result = reader.search(metric="val_loss", space=space, limits={"trials": 3, "concurrent": 1})
    assert (result.checkpoint(reader.folder / "own") / "adapter_config.json").exists()
