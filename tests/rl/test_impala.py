"""The recipe in this process, on toys."""

import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from local import Local

from rungway.rl import Agent
from rungway.spec.errors import SpecError
from rungway.trainers.recipes.agents.acting import Actor, blank_unroll, play_once
from rungway.trainers.recipes.impala.games import Games

SMALL = {"lr": 0.02, "width": 8, "depth": 1, "envs": 8, "unroll": 5, "entropy_weight": 0}
LEAGUE = {"name": "league", "population": 3, "interval": 2, "mutate": "x"}


def impala(folder, params, changes=None, **recipe):
    recipe = (
        {"frames": 500, "episodes": 8} | ({} if "game" in recipe else {"env": "toys:toy"}) | recipe
    )
    changes = {"metric": "return", "mode": "max"} | (changes or {})
    return Local(folder, params=SMALL | params, trial={"recipe": recipe}, **changes)


def restored(local, env):
    agent = Agent(env.observation_space, env.action_space, local.params)
    agent.model.load_state_dict(torch.load(local.checkpoint / "model.pt"))
    return agent


@pytest.mark.parametrize("kind", ["discrete", "box", "multi", "binary"])
def test_it_learns_the_best_action_of_each_kind_of_space(tmp_path, kind):
    local = impala(tmp_path, {"kind": kind, "discount": 0.5})
    metrics = local.train(3, 6)
    assert local.outcomes == ["reached"] * 2 and metrics[6]["return"] > 3.3
    # A step plays less than an unroll too much, and that never adds up, through a pause too.
    assert all(0 <= own["frames"] - 500 * step < 40 for step, own in metrics.items())
    assert metrics[6]["policy_lag"] == 0 and metrics[6]["frames_per_second"] > 0
    env = toys.toy(local.params)
    assert env.pay(restored(local, env).act(env.view, greedy=True)) > 0.85


@pytest.mark.parametrize(("is_cut", "value"), [(True, 5), (False, (1 + 1.8 + 2.44 + 2.952) / 4)])
def test_a_truncated_episode_is_worth_what_would_have_followed(tmp_path, is_cut, value):
    local = impala(tmp_path, {"kind": "endless", "discount": 0.8, "is_cut": is_cut, "lr": 0.05})
    local.train(6)
    env = toys.toy(local.params)
    found = restored(local, env).model(torch.from_numpy(env.view)[None])[1].item()
    assert found == pytest.approx(value, abs=0.2)


def test_a_clone_trains_with_its_own_rate_entropy_weight_and_discount(tmp_path):
    scheduler = {"name": "pbt", "population": 2, "interval": 1, "mutate": "x"}
    changes = {"scheduler": scheduler, "limits": {}}
    local = impala(tmp_path, {"kind": "discrete", "discount": 0, "is_cut": True}, changes)
    env = toys.toy(local.params)

    def value():
        agent = restored(local, env)
        return agent.model(agent.tensor(agent.senses.read([env.view]).observations))[1].item()

    assert local.train(2)[2]["entropy"] < 0.3 and value() < 1.2
    local.clone(lr=0.05, discount=0.9, entropy_weight=5)
    assert local.train(6)[6]["entropy"] > 0.9 and value() > 2.5
    assert torch.load(local.checkpoint / "optimizer.pt")["param_groups"][0]["lr"] == 0.05


@pytest.mark.parametrize(("kind", "policy"), [("image", "cnn"), ("discrete", "toys:OwnPolicy")])
def test_other_policies_learn(tmp_path, kind, policy):
    params = {"kind": kind, "discount": 0, "lr": 0.003 if policy == "cnn" else 0.1, "width": 32}
    assert impala(tmp_path, params, policy=policy, frames=300).train(3)[3]["return"] > 3.3


def test_a_reward_that_is_not_finite_is_a_divergence(tmp_path):
    local = impala(tmp_path, {"kind": "nan"})
    local.train(2)
    assert local.outcomes == ["diverged"]


@pytest.mark.parametrize(
    ("params", "recipe", "cause"),
    [
        ({}, {"env": "CartPol-v1"}, "Did you mean: `CartPole`?"),
        ({}, {"env": "absent:Thing-v0"}, "absent"),
        ({}, {"env": "toys:Bidding"}, "not one gymnasium.Env"),
        ({}, {"game": "tictactoe_v3"}, "did you mean 'classic/tictactoe-v3'"),
        ({}, {"game": "pettingzoo.classic.rps.rps:env"}, "must take one argument"),
        ({"kind": "box", "width": 8.0}, {}, "width must be a whole number"),
        ({"players": "abc"}, {"game": "toys:Bidding"}, "two players, and toys:Bidding has 3"),
        ({"kind": "nested actions"}, {}, "actions must be Discrete"),
        ({"kind": "box"}, {"policy": "cnn"}, "needs images"),
        (
            {"kind": "discrete", "outputs": 2},
            {"policy": "toys:OwnPolicy"},
            "[3, 3] and [3]; got [3, 2]",
        ),
        ({"kind": "box", "discount": 99}, {}, "discount must be from 0 to 1"),
        ({"kind": "box", "envs": 2.5}, {}, "envs must be a whole number"),
    ],
)
def test_a_mistake_is_named(tmp_path, params, recipe, cause):
    local = impala(tmp_path, params, **recipe)
    local.train(1)
    assert cause in local.error


