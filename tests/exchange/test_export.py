"""Each export, read back by the tool that it is for."""

import contextlib
import csv
import io
import json
import math
import subprocess
import sys
from pathlib import Path

import httpx
import optuna
import pytest
from live import eventually
from postgres import free_port
from rehearsal import TOKEN, Rehearsal

import rungway
from rungway.interop.exporting.csv_json import write_csv

HOSTILE = ["=1+1", "@SUM(A1)", " -2+3", "\t=x", "007", "3-4", 'é, "quoted"\nlines', [1, 2], None]
TRAIN = """
    def main(trial):
        for step in trial.steps():
            if trial.number == 1:
                raise ValueError("=cmd|' /C calc'!A0")
            loss = float("nan") if trial.number == 2 else 1 / step - trial.params["x"]
            trial.report(**{"loss": loss, "=evil": float("-inf")})
"""


@pytest.fixture(scope="module")
def id(served):
    space = {
        "x": {"type": "float", "low": 0, "high": 1},
        "word": {"type": "choice", "values": HOSTILE},
        "n": {"type": "int", "low": 1, "high": 8, "step": 3, "when": {"word": ["007"]}},
    }
    id = served.submit(TRAIN, space=space, try_first=[{"word": word} for word in HOSTILE])
    served.ended(id)
    # Earlier trials lie outside the space that the experiment ends with.
    space = {"x": {"type": "float", "low": 2, "high": 3, "log": True}, "word": "plain"}
    served.api.patch(f"/experiments/{id}", json={"space": space, "limits": {"trials": 11}})
    assert served.ended(id)["trials"] == 11
    return id


def test_csv_keeps_text_as_text(served, id, tmp_path):
    served.cli("export", id, "-o", tmp_path / "out.csv")
    text = (tmp_path / "out.csv").read_bytes().decode()
    assert text.startswith("\N{BYTE ORDER MARK}rank,number,")
    rows = list(csv.DictReader(io.StringIO(text[1:], newline="")))
    best = served.leaders(id)[0]
    assert (rows[0]["trial_id"], float(rows[0]["value"])) == (best["trial_id"], best["value"])
    assert best["value"] < 0 and rows[0]["metrics.=evil"] == "'-Inf"
    rows.sort(key=lambda row: int(row["number"]))
    assert [row["params.word"] for row in rows[:9]] == [
        *(f"'{word}" for word in HOSTILE[:6]),
        *(HOSTILE[6], "[1, 2]", ""),
    ]
    assert (rows[1]["state"], rows[1]["rank"], rows[2]["value"]) == ("failed", "", "NaN")
    steps = list(csv.DictReader(io.StringIO(served.cli("export", id, "--history").stdout)))
    assert len(steps) == served.experiment(id)["steps"]
    assert "in the way" in served.cli("export", id, "-o", tmp_path / "out.csv", code=2).stderr
    assert "add --format" in served.cli("export", id, "-o", "out.xls", code=2).stderr


def test_csv_for_a_terminal_has_no_escape_codes(tmp_path):
    with contextlib.closing(Rehearsal(tmp_path)) as service:
        id = service.finished(space={"x": 1, "word": "\x1b]0;title\x07"}, limits={"trials": 1})
        client, terminal = rungway.Client(service.url, TOKEN), io.StringIO()
        terminal.isatty = lambda: True
        write_csv(client, client.experiment(id), terminal, history=False)
    assert "]0;title" in terminal.getvalue() and "\x1b" not in terminal.getvalue()


def test_json_is_strict_and_whole(served, id):
    text = served.cli("export", id, "--format", "json").stdout
    whole = json.loads(text, parse_constant=pytest.fail)
    assert whole["experiment"] == served.experiment(id)
    assert whole["leaderboard"] == served.leaders(id) and len(whole["trials"]) == 11
    for trial in whole["trials"]:
        assert {r["step"]: r["metrics"] for r in trial["history"]} == served.metrics(trial["id"])


def serving(program, *arguments):
    port = free_port()
    command = [Path(sys.executable).with_name(program), *arguments]
    process = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)])
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)

    def is_up():
        try:
            return client.get("/")
        except httpx.TransportError:
            assert process.poll() is None

    eventually(is_up)
    return process, client


def test_tensorboard_shows_the_curves_and_the_parameters(served, id, tmp_path):
    served.cli("export", id, "--format", "tensorboard", "-o", tmp_path)
    best = served.leaders(id)[0]
    process, board = serving("tensorboard", "--logdir", tmp_path, "--load_fast=false")
    try:
        eventually(lambda: len(board.get("/data/runs").json()) == 11)
        query = {"run": f"trial-{best['number']:02}", "tag": "loss"}
        points = eventually(
            lambda: (
                (r := board.get("/data/plugin/scalars/scalars", params=query)).is_success
                and r.json()
            )
        )
        assert [step for _, step, _ in points] == list(range(1, 10))
        assert points[-1][2] == pytest.approx(best["value"])
        described = board.post("/data/plugin/hparams/experiment", json={}).json()
        assert {each["name"] for each in described["hparamInfos"]} >= {"x", "word"}
    finally:
        process.kill()


def test_optuna_and_its_dashboard_open_the_study(served, id, tmp_path):
    served.cli("export", id, "-o", tmp_path / "study.db")
    url = f"sqlite:///{tmp_path}/study.db"
    study, best = optuna.load_study(study_name=None, storage=url), served.leaders(id)[0]
    assert (study.best_trial.number, study.best_params) == (best["number"], best["params"])
    assert len(study.best_trial.intermediate_values) == 9
    assert [trial.state.name for trial in study.trials[1:3]] == ["FAIL", "FAIL"]
    assert math.isnan(study.trials[2].intermediate_values[1])
    assert study.trials[7].params["word"] == "[1, 2]"
    process, dashboard = serving("optuna-dashboard", url)
    try:
        (summary,) = dashboard.get("/api/studies").json()["study_summaries"]
        detail = dashboard.get(f"/api/studies/{summary['study_id']}").raise_for_status().json()
        assert len(detail["trials"]) == 11 and detail["best_trials"][0]["number"] == best["number"]
    finally:
        process.kill()


def test_a_shell_completes_commands_and_experiments(served, id, tmp_path):
    script = served.cli(
        "--show-completion", "bash", _TYPER_COMPLETE_TEST_DISABLE_SHELL_DETECTION="1"
    )
    env = served.env | {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}

    def offered(line):
        ask = f"COMP_WORDS=({line}); COMP_CWORD={line.count(' ')}; _rungway_completion rungway"
        program = f'{script.stdout}\n{ask}; echo "${{COMPREPLY[@]}}"'
        return subprocess.check_output(["bash", "-c", program], env=env, text=True).split()

    assert offered("rungway ex") == ["export", "extend"]
    assert offered(f"rungway status {id[:6]}") == [id]
