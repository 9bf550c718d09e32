"""A trial's files across pauses: `checkpoint_dir`, `outputs` and its folders' paths."""

import logging
import os
import random
import stat
import sys
import textwrap
from pathlib import Path

import pytest
from pausing import Run, assert_pauses_change_nothing

from rungway.common.templates import escape


def steps(trial):
    trial.track(counts={"made": 1})
    for step in trial.steps():
        yield step
        trial.report(loss=1 / step)


def tree(folder):
    found = {}
    for path in sorted(folder.rglob("*")):
        status = path.lstat()
        is_file = stat.S_ISREG(status.st_mode)
        content = (path.read_bytes(), status.st_mtime_ns) if is_file else path.is_dir()
        found[path] = os.readlink(path) if path.is_symlink() else (status.st_mode, content)
    return found


def change(folder, chance):
    folders = [folder, *(p for p in sorted(folder.rglob("*")) if p.is_dir() and not p.is_symlink())]
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() and not path.is_symlink()]
    name = chance.choice(["a", ".b", "c d", "é", "*", "x.pt"]) + str(chance.randrange(10**6))
    new, kind = chance.choice(folders) / name, chance.randrange(6) if files else 0
    if kind == 0:
        new.write_bytes(chance.randbytes(chance.choice([0, 9])))
    elif kind == 1:
        new.mkdir()
    elif kind == 2:
        target = chance.choice([*files, *folders])
        new.symlink_to(chance.choice([target, os.path.relpath(target, new.parent), "nowhere"]))
    elif kind == 3:
        chance.choice(files).chmod(chance.choice([0o755, 0o600, 0o444]))
    elif kind == 4:
        os.utime(chance.choice(files), (1, chance.randrange(10**9)))
    else:
        chance.choice(files).unlink()


@pytest.mark.parametrize("url", [None, "memory://files"], ids=["disk", "object store"])
@pytest.mark.parametrize("seed", range(4))
def test_folders_come_back_as_they_were_left_at_the_same_paths(tmp_path, url, seed):
    left, chance = [], random.Random(seed)

    def main(trial):
        folders = trial.checkpoint_dir, Path.cwd() / "kept"
        folders[1].mkdir(exist_ok=True)
        for _ in steps(trial):
            assert not left or left[-1] == [(each.resolve(), tree(each)) for each in folders]
            for folder in folders * 8:
                change(folder, chance)
            left.append([(each.resolve(), tree(each)) for each in folders])

    run = Run(tmp_path, main, url, outputs=["kept/"]).pausing()
    assert run.starts == [0, 1, 2, 3] and not run.warnings


def test_logs_that_the_set_up_opens_anew_keep_their_lines(tmp_path):
    def main(trial):
        logger = logging.getLogger("training")
        logger.addHandler(logging.FileHandler("train.log", "w"))
        with open("table.csv", "w") as table, open(trial.checkpoint_dir / "own", "a") as own:
            table.write("step\n")
            for step in steps(trial):
                logger.error("step %d", step)
                print(step, file=table)
                print(step, file=own)

    files = assert_pauses_change_nothing(tmp_path, main, outputs=["*.log", "./table.csv"]).files()
    assert files["table.csv"] == b"step\n1\n2\n3\n4\n" and files["train.log"].count(b"step") == 4


def test_files_that_are_thrown_away_are_named(tmp_path):
    def main(trial):
        for step in steps(trial):
            os.makedirs("runs", exist_ok=True)
            for name in (f"runs/{step}", "final.bin", "kept.txt"):
                Path(name).write_text("text")

    run = Run(tmp_path, main, outputs=["*.txt"]).straight()
    assert run.warned(": final.bin, runs/. To keep them") and list(run.files()) == ["kept.txt"]


def test_an_output_may_have_the_name_of_a_tracked_object(tmp_path):
    def main(trial):
        for step in steps(trial):
            with open("counts.pt", "a") as file:
                file.write(str(step))

    paused = assert_pauses_change_nothing(tmp_path, main, outputs=["*.pt"])
    assert paused.files() == {"counts.pt": b"1234"}


def test_outputs_alone_are_no_state_to_resume_from(tmp_path):
    def main(trial):
        total = 0
        for step in trial.steps():
            Path("total.txt").write_text(str(total := total + step))
            trial.report(loss=total)

    paused = assert_pauses_change_nothing(tmp_path, main, resumes=False, outputs=["total.txt"])
    assert paused.files() == {"total.txt": b"10"}


PROGRAM = """
    import os, pathlib
    state = pathlib.Path(os.environ["RUNGWAY_CHECKPOINT_DIR"]) / "state"
    where = os.getcwd() + str(state.resolve())
    assert not state.exists() or state.read_text() == where
    state.write_text(where)
    first, last = (int(os.environ[f"RUNGWAY_{end}_STEP"]) for end in ("START", "STOP"))
    for step in range(first + 1, last + 1):
        with open("log.txt", "a") as log:
            log.write(str(step))
        print(f"rungway: step={step} " + (f"loss={1 / step}" if step % 2 == 0 else "train=1"))
"""


def test_a_command_keeps_its_paths_and_outputs_and_may_validate_now_and_then(tmp_path):
    trial = {"command": [sys.executable, "-c", escape(textwrap.dedent(PROGRAM))]}
    run = Run(tmp_path, trial=trial | {"resumable": True}, outputs=["log.txt"], max_steps=6)
    assert run.pausing().starts == [0, 2, 4] and run.files()["log.txt"] == b"123456"
