import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from local import Local


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_paused_trial_gives_exactly_the_numbers_of_a_straight_one(tmp_path):
    def main(trial):
        data = torch.utils.data.TensorDataset(torch.randn(32, 4), torch.randn(32, 1))
        shuffler, own = torch.Generator().manual_seed(1), np.random.default_rng(2)
        loaders = [
            torch.utils.data.DataLoader(data, 8, shuffle=True, generator=generator)
            for generator in (None, shuffler)
        ]
        model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        trial.track(model=model, optimizer=optimizer, schedule=schedule, shuffler=shuffler, own=own)
        trial.report(setup=random.random())
        for step in trial.steps():
            for inputs, targets in loaders[step % 2]:
                loss = (model(inputs) - targets).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            schedule.step()
            trial.report(loss=loss, a=random.random(), b=np.random.rand(), c=own.random())

    local = Local(tmp_path, main)
    straight = local.train(9)
    local.forget()
    assert local.train(1, 3, 4, 9) == straight
    assert len(straight) == 9


def test_a_library_that_is_imported_late_is_seeded():
    code = (
        "from rungway.trainers.common.randomness import seed_everything as seed\n"
        "for _ in 1, 2: seed(5); import numpy, torch; print(numpy.random.rand(), torch.rand(1))"
    )
    first, second = subprocess.check_output([sys.executable, "-c", code]).splitlines()
    assert first == second


def test_a_pause_unwinds_and_only_completion_runs_the_rest(tmp_path):
    seen = []

    def main(trial):
        trial.track(counter=Counter())
        try:
            for step in trial.steps():
                trial.report(loss=9, first=step)
                trial.report(loss=step)
        except Exception:
            seen.append("caught")
        finally:
            seen.append("finally")
        trial.report(test=7)

    local = Local(tmp_path, main, max_steps=2)
    assert local.train(1, 2) == {1: {"loss": 1, "first": 1}, 2: {"loss": 2, "first": 2, "test": 7}}
    assert (seen, local.outcomes) == (["finally"] * 2, ["reached", "completed"])


def test_a_trial_that_is_promoted_at_once_goes_on_in_place(tmp_path):
    calls = []

    def main(trial):
        calls.append(trial.number)
        for step in trial.steps():
            trial.report(loss=step)

    local = Local(tmp_path, main)
    local.promotions = [3, 9]
    assert list(local.train(1)) == list(range(1, 10))
    assert (calls, local.saved) == ([0], None)


def test_leaving_early_or_never_looping_completes(tmp_path):
    def early(trial):
        for step in trial.steps():
            trial.report(loss=step)
            if step == 2:
                break

    for main, steps in [(early, [1, 2]), (lambda trial: trial.report(loss=1), [1])]:
        local = Local(tmp_path, main)
        assert (list(local.train(3)), local.outcomes) == (steps, ["completed"])


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_the_metric_diverges_at_once_and_others_may_be_anything(tmp_path, value):
    def main(trial):
        for step in trial.steps():
            trial.report(loss=1 if step == 1 else value, norm=value)
            assert step == 1

    local = Local(tmp_path, main)
    metrics = local.train(9)
    assert local.outcomes == ["diverged"]
    assert metrics[1]["norm"] == metrics[2]["loss"] in ("NaN", "Infinity", "-Infinity")


def test_own_files_come_back_and_checkpoints_never_change(tmp_path):
    def main(trial):
        path = trial.checkpoint_dir / "log.txt"
        for step in trial.steps():
            with path.open("a") as file:
                file.write(str(step))
            trial.report(loss=int(path.read_text()))

    local = Local(tmp_path, main)
    local.train(2)
    first = local.checkpoint
    assert local.train(4)[4] == {"loss": 1234}
    assert (first / "log.txt").read_text() == "12"


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, [4]), ({"checkpoint_seconds": 0}, [1, 2, 3, 4]), ({"keep_best": True}, [1, 3, 4])],
)
def test_when_checkpoints_are_saved(tmp_path, options, steps):
    def main(trial):
        trial.track(counter=Counter())
        for step in trial.steps():
            trial.report(loss=[5, 6, 4, 7][step - 1])

    local = Local(tmp_path, main, max_steps=4, **options)
    local.train(4)
    assert [report["step"] for report in local.reports if "checkpoint" in report] == steps


