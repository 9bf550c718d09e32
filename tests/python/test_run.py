"""`rungway.run`, from real scripts and a real notebook."""

import json
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time

import nbclient
import nbformat
import numpy
import pytest
from live import eventually
from specs import document

import rungway
from rungway.common import size_limits
from rungway.launch.start import start_or_resume
from rungway.submission.prepare import prepare

SCRIPT = """
    import dataclasses, os, time
    import numpy, torch, rungway
    from helpers.maths import slope

    @dataclasses.dataclass
    class Notes:
        steps: int = 0

    class Line(torch.nn.Linear):
        def get_extra_state(self): return self.notes
        def set_extra_state(self, notes): self.notes = notes

    def build():
        model = Line(1, 1)
        model.notes = Notes()
        return model

    x = torch.linspace(-1, 1, 20)[:, None]
    kinds = {"plain", "words", "in", "a", "set"}

    def train(trial):
        import late
        model = build()
        optimizer = torch.optim.SGD(model.parameters(), lr=trial.params["lr"])
        trial.track(model=model, optimizer=optimizer)
        for step in trial.steps():
            time.sleep("set" in kinds and not os.path.exists(late.HURRY))
            optimizer.zero_grad()
            (model(x) - slope * x).square().mean().backward()
            optimizer.step()
            model.notes.steps += 1
            trial.report(loss=(model(x) - slope * x).square().mean())

    result = rungway.run({
        "metric": "loss",
        "max_steps": numpy.int64(9),
        "space": {"lr": {"type": "choice", "values": numpy.linspace(0.1, 0.9, 9)}},
        "trial": {"function": train},
        "limits": {"trials": 9, "concurrent": 1},
    })
    model = build()
    result.load(model=model)
    assert (model(x) - slope * x).square().mean().item() == result.best.value
    assert model.notes == Notes(steps=9)
    frame = result.to_pandas()
    assert list(frame["rank"]) == list(range(1, 10))
    assert frame["params.lr"][0] == result.best.params["lr"]
    assert len(result.to_pandas(history=True)) == result.experiment["steps"]
    print(result.id)
"""


@pytest.fixture
def here(served, monkeypatch, tmp_path):
    monkeypatch.setenv("RUNGWAY_HOME", str(served.home))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_an_interrupted_script_goes_on_and_loads_its_winner(live):
    files = {"helpers/__init__.py": "", "helpers/maths.py": "slope = 3"}
    files["late.py"] = f"HURRY = '{live.folder}/hurry'"
    folder = live.project(SCRIPT, files).parent
    with (folder / "data.bin").open("wb") as data:
        data.truncate(2 * size_limits.CODE_BYTES)

    def start():
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, folder / "train.py"], env=live.env, **pipes)

    first = start()
    live.attach()
    (experiment,) = eventually(lambda: [e for e in live.get("/experiments")["items"] if e["steps"]])
    first.send_signal(signal.SIGINT)
    assert "Interrupted. To go on" in live.outcome(first, -signal.SIGINT).stderr
    (live.folder / "hurry").touch()
    (folder / "results.txt").write_text("Files that are not code change nothing.")
    second = live.outcome(start())
    assert "Going on with an interrupted run" in second.stderr and "Finished" in second.stderr
    assert second.stdout.strip() == experiment["id"]
    live.assert_nothing_runs()


def test_a_notebook_shows_progress_and_the_lines_of_a_traceback(served, here):
    cells = [
        "import os, rungway, time\noffset = 10",
        f"""
        def train(trial):
            for step in trial.steps():
                while step == 9 and not os.path.exists("{here}/seen"):
                    time.sleep(0.05)
                trial.report(loss=offset + 1 / trial.params["x"])
        """,
        f"spec = {document(space={'x': {'type': 'int', 'low': 1, 'high': 9}})}",
        "rungway.run(spec, train).best.value",
        "offset = 20\nrungway.run(spec, train, progress=False).best.value",
        "rungway.run(spec | {'space': {'x': 0}}, train)",
    ]
    sources = [nbformat.v4.new_code_cell(textwrap.dedent(cell)) for cell in cells]
    shown = []

    class Watching(nbclient.NotebookClient):
        def process_message(self, message, cell, index):
            if message["msg_type"] in ("display_data", "update_display_data"):
                shown.append((index, message["content"]["data"]["text/plain"]))
                if "rank  trial" in shown[-1][1]:
                    (here / "seen").touch()
            return super().process_message(message, cell, index)

    notebook = nbformat.v4.new_notebook(cells=sources)
    Watching(notebook, allow_errors=True, iopub_timeout=60).execute(env=os.environ | served.env)
    first, second, failure = (cell.outputs[-1] for cell in notebook.cells[3:])
    assert [float(each.data["text/plain"]) for each in (first, second)] == [10 + 1 / 9, 20 + 1 / 9]
    assert any("rank  trial" in text for index, text in shown if index == 3)
    assert not [text for index, text in shown if index == 4]
    assert failure.ename == "ExperimentFailed"
    assert 'loss=offset + 1 / trial.params["x"]' in failure.evalue


