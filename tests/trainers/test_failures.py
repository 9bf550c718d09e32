"""A failure's reason is the line that a person would pick."""

import argparse
import traceback

import pydantic
import pytest
import torch

from rungway.trainers.common.failures import reason_for, reason_in, with_advice


class Config(pydantic.BaseModel):
    rate: float


class Broken(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        raise KeyError("label")


def chained():
    try:
        int("x")
    except ValueError as error:
        raise RuntimeError("the config is bad\nSee the manual.") from error


def grouped():
    raise ExceptionGroup("tasks failed", [OSError("disk full")])


def caught(action):
    with pytest.raises((Exception, SystemExit)) as raised:
        action()
    return raised.value


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (lambda: Config(rate="fast"), "ValidationError: 1 validation error for Config"),
        (chained, "RuntimeError: the config is bad"),
        (
            lambda: torch.nn.ReLU().load_state_dict({"w": 1}),
            "RuntimeError: Error(s) in loading state_dict for ReLU: Unexpected key(s)",
        ),
        (lambda: list(torch.utils.data.DataLoader(Broken(), num_workers=1)), "KeyError: 'label'"),
    ],
)
def test_a_function_and_a_command_give_the_same_reason(action, reason):
    error = caught(action)
    assert reason_for(error).startswith(reason)
    printed = "".join(traceback.format_exception(error)) + "wandb: Find logs at: ./wandb\n"
    assert reason in reason_in(printed) and "http" not in reason_in(printed)


def test_a_group_gives_its_first_error_and_argparse_its_complaint():
    assert reason_for(caught(grouped)) == "OSError: disk full"
    parse = argparse.ArgumentParser().parse_args
    assert "unrecognized arguments: --lr" in reason_for(caught(lambda: parse(["--lr"])))


def test_a_launchers_error_gives_way_to_that_of_its_rank():
    frame = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n'
    own = "".join(f"[rank0]: {line}\n" for line in f"{frame}ValueError: no rows".splitlines())
    assert reason_in(f"{own}{frame}errors.ChildFailedError:\n=====") == "ValueError: no rows"


def test_other_output_gives_its_complaint_or_its_last_line():
    assert reason_in("error: no such option\nTry --help.\n") == "error: no such option"
    assert reason_in("loading\nno rows\n\n") == "no rows"


def test_a_missing_file_of_the_project_is_named_with_the_way_to_provide_it(tmp_path):
    reason = "FileNotFoundError: [Errno 2] No such file or directory: '{}'"
    for path in ("data/a.csv", tmp_path / "data/a.csv"):
        advised = with_advice(reason.format(path), str(tmp_path), is_resumed=False)
        assert "data/a.csv is not among the uploaded files" in advised and "`inputs`" in advised
    assert "`outputs`" in with_advice(reason.format("best.pt"), str(tmp_path), is_resumed=True)
    assert with_advice(far := reason.format("/mnt/a.csv"), str(tmp_path), False) == far


def test_an_exit_on_account_of_an_error_gives_that_error_without_its_colours():
    def main():
        try:
            raise ValueError("\x1b[1mno rows\x1b[0m")
        except ValueError:
            raise SystemExit(1) from None

    assert reason_for(caught(main)) == "ValueError: no rows"
