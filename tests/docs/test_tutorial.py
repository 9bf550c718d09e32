"""Follows the tutorial in an empty folder, and compares what it prints with what the page shows."""

import json
import re

import pytest
from doc_pages import Terminal, blocks

NUMBER = r"\d+(?:\.\d+)?(?:e-\d+)?"


def numbers(text):
    return [float(number) for number in re.findall(NUMBER, text)]


def outline(text):
    """Remove what varies from run to run: ids, numbers and the widths of columns."""
    return " ".join(re.sub(rf"\b[0-9a-f]{{10}}\b|{NUMBER}", "N", text).split())


def replay(terminal, transcript):
    """Run a transcript's command and match its output, where `...` stands for any text."""
    command, shown = transcript.removeprefix("$ ").split("\n", 1)
    printed = terminal.shell(f"{command} 2>&1")
    printed = re.sub(r"Warning: .* cannot be told apart.*\n", "", printed)  # The page tells of it.
    pattern = ".*".join(re.escape(part.strip()) for part in outline(shown).split("..."))
    assert re.fullmatch(pattern, outline(printed)), printed
    return printed, shown


@pytest.mark.timeout(900)
def test_tutorial(live, tmp_path):
    plain, plain_run, train, spec, plan, check, search, winner, winner_run = blocks("tutorial")
    (folder := tmp_path / "tutorial").mkdir()
    terminal = Terminal(folder, live.env)
    files = {"plain.py": plain, "train.py": train, "spec.yaml": spec}
    for name, text in files.items():
        terminal.write(name, text)

    before, shown = replay(terminal, plain_run)
    assert numbers(before) == pytest.approx(numbers(shown), abs=0.01)
    printed, shown = replay(terminal, plan)
    assert printed == shown
    printed, shown = replay(terminal, check)
    assert numbers(printed) == pytest.approx(numbers(shown), abs=0.02)
    printed, _ = replay(terminal, search)
    assert "Finished: 60/60 trials" in printed

    terminal.write("winner.py", winner)
    after, _ = replay(terminal, winner_run)
    best = float(re.search(r"^1 +\S+ +27 +(\S+)", printed, re.M)[1])
    assert numbers(after)[0] == pytest.approx(best, abs=1e-4) and best < numbers(before)[0]
    terminal.shell('test -f "$(rungway checkpoint)/model.pt"')

    terminal.shell("rungway extend tutorial --trials 120 --wait")
    assert json.loads(terminal.shell("rungway status --json"))["trials"] == 120
    # The page says that the check notices an optimizer that is not tracked.
    terminal.write("train.py", train.replace(", optimizer=optimizer)", ")"))
    assert "optimizer" in terminal.shell("rungway check spec.yaml 2>&1", code=1)