def test_a_function_in_a_file_and_the_best_step(here):
    (here / "valley.py").write_text(
        "import random\n"
        "def main(trial):\n"
        "    trial.track(dice=(dice := random.Random()))\n"
        "    for step in trial.steps():\n"
        "        dice.seed(step)\n"
        "        trial.report(loss=abs(step - 2), other=float('nan'))\n"
    )
    spec = document(trial={"function": "valley:main"}, limits={"trials": 1}, keep_best=True)
    result = rungway.Result(rungway.run(spec).id)
    assert (result.best.step, result.best.value) == (9, 7) and "best loss 7" in repr(result)
    assert numpy.isnan(result.best.metrics["other"])
    assert result.state("dice", best_step=True) == random.Random(2).getstate()
    assert sorted(os.listdir(result.checkpoint("copy"))) == [".rungway.pkl", "dice.pkl"]
    with pytest.raises(LookupError, match="tracked dice, and not model"):
        result.state()


def test_what_cannot_be_sent_is_named(here, monkeypatch):
    lock, table = threading.Lock(), bytes(200_000)

    def helper():
        return lock

    with pytest.raises(rungway.SpecError, match=r"uses `lock`.*make it inside the function"):
        rungway.run(document(), lambda trial: helper())
    with pytest.raises(rungway.SpecError, match=r"space\.act\.values\.0: is <built-in function"):
        rungway.run(document(space={"act": {"type": "choice", "values": [abs]}}))
    with pytest.raises(rungway.SpecError, match="must be a finite number"):
        rungway.run(document(space={"x": float("nan")}))
    monkeypatch.setattr(size_limits, "CODE_BYTES", 100_000)
    monkeypatch.setattr("rungway.submission.modules._imported", list)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "", raising=False)
    with pytest.raises(rungway.SpecError, match="with `table`, the function is over"):
        rungway.run(document(), lambda trial: table)


def test_a_function_is_named_by_its_work_alone(tmp_path):
    script = """
        import enum, json, numpy, torch
        from rungway.submission.prepare import prepare
        def name(number=1, word="a", weight=1.0, text="0" * 32, power=2):
            scope = {"__name__": "__main__", "data": numpy.full(100_000, number), "text": text}
            scope["weights"] = torch.full([3], weight)
            scope["Kind"] = enum.Enum("Kind", word)
            body = f"data ** {power}, weights, Kind, text, t in {{'x', 'y', 'z'}}"
            exec(f"def f(t): return {body}", scope)
            return prepare(SPEC, scope["f"]).spec.trial.function
        changes = [{}, {"number": 2}, {"word": "b"}, {"weight": 2.0}, {"text": "1" * 32}]
        changes.append({"power": 3})
        print(json.dumps([name(**change) for change in changes]))
    """
    code = textwrap.dedent(script).replace("SPEC", repr(document()))
    one, other = (
        json.loads(
            subprocess.check_output(
                [sys.executable, "-c", code],
                cwd=tmp_path,
                env=os.environ | {"PYTHONHASHSEED": seed},
            )
        )
        for seed in "12"
    )
    assert one == other and len(set(one)) == 6


def test_a_fresh_start_names_the_new_file_and_no_unrelated_search(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RUNGWAY_HOME", str(tmp_path / "home"))
    (folder := tmp_path / "project").mkdir()
    (folder / "train.py").write_text("def main(trial): pass")

    def start(**changes):
        with rungway.Client() as client:
            start_or_resume(prepare(document(**changes), folder=folder), False, "--new")(client)
        return capsys.readouterr().err

    assert start() == ""
    (folder / "trials.csv").write_text("rank")
    os.utime(folder / "trials.csv", (time.time() + 1,) * 2)
    assert "have changed (trials.csv; .rungwayignore" in start()
    (folder / "train.py").write_text("def other(trial): pass")
    assert start(metric="other") == ""
