import math
import re

import pytest
from live import is_alive
from local import Local

from rungway.trainers.common.errors import LoadError
from rungway.trainers.common.metrics import MetricError
from rungway.trainers.kinds.report_lines import parse_line


def shell(folder, script, resumable=False, **changes):
    return Local(folder, trial={"command": ["sh", "-c", script], "resumable": resumable}, **changes)


@pytest.mark.parametrize(
    ("line", "parsed"),
    [
        ("rungway: step=3 loss=-7.5e-05", (3, {"loss": -7.5e-05})),
        ("rungway: val/acc=.98", (None, {"val/acc": 0.98})),
        ("rungway: step=2, a = 1E3,b=+Inf;", (2, {"a": 1000, "b": math.inf})),
        (" 50%|###| 1/2\x1b[32mrungway: loss=1.\x1b[0m", (None, {"loss": 1})),
        ("rungway: step=0 loss=9", (0, {"loss": 9})),
        ("epoch=1 loss=3", None),
        ('    print(f"rungway: step={step}")', None),
    ],
)
def test_report_lines(line, parsed):
    assert parse_line(line) == parsed


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("rungway: loss=0,5", "loss=0,5"),
        ("rungway: loss=tensor(0.5)", "name=number"),
        ("rungway: step=-1 loss=1", "count from 1"),
        ("rungway: step=1.5 loss=1", "whole numbers"),
    ],
)
def test_unreadable_report_lines(line, cause):
    with pytest.raises(MetricError, match=cause):
        parse_line(line)


def test_two_exact_numbers_and_one_divergence(tmp_path):
    local = shell(tmp_path, "for v in -7.5e-05 .98 nan 1; do echo rungway: loss=$v; done; sleep 99")
    assert local.train(9) == {1: {"loss": -7.5e-05}, 2: {"loss": 0.98}, 3: {"loss": "NaN"}}
    assert local.outcomes == ["diverged"]


def test_parameters_arrive_as_text_and_no_shell_reads_them(tmp_path, capfd):
    script = 'echo "$0|$RUNGWAY_PARAMS"; printf "rungway: loss=1"'
    trial = {"command": ["sh", "-c", script, "{x}"]}
    local = Local(tmp_path, params={"x": "$(id); *"}, trial=trial)
    assert local.train(9) == {1: {"loss": 1}}
    assert '$(id); *|{"x": "$(id); *"}' in capfd.readouterr().out


def test_one_run_spans_the_rungs_and_its_files_are_kept(tmp_path):
    script = """
        echo rungway: step=1 loss=5; echo rungway: step=1 extra=1
        echo rungway: step=4 loss=4; echo rungway: step=9 loss=3
        echo late > $RUNGWAY_CHECKPOINT_DIR/model
    """
    local = shell(tmp_path, script)
    local.promotions = [3, 9]
    assert local.train(1) == {1: {"loss": 5, "extra": 1}, 4: {"loss": 4}, 9: {"loss": 3}}
    assert local.outcomes == ["reached", "reached", "completed"]
    assert (local.checkpoint / "model").read_text() == "late\n"


def test_a_stopped_commands_child_that_ignores_sigterm_is_gone(tmp_path):
    script = f"trap '' TERM; sleep 300 & echo $! > {tmp_path}/pid; echo rungway: loss=1; wait"
    local = shell(tmp_path, script)
    local.train(1)
    assert local.outcomes == ["reached"]
    assert not is_alive(int((tmp_path / "pid").read_text()))


def test_a_command_is_stopped_past_max_steps(tmp_path):
    local = shell(tmp_path, "while true; do echo rungway: loss=1; done", max_steps=3)
    assert (list(local.train(3)), local.outcomes) == ([1, 2, 3], ["completed"])
    assert "more steps than max_steps" in local.endings[-1]["warning"]


@pytest.mark.parametrize(
    ("then", "is_kept"),
    [("touch $0/model", True), ("echo loss 8; sleep 99", False), ("sleep 99", False)],
)
def test_an_unchanged_script_may_print_a_summary_and_then_save(
    tmp_path, monkeypatch, then, is_kept
):
    if then == "sleep 99":
        monkeypatch.setattr("rungway.trainers.kinds.command._WINDING_UP_SECONDS", 0.2)
    script = f"echo loss 1; echo loss 2; echo best loss 1; sleep 0.1; {then}"
    trial = {"command": ["sh", "-c", script, "{checkpoint_dir}"], "metrics": {"loss": "loss"}}
    local = Local(tmp_path, trial=trial, max_steps=2)
    assert (local.train(2), local.outcomes) == ({1: {"loss": 1}, 2: {"loss": 2}}, ["completed"])
    assert "warning" in local.endings[-1]
    assert bool(local.saved and (local.checkpoint / "model").exists()) == is_kept


RESUMABLE = """
    for step in $(seq $((RUNGWAY_START_STEP + 1)) $RUNGWAY_STOP_STEP); do
        printf $step >> $RUNGWAY_CHECKPOINT_DIR/state
        echo rungway: step=$step loss=$(cat $RUNGWAY_CHECKPOINT_DIR/state)
    done
"""


def test_a_resumable_command_goes_on_from_its_own_copy(tmp_path):
    local = shell(tmp_path, RESUMABLE, resumable=True, max_steps=4)
    local.train(1)
    first = local.checkpoint
    assert local.train(3, 4)[4] == {"loss": 1234}
    assert local.outcomes == ["reached", "reached", "completed"]
    assert (first / "state").read_text() == "1"


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo rungway: step=1 loss=1", "reported step 1 first, but RUNGWAY_START_STEP is 1"),
        (RESUMABLE + "[ $RUNGWAY_START_STEP = 0 ] || { echo oops; exit 7; }", "code 7.*oops"),
        (RESUMABLE + "[ $RUNGWAY_START_STEP = 0 ] || kill -SEGV $$", "signal 11"),
        (
            RESUMABLE + "[ $RUNGWAY_START_STEP = 0 ] || echo rungway: loss=1",
            "past RUNGWAY_STOP_STEP",
        ),
    ],
)
def test_a_resumable_command_that_breaks_its_promise_keeps_no_checkpoint(tmp_path, script, cause):
    local = shell(tmp_path, script, resumable=True)
    local.train(1, 3)
    assert (local.outcomes, local.saved["step"]) == (["reached", "failed"], 1)
    assert re.search(cause, local.error)


def test_a_missing_program_is_found_before_any_trial(tmp_path):
    with pytest.raises(LoadError, match="'pyhton' cannot be run"):
        Local(tmp_path, trial={"command": ["pyhton"]})
