"""A population of models without memory, on real gangs, whose winner is downloaded whole."""

from pathlib import Path

import pytest
import torch
from framework_trials import PBT
from torch import nn

import rungway

LOOP = """
    import torch
    from torch import nn

    def main(trial):
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1))
        trainer = trial.parallelize(
            model,
            optimizer=lambda weights: torch.optim.Adam(weights, trial.params["x"] / 10),
            loss=lambda outputs, batch: (outputs - batch[1]).square().mean(),
        )
        batch = torch.eye(4), torch.ones(4, 1)
        for step in trial.steps():
            trainer.step(batch)
            trial.report(loss=trainer.evaluate([batch]))
"""


def test_the_winner_of_ranks_that_save_their_own_parts_is_whole(served, tmp_path):
    sharded = {"resources": {"ranks": 2}, "parallel": {"data": 2, "shard_weights": True}}
    id = served.ended(served.submit(LOOP, **sharded, **PBT | {"max_steps": 3}, keep_best=True))[
        "id"
    ]
    client = rungway.Client(served.service()["url"], (served.home / "token").read_text())
    result = rungway.Result(id, client)
    stored = Path(client.trial(result.best.trial_id)["checkpoint_url"])
    assert len(list(stored.rglob("model.pt.rank*.safetensors"))) == 2

    def loss_of(state):
        model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1))
        model.load_state_dict(state)
        return (model(torch.eye(4)) - 1).square().mean().item()

    served.cli("checkpoint", id, "-o", tmp_path / "winner")
    downloaded = torch.load(tmp_path / "winner/model.pt")
    assert loss_of(downloaded) == pytest.approx(result.best.value, abs=1e-5)
    assert loss_of(result.state(best_step=True)) <= result.best.value + 1e-5
