"""The README's three commands, with real Ray: the one search that the quick tests run."""

import json
from pathlib import Path

import torch

TRAIN = """
    import torch

    def main(trial):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), trial.params["x"] / 2)
        trial.track(model=model, optimizer=optimizer)
        for step in trial.steps():
            optimizer.zero_grad()
            model.weight.square().sum().backward()
            optimizer.step()
            trial.report(loss=model.weight.item())
"""


def test_check_run_and_take_the_winner(live):
    rates = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]
    space = {"x": {"type": "choice", "values": rates}}
    spec = live.project(TRAIN, space=space, sampler="grid", limits={})
    assert "gives the same numbers after a pause" in live.cli("check", spec).stdout

    board = json.loads(live.cli("run", spec, "--json").stdout)["items"]
    assert (board[0]["params"], board[0]["step"]) == ({"x": 0.6}, 9)
    assert len(board) == len(rates) and board[-1]["step"] == 1

    weight = torch.load(Path(live.cli("checkpoint").stdout.strip(), "model.pt"))["weight"]
    assert weight.item() == board[0]["value"]
    torch.testing.assert_close(weight.item(), 0.4**9, rtol=1e-5, atol=0)
    live.assert_nothing_runs()
