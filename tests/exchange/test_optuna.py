"""Optuna's code under `from rungway import optuna`, on real workers."""

import json
import math
import signal
import subprocess
import sys
import time

import optuna as plain
import pytest
from live import eventually
from optuna.trial import TrialState

from rungway import optuna

OPTIONAL = ("space", "metric", "max_steps")


def states(study):
    return [trial.state for trial in study.trials]


def test_a_space_is_defined_by_branches_loops_and_earlier_values(service):
    def objective(trial):
        layers = trial.suggest_int("layers", 1, 3)
        widths = [64]
        for at in range(layers):
            widths.append(trial.suggest_int(f"width [{at}]", 1, widths[-1]))
        kind = trial.suggest_categorical("kind", ["sgd", None, 3, True])
        extra = trial.suggest_float("momentum", 0, 1, step=0.25) if kind == "sgd" else 2
        trial.set_user_attr("seen", [trial.number, widths[1:], kind, extra])
        return extra + sum(widths) / 100

    study = optuna.create_study(study_name="branches")
    study.optimize(objective, n_trials=40)
    assert isinstance(study, plain.Study) and states(study) == [TrialState.COMPLETE] * 40
    for trial in study.trials:
        fixed = plain.trial.FixedTrial(trial.params, trial.number)
        assert objective(fixed) == trial.value
        assert (fixed.params, fixed.distributions) == (trial.params, trial.distributions)
        assert json.dumps(fixed.user_attrs) == json.dumps(trial.user_attrs)
    assert study.best_params["kind"] == "sgd"
    assert service.leaders(study.experiment_id)[0]["params"] == study.best_params
    assert (
        plain.visualization.plot_optimization_history(study).data[0].y[0] == study.trials[0].value
    )


def test_the_sampler_learns_a_space_that_it_was_not_told(service):
    def objective(trial):
        return sum((trial.suggest_float(name, -5, 5) - 1) ** 2 for name in "abc")

    study = optuna.create_study(spec={"seed": 1})
    study.optimize(objective, n_trials=40, n_jobs=1)
    assert study.best_value < 0.1  # Random search gets there once in 190 such studies.


def test_pruning_keeps_the_reported_steps_and_the_returned_value(service):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        for step in range(0, 100, 10):
            trial.report(x + 1 / (step + 1), step)
            if trial.should_prune():
                trial.set_user_attr("pruned at", step)
                raise optuna.TrialPruned
        return x - 10

    study = optuna.create_study(pruner=optuna.pruners.SuccessiveHalvingPruner(1, 2))
    study.optimize(objective, n_trials=16)
    pruned = study.get_trials(states=[TrialState.PRUNED])
    assert 4 <= len(pruned) < 16
    for trial in study.trials:
        x, last = trial.params["x"], trial.user_attrs.get("pruned at", 90)
        assert trial.intermediate_values == {s: x + 1 / (s + 1) for s in range(0, last + 1, 10)}
        assert trial.value == (trial.intermediate_values[last] if trial in pruned else x - 10)
    assert study.best_params["x"] == min(trial.params["x"] for trial in study.trials)
    assert service.leaders(study.experiment_id)[0]["number"] == study.best_trial.number


def test_what_a_trial_notes_after_it_is_pruned_reaches_the_study(service):
    def objective(trial):
        trial.report(trial.number, 0)
        if trial.should_prune():
            time.sleep(0.7)
            trial.set_user_attr("late", True)
            raise optuna.TrialPruned
        return trial.number

    study = optuna.create_study()
    study.optimize(objective, n_trials=3, n_jobs=1)
    assert [trial.user_attrs for trial in study.trials] == [{}, {"late": True}, {"late": True}]


def test_reports_alone_prune_nothing_and_a_trial_can_prune_itself(service):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        for step in range(9):
            trial.report(x, step)
        if trial.number == 3:
            raise optuna.TrialPruned
        return -x  # The order of the reports misleads.

    study = optuna.create_study()
    study.optimize(objective, n_trials=8)
    assert [t.number for t in study.trials if t.state != TrialState.COMPLETE] == [3]
    assert study.trials[3].state == TrialState.PRUNED
    assert service.leaders(study.experiment_id)[0]["number"] == study.best_trial.number


def test_a_report_that_is_not_finite_ends_a_trial_only_if_it_is_nan_and_the_trial_asks(service):
    def objective(trial):
        first, asks = [(math.inf, True), (math.nan, False), (math.nan, True)][trial.number]
        for step, value in enumerate([first, 1, 1]):
            trial.report(value, step)
            if asks and trial.should_prune():
                raise optuna.TrialPruned
        return trial.number

    study = optuna.create_study()
    study.optimize(objective, n_trials=3, n_jobs=1)
    assert [trial.value for trial in study.trials] == [0, 1, None]
    assert study.trials[0].intermediate_values == {0: math.inf, 1: 1, 2: 1}
    assert study.trials[2].state == TrialState.PRUNED