def test_an_order_to_pause_saves_at_the_steps_end(tmp_path):
    def main(trial):
        trial.track(counter=Counter())
        for step in trial.steps():
            local.order = "pause" if step == 2 else None
            trial.report(loss=step)

    local = Local(tmp_path, main)
    local.train(9)
    assert (local.outcomes, local.saved["step"]) == (["interrupted"], 2)


def test_a_failure_after_the_loop_keeps_the_weights(tmp_path):
    def main(trial):
        trial.track(counter=Counter())
        for step in trial.steps():
            trial.report(loss=step)
        raise KeyError("late")

    local = Local(tmp_path, main)
    local.train(9)
    assert (local.outcomes, local.saved["step"]) == (["failed"], 9)
    assert 'raise KeyError("late")' in local.error and "kinds/function.py" not in local.error


@pytest.mark.parametrize(
    ("main", "cause"),
    [
        (lambda trial: trial.track(history=[]), "cannot track history: a list has no state_dict"),
        (lambda trial: trial.track(parts={"a": torch.nn.ReLU()}), "cannot track parts"),
        (lambda trial: trial.track(torch.nn.ReLU()), "name what you track"),
        (lambda trial: trial.report(0.3, 1), "name what you report"),
        (lambda trial: trial.suggest_float("x", 0, 1), "no suggest_float; put the range in"),
        (lambda trial: trial.should_prune(), "no should_prune; trial.steps"),
        (lambda trial: 0.3, "returns is not read"),
        (lambda trial: trial.report(loss="0.3"), "loss must be one number"),
        (lambda trial: trial.report(loss=torch.ones(2)), "loss must be one number"),
        (lambda trial: trial.report(**{f"m{n}": 0 for n in range(101)}), "up to 100 metrics"),
        (lambda trial: trial.report(**{"m" * 129: 0}), "1 to 128 printable"),
        (lambda trial: sys.exit(2), "SystemExit: 2"),
    ],
)
def test_misuse_fails_the_trial_with_its_cause(tmp_path, main, cause):
    local = Local(tmp_path, main)
    local.train(1)
    assert cause in local.error


def test_running_out_of_memory_spends_the_process(tmp_path):
    local = Local(tmp_path, lambda trial: bytearray(2**60))
    local.train(1)
    assert local.runner.must_exit and "MemoryError" in local.error


def test_a_compiled_model_is_saved_under_its_plain_names(tmp_path):
    def main(trial):
        trial.track(model=torch.compile(torch.nn.Linear(2, 2)))
        trial.report(loss=1)

    local = Local(tmp_path, main)
    local.train(1)
    assert list(torch.load(local.checkpoint / "model.pt")) == ["weight", "bias"]


def test_a_tracked_dict_keeps_the_best_so_far_through_a_pause(tmp_path):
    def main(trial):
        kept = {"best": float("inf")}
        trial.track(kept=kept)
        for step in trial.steps():
            kept["best"] = min(kept["best"], abs(step - 2))
            trial.report({"val/step": step}, loss=kept["best"])

    local = Local(tmp_path, main)
    assert local.train(3, 9)[9] == {"val/step": 9, "loss": 0}
    assert not any("warning" in ending for ending in local.endings)


def _loops_by_itself(trial):
    for epoch in range(3):
        trial.report(loss=epoch)


def _forgets_its_model(trial):
    trial.track(optimizer=torch.optim.SGD(torch.nn.Linear(1, 1).parameters()))
    for _ in trial.steps():
        trial.report(loss=1)


@pytest.mark.parametrize(
    ("main", "words"), [(_loops_by_itself, "in trial.steps()"), (_forgets_its_model, "no model")]
)
def test_a_mistake_that_would_spoil_the_search_in_silence_is_warned_of(tmp_path, main, words):
    local = Local(tmp_path, main)
    local.train(1)
    assert words in local.endings[-1]["warning"]
