import pytest
from local import Local
from specs import spec

from rungway.spec.errors import SpecError
from rungway.trainers.kinds.patterns import PatternReader


def steps(text, **patterns):
    reader, merged = PatternReader(patterns, "loss", 0), {}
    for report in [*(r for line in text.split("|") for r in reader.read(line)), *reader.close()]:
        merged.setdefault(report.step, {}).update(report.values)
    assert list(merged) == list(range(1, len(merged) + 1))
    return list(merged.values())


@pytest.mark.parametrize(
    ("line", "pattern", "value"),
    [
        ("val loss: 0.5, acc: 1", "loss", 0.5),
        ("{'loss': '1e-05'}", "loss", 1e-5),
        ("loss=1.5e-05.", r"loss=([\d.]+)", 1.5e-5),
        ("\x1b[1mloss\x1b[0m tensor(-2.5, grad_fn=...)", "loss", -2.5),
        ("loss is high; loss [inf]", "loss", float("inf")),
        ("after 3 epochs, 0.25 error", r"(\S+) error", 0.25),
        ("loss: 0,25", "loss", None),
        ("loss information follows", "loss", None),
        ("loss: unknown", "loss", None),
    ],
)
def test_the_number_after_a_pattern_is_read_whole(line, pattern, value):
    assert steps(line, loss=pattern) == ([] if value is None else [{"loss": value}])


def test_other_metrics_join_the_step_that_they_belong_to():
    text = "train 9|train 8|val 1|acc 10|train 7|val 2|acc 20|train 6"
    assert steps(text, loss="val", train="train", acc="acc") == [
        {"train": 8, "loss": 1, "acc": 10},
        {"train": 7, "loss": 2, "acc": 20},
    ]


def test_a_step_pattern_makes_one_step_of_a_progress_bar():
    text = "Epoch 0: 50%|Epoch 0: val=3|Epoch 1: val=3|Epoch 1: val=2|Epoch 2|Epoch 3|val=1"
    assert steps(text, loss="val", step="Epoch") == [{"loss": 3}, {"loss": 2}, {"loss": 1}]


def command(tmp_path, script, **more):
    trial = {"command": ["sh", "-c", script], "metrics": {"loss": "L"}} | more
    return Local(tmp_path, trial=trial, max_steps=3)


def test_a_command_is_judged_at_its_rungs_and_counts_on_after_a_resume(tmp_path):
    script = "seq -f 'L=%g' $((RUNGWAY_START_STEP + 1)) $RUNGWAY_STOP_STEP"
    local = command(tmp_path, script, resumable=True)
    assert local.train(1, 3) == {step: {"loss": step} for step in (1, 2, 3)}
    stopped = command(tmp_path, "echo L=5; sleep 200")
    assert stopped.train(1) == {1: {"loss": 5}} and stopped.outcomes == ["reached"]


def test_a_pattern_that_never_matches_shows_the_output(tmp_path):
    local = command(tmp_path, "echo loss 3")
    local.train(3)
    assert local.error.startswith("loss 3\n") and "trial.metrics.loss (L)" in local.error


@pytest.mark.parametrize(
    ("trial", "message"),
    [
        ({"command": ["a"], "metrics": {"loss": "loss ("}}, "not a regular expression"),
        ({"command": ["a"], "metrics": {"loss": "\bloss"}}, "use single quotes"),
        ({"command": ["a"], "metrics": {"other": "x"}}, "no pattern for the spec's metric"),
        ({"function": "a:b", "metrics": {"loss": "x"}}, "reads a command's output"),
    ],
)
def test_bad_patterns_are_refused(trial, message):
    with pytest.raises(SpecError, match=message):
        spec(trial=trial)


def test_a_step_pattern_counts_from_1_unless_its_numbers_are_declared():
    lines = [f"iter {number} val {number + 1}" for number in (10, 20, 30)]
    for is_printed, numbers in ((False, [1, 2, 3]), (True, [10, 20, 30])):
        reader = PatternReader({"loss": "val", "step": "iter"}, "loss", 0, is_printed)
        reports = [*(report for line in lines for report in reader.read(line)), *reader.close()]
        assert [report.step for report in reports] == numbers
        assert ("`step_numbers: printed`" in (reader.warning or "")) != is_printed