def test_errors_are_caught_or_raised_as_under_optuna(service):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        if trial.number == 1:
            raise KeyError("caught")
        if trial.number == 6:
            raise ZeroDivisionError("not caught")
        time.sleep(trial.number > 6)
        return {2: None, 3: math.nan}.get(trial.number, x)

    study = optuna.create_study()
    with pytest.raises(ZeroDivisionError, match="not caught"):
        study.optimize(objective, n_trials=500, n_jobs=1, catch=KeyError)
    assert [t.number for t in study.trials if t.state == TrialState.FAIL] == [1, 2, 3, 6]
    assert len(study.trials) < 100 and "x" in study.trials[6].params


def test_a_study_goes_on_by_its_name_with_enqueued_trials_and_new_code(service):
    def objective(trial):
        return trial.suggest_float("x", 0, 1) + trial.suggest_int("n", 0, 9)

    def changed(trial):
        return -trial.suggest_float("x", 2, 3)

    study = optuna.create_study(study_name="kept")
    study.enqueue_trial({"x": 0.5}, user_attrs={"why": "usual"})
    study.optimize(objective, n_trials=3)
    assert (study.trials[0].params["x"], study.trials[0].user_attrs) == (0.5, {"why": "usual"})
    again = optuna.create_study(study_name="kept", load_if_exists=True)
    assert [t.params for t in again.trials] == [t.params for t in study.trials]
    again.enqueue_trial({"x": 7.0, "n": 4})
    again.optimize(objective, n_trials=2)
    assert again.trials[3].value == 11
    last = optuna.study.load_study(study_name="kept")
    last.optimize(changed, n_trials=4)
    assert [-3 <= t.value <= -2 for t in last.trials] == [False] * 5 + [True] * 4
    with pytest.raises(ValueError, match="other directions"):
        optuna.create_study(study_name="kept", load_if_exists=True, direction="maximize")


def test_a_stored_study_of_optuna_goes_on_and_gets_a_copy(service):
    def objective(trial):
        trial.report(x := trial.suggest_float("x", 0, 1), 0)
        return x

    stored = {"storage": "sqlite:///study.db", "study_name": "old"}
    plain.create_study(**stored).optimize(objective, n_trials=5)
    seen = []
    study = optuna.load_study(**stored)
    study.optimize(objective, n_trials=4, callbacks=[lambda _, trial: seen.append(trial.number)])
    copy = [trial.value for trial in plain.load_study(**stored).trials]
    assert seen == [5, 6, 7, 8]
    assert copy == [trial["value"] for trial in service.trials(study.experiment_id)]


def test_a_timeout_or_a_callback_ends_a_study_without_cutting_a_trial(service):
    def objective(trial):
        time.sleep(0.3)
        return trial.suggest_float("x", 0, 1)

    study = optuna.create_study()
    study.optimize(objective, timeout=1)
    timed = len(study.trials)
    study.optimize(objective, callbacks=[optuna.study.MaxTrialsCallback(timed + 3)])
    assert timed > 0 and len(study.trials) >= timed + 3
    assert set(states(study)) == {TrialState.COMPLETE}


def test_several_directions_and_a_grid(service):
    def objective(trial):
        x = trial.suggest_int("x", 0, 9)
        return x, trial.suggest_categorical("y", [0, 1]) + x

    study = optuna.create_study(
        directions=["minimize", "maximize"],
        sampler=optuna.samplers.GridSampler({"x": [1, 2, 3], "y": [0, 1]}),
    )
    study.optimize(objective)
    assert len(study.trials) == 6
    assert sorted(trial.values for trial in study.best_trials) == [[1, 2], [2, 3], [3, 4]]


@pytest.mark.filterwarnings("ignore:`constraints_func`")
@pytest.mark.parametrize("is_set", [True, False])
def test_the_best_trial_meets_the_constraints(service, is_set):
    def setting(trial):
        trial.set_constraint("half", 0.5 - (x := trial.suggest_float("x", 0, 1)))
        return x

    def plainly(trial):
        return trial.suggest_float("x", 0, 1)

    given = {} if is_set else {"constraints_func": lambda trial: [0.5 - trial.params["x"]]}
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, **given))
    study.optimize(setting if is_set else plainly, n_trials=20)
    values = [trial.value for trial in study.trials]
    assert min(values) < study.best_value == min(value for value in values if value >= 0.5)
    assert service.leaders(study.experiment_id)[0]["number"] == study.best_trial.number


def test_artifacts_and_relative_paths_work(service, tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "data.txt").write_text("4")
    store = optuna.artifacts.FileSystemArtifactStore("store")

    def objective(trial):
        optuna.artifacts.upload_artifact(
            artifact_store=store, file_path="data.txt", study_or_trial=trial
        )
        return trial.suggest_float("x", 0, 1)

    study = optuna.create_study()
    study.optimize(objective, n_trials=1)
    (meta,) = optuna.artifacts.get_all_artifact_meta(study.best_trial, storage=study._storage)
    assert (tmp_path / "store" / meta.artifact_id).read_text() == "4"


