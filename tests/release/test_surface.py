"""A program that was written against a release keeps working."""

import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RELEASED = set((HERE / "7a58fd8.txt").read_text().splitlines())
# They need a shell as their parent, and `tests/exchange` tests the completion itself.
NOT_RUN = {"flag rungway --install-completion", "flag rungway --show-completion"}


def test_no_name_argument_flag_route_field_or_key_has_gone():
    listed = subprocess.check_output([sys.executable, HERE / "surface.py"], text=True)
    assert RELEASED - set(listed.splitlines()) == set()


@pytest.mark.timeout(900)
def test_a_program_that_uses_all_of_them_still_runs(live):
    done = subprocess.run(
        [sys.executable, HERE / "program.py"],
        cwd=live.folder,
        env=live.env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    used = set((live.folder / "used.txt").read_text().splitlines())
    offered = {line for line in RELEASED if line.startswith(("command", "flag", "route", "query"))}
    assert offered - used - NOT_RUN == {"command rungway token"}  # It only groups others.