@pytest.mark.parametrize(
    ("recipe", "changes", "cause"),
    [
        ({"game": "a", "env": "b"}, {}, "exactly one of `env`"),
        ({"name": "ppo"}, {}, "trial.recipe.name: 'ppo' is not known"),
        ({"env": "envs.py:make"}, {}, "name a module"),
        ({}, {"metric": "reward"}, "does not report it"),
        ({}, {"measure": "latency_ms"}, "measure: this recipe does not"),
        ({}, {"pack": 4}, "cannot be packed"),
        ({}, {"parallel": {"data": 2}, "resources": {"ranks": 2}}, "only set resources.ranks"),
        ({}, {"scheduler": LEAGUE, "limits": {}}, "impala recipe with a `game`"),
    ],
)
def test_a_bad_spec_is_refused(tmp_path, recipe, changes, cause):
    with pytest.raises(SpecError, match=cause):
        impala(tmp_path, {}, changes, **recipe)


@pytest.mark.parametrize("others", [["observations"], ["board", "turn"], None])
def test_a_mask_in_the_observation_is_honoured_however_it_is_declared(others):
    parts = dict.fromkeys(others or ["observation"], toys.POINT)
    space = spaces.Dict(parts | {"action_mask": spaces.MultiBinary(4)}) if others else toys.POINT
    agent = Agent(space, spaces.Discrete(4), SMALL, seed=0)
    seen = dict.fromkeys(parts, np.ones(1, np.float32)) | {"action_mask": np.array([0, 1, 0, 1])}
    assert {agent.act(seen) for _ in range(30)} == {1, 3}


def test_tic_tac_toe_is_played_legally_from_both_sides_and_scored_for_the_learner():
    games = Games("classic/tictactoe-v3", {}, 400, lambda: agent, auto_reset=False)
    agent = Agent(games.observation_space, games.action_space, SMALL)
    returns = play_once(agent, games, seed=0)
    assert (np.sign(games.leads) == returns).all()
    # At random, the first player wins 58% and the second 29%.
    assert [(returns[seat::2] > 0).mean() for seat in (0, 1)] == pytest.approx(
        [0.58, 0.29], abs=0.1
    )

    games = Games("classic/tictactoe-v3", {}, 4, lambda: agent)
    unroll = blank_unroll(agent, 40, 4)
    Actor(agent, games, seed=0).fill(unroll, 0)
    boards, is_frame = unroll["observations"][:-1], unroll["is_frame"]
    is_taken = boards.sum(-1).reshape(40, 4, 9)
    assert not np.take_along_axis(is_taken, unroll["draws"].astype(int), 2)[is_frame].any()
    assert (is_frame[1:] == ~unroll["terminated"][:-1]).all()
    assert not unroll["rewards"][is_frame & ~unroll["terminated"]].any()


@pytest.mark.parametrize("blunders", [0, 0.3, 1])
def test_an_opponent_blunders_as_often_as_it_is_told_to_and_legally(blunders):
    class FirstSquare(torch.nn.Module):
        def forward(self, boards):
            return -100 * torch.arange(9.0).expand(len(boards), 9), torch.zeros(len(boards))

    games = Games("classic/tictactoe-v3", {}, 400, lambda: opponent, blunders=blunders)
    opponent = Agent(games.observation_space, games.action_space, policy=lambda *_: FirstSquare())
    opened = games.reset(seed=0).legal[1::2]
    assert opened[:, 0].mean() == pytest.approx(blunders * 8 / 9, abs=0.08 if blunders else 0)
    assert not games.step(games.reset(seed=0).legal.argmax(1)).rewards.any()


def test_it_trains_against_frozen_opponents_and_reports_only_the_snapshots_games(tmp_path):
    changes = {"scheduler": LEAGUE, "limits": {}, "metric": "rating"}
    weak = impala(tmp_path, {"lr": 0.0, "width": 3}, changes, game="toys:Bidding", frames=1)
    weak.attempts = 9
    weak.train(2)
    assert not any("matches" in report for report in weak.reports)

    local = impala(tmp_path, {}, changes, game="toys:Bidding", episodes=60, frames=300)
    name = weak.saved["checkpoint"]["name"]
    opponent = {"trial": 7, "step": 2, "params": weak.params, "checkpoint": name, "share": 1.0}
    local.runner.run(local.job(6) | {"opponents": [opponent], "start_step": 4})  # a newcomer
    first, last = local.reports
    (match,) = last["matches"]
    assert "matches" not in first and (match["opponent"], match["opponent_step"]) == (7, 2)
    assert match["wins"] + match["draws"] + match["losses"] == 60
    assert (last["step"], last["metrics"]["frames"] // 100) == (6, 6)
    assert match["wins"] > 30 and match["losses"] < 4
    assert last["metrics"]["return"] == pytest.approx((match["wins"] - match["losses"]) / 60)