@pytest.mark.parametrize(
    ("name", "n_jobs", "is_shared"),
    [("best.pt", 2, True), ("best.pt", 1, False), ("{}.pt", 2, False)],
)
def test_trials_that_save_to_one_file_at_once_are_warned(service, name, n_jobs, is_shared):
    def objective(trial):
        with open(name.format(trial.number), "w"):
            time.sleep(0.02)
        return trial.suggest_float("x", 0, 1)

    study = optuna.create_study()
    study.optimize(objective, n_trials=6, n_jobs=n_jobs)
    warnings = service.experiment(study.experiment_id)["warnings"]
    assert any(f"several trials save {name}" in each for each in warnings) == is_shared


def test_a_spec_can_name_an_objective(served):
    code = "def objective(trial):\n    return trial.suggest_float('x', 2, 3)"
    id = served.submit(code, trial={"objective": "train:objective"}, **dict.fromkeys(OPTIONAL))
    assert served.ended(id)["counts"]["completed"] == 9
    assert all(each["value"] == each["params"]["x"] >= 2 for each in served.leaders(id))


def test_an_objective_that_reads_other_trials_is_refused(service):
    study = optuna.create_study()
    with pytest.raises(NotImplementedError, match="other trials"):
        study.optimize(lambda trial: len(trial.study.trials), n_trials=1)
    with pytest.raises(Exception, match="stale copy"):
        study.optimize(lambda trial: len(study.trials), n_trials=1)


@pytest.mark.parametrize(
    ("option", "name"),
    [
        ({"sampler": type("Annealing", (plain.samplers.RandomSampler,), {})()}, "Annealing"),
        ({"sampler": plain.samplers.TPESampler(n_ei_candidates=7)}, "n_ei_candidates"),
        ({"sampler": plain.samplers.NSGAIISampler(population_size=7)}, "population_size"),
        ({"pruner": plain.pruners.MedianPruner(n_min_trials=3)}, "n_min_trials"),
        ({"pruner": plain.pruners.HyperbandPruner(bootstrap_count=1, max_resource=9)}, "bootstrap"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(option, name):
    with pytest.raises(NotImplementedError, match=name):
        optuna.create_study(**option)


SCRIPT = """
import os, time
from rungway import optuna

def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    while trial.number >= 4 and not os.path.exists("hurry"):
        time.sleep(0.1)
    return x

study = optuna.create_study()
study.optimize(objective, n_trials=8)
print(study.experiment_id, [trial.value for trial in study.trials])
"""


def test_a_script_that_was_killed_goes_on_when_it_is_run_again(served, tmp_path):
    (tmp_path / "killed.py").write_text(SCRIPT)
    command, options = [sys.executable, "killed.py"], {"env": served.env, "cwd": tmp_path}

    def halfway():
        newest = next(iter(served.get("/experiments")["items"]), None)
        return (
            newest and newest["name"] == "killed" and newest["counts"]["completed"] == 4 and newest
        )

    with subprocess.Popen(command, **options) as first:
        id = eventually(halfway)["id"]
        first.send_signal(signal.SIGKILL)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    ) as second:
        assert any("Going on" in line for line in second.stderr)
        (tmp_path / "hurry").touch()
        printed = second.communicate()[0]
    assert printed.strip() == f"{id} {[trial['value'] for trial in served.trials(id)]}"
    assert len(served.trials(id)) == 8


def test_a_study_is_imported_for_the_leaderboard_and_for_a_warm_start(served, tmp_path):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        trial.report(x, 5)
        trial.set_user_attr("half", x / 2)
        if trial.number in (2, 3):
            raise [plain.TrialPruned, KeyError][trial.number - 2]
        return -abs(x - 0.3)

    path = tmp_path / "study.db"
    study = plain.create_study(
        storage=f"sqlite:///{path}", direction="maximize", sampler=plain.samplers.TPESampler(seed=0)
    )
    study.optimize(objective, n_trials=30, catch=KeyError)
    study.ask()
    before = path.read_bytes()
    id = served.cli("import", path).stdout.strip()
    assert served.cli("import", f"sqlite:///{path}").stdout.strip() == id
    ended, best = served.ended(id), served.leaders(id)[0]
    assert [ended["counts"][state] for state in ("completed", "stopped", "failed")] == [28, 1, 2]
    assert (best["params"], best["value"]) == (study.best_params, study.best_value)
    assert path.read_bytes() == before

    code = "def main(trial):\n    trial.report(value=-abs(trial.params['x'] - 0.3))"
    goals = {"metric": "value", "mode": "max", "max_steps": 1, "limits": {"trials": 3}}
    served.ended(warm := served.submit(code, warm_start=id, sampler="auto", **goals))
    assert "forest" in {trial["origin"] for trial in served.trials(warm)}  # Cold, all are random.

    plain.create_study(storage=f"sqlite:///{path}", study_name="other")
    assert "name one with --study" in served.cli("import", path, code=2).stderr
    assert "no trials" in served.cli("import", path, "--study", "other", code=2).stderr
