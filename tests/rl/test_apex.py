"""The apex recipe's parts against direct computations, and the recipe in this process."""

import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from local import Local
from scipy.stats import chisquare
from specs import spec

from rungway.common import checksums
from rungway.common.storage import SEGMENTS, open_storage
from rungway.rl import Agent, QAgent
from rungway.spec.errors import SpecError
from rungway.trainers.recipes.agents.acting import blank_unroll
from rungway.trainers.recipes.agents.actions import ILLEGAL
from rungway.trainers.recipes.apex.learning import ApexParams, QLearner
from rungway.trainers.recipes.apex.priorities import SumTree
from rungway.trainers.recipes.apex.training import epsilon_greedy, exploration_rates

SMALL = {"lr": 0.02, "width": 8, "depth": 1, "envs": 4, "unroll": 6, "batch_size": 16}
SMALL |= {"min_replay_size": 20, "samples_per_insert": 4, "target_period": 5}
PBT = {"scheduler": {"name": "pbt", "population": 2, "interval": 1, "mutate": "x"}, "limits": {}}


def apex(folder, params, changes=None, **recipe):
    recipe = {"name": "apex", "env": "toys:toy", "frames": 200, "episodes": 4} | recipe
    changes = {"metric": "return", "mode": "max"} | (changes or {})
    return Local(folder, params=SMALL | params, trial={"recipe": recipe}, **changes)


def learner_with(rng, unrolls, **params):
    """A learner that has taken random unrolls in. Each observation's first number is its own."""
    agent = QAgent(spaces.Box(-9, 9, (2,)), spaces.Discrete(3), SMALL)
    learner, played = QLearner(agent, SMALL | params, (0,)), []
    for weight in learner.target.parameters():
        weight.add_(torch.from_numpy(rng.normal(size=weight.shape)).float())
    for _ in range(unrolls):
        unroll = blank_unroll(agent, 6, 4, has_last_outputs=True)
        for name in ("observations", "outputs", "rewards"):
            unroll[name][:] = rng.normal(size=unroll[name].shape)
        unroll["outputs"][..., 2][rng.random((7, 4)) < 0.4] = ILLEGAL
        unroll["draws"][:] = rng.integers(2, size=unroll["draws"].shape)
        has_ended = np.zeros(4, bool)
        for time in range(6):
            unroll["is_frame"][time] = ~has_ended
            has_ended = ~has_ended & (rng.random(4) < 0.3)
            unroll["terminated"][time] = has_ended & (rng.random(4) < 0.5)
        learner.accept(unroll)
        played.append(unroll)
    return learner, played


def direct_return(unroll, time, env, n, discount, value_at):
    total, factor = 0.0, 1.0
    for _ in range(n):
        total += factor * unroll["rewards"][time, env]
        if unroll["terminated"][time, env]:
            return total
        factor, time = factor * discount, time + 1
        if time == 6 or not unroll["is_frame"][time, env]:
            break
    return total + factor * value_at(unroll, time, env)


def frame_of(played, observation):
    for unroll in played:
        for time, env in np.argwhere(unroll["observations"][..., 0] == observation[0]):
            assert unroll["is_frame"][time, env]
            return unroll, time, env
    raise AssertionError("it was never played")


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(1, 8), st.sampled_from([0, 0.9, 1]), st.integers(28, 150))
def test_targets_are_double_duelling_n_step_returns(seed, n, discount, size):
    params = {"n_steps": n, "discount": discount, "replay_size": size}
    learner, played = learner_with(np.random.default_rng(seed), 5, **params)

    def values(model, observation):
        advantages, value = model(torch.from_numpy(observation)[None])
        return (value + advantages[0] - advantages.mean()).tolist()

    def value_at(unroll, time, env):
        seen, outputs = unroll["observations"][time, env], unroll["outputs"][time, env]
        legal = [action for action in range(3) if outputs[action] != ILLEGAL]
        best = max(legal, key=values(learner._agent.model, seen).__getitem__)
        return values(learner.target, seen)[best]

    samples = learner._draw()[0]
    frames = [frame_of(played, each) for each in learner.replay.rows["observation"][samples.places]]
    wanted = np.array([direct_return(*frame, n, discount, value_at) for frame in frames])
    assert learner.targets(samples).numpy() == pytest.approx(wanted, abs=1e-4)
    own = [
        values(learner._agent.model, u["observations"][t, e])[int(u["draws"][t, e, 0])]
        for u, t, e in frames
    ]
    loss = np.mean(samples.weights * (wanted - own) ** 2) / 2
    assert learner.loss(samples)[0].item() == pytest.approx(loss, rel=1e-3)


@pytest.mark.parametrize("exponent", [0, 0.6, 1])
def test_frames_are_drawn_by_the_actors_errors_and_weighted_against_that(exponent):
    rng = np.random.default_rng(1)
    params = {"priority_exponent": exponent, "replay_size": 100, "importance_exponent": 0.7}
    learner, played = learner_with(rng, 6, **params)
    rows, priorities = learner.replay.rows, np.zeros(100)
    for place in np.flatnonzero(rows["is_frame"]):
        unroll, time, env = frame_of(played, rows["observation"][place])
        wanted = direct_return(unroll, time, env, 3, 0.99, lambda u, *at: u["outputs"][at].max())
        priorities[place] = abs(wanted - unroll["outputs"][time, env, rows["action"][place]])
    chances = np.where(rows["is_frame"], priorities**exponent, 0)
    chances /= chances.sum()
    counts = np.bincount(learner.replay.draw(200_000, rng)[0], minlength=100)
    assert not counts[chances == 0].any()
    assert chisquare(counts[chances > 0], 200_000 * chances[chances > 0]).pvalue > 0.001
    samples = learner._draw()[0]
    weights = (100 * chances[samples.places]) ** -0.7
    assert samples.weights == pytest.approx(weights / weights.max(), rel=1e-4)

    errors = learner.loss(samples)[1].abs().numpy()
    learner.update()
    saved = learner.state()["replay"]
    by_place = np.roll(saved["priorities"].numpy(), saved["end"] % 100)
    assert by_place[samples.places] == pytest.approx(errors, rel=1e-4)


@pytest.mark.parametrize("size", [1, 32, 33, 1500])
def test_a_sum_tree_follows_its_weights_through_changes(size):
    rng, tree, weights = np.random.default_rng(size), SumTree(size), np.zeros(size)
    for scale in (1e12, 1, 1):
        rows = rng.permutation(size)[: size if scale == 1 else size // 2 + 1]
        weights[rows] = scale * (0.2 + rng.random(len(rows))) * (rows % 3 != 1)
        tree.set(rows, weights[rows])
    counts = np.bincount(tree.draw(100_000, rng), minlength=size)
    assert tree.total == pytest.approx(weights.sum()) and not counts[weights == 0].any()
    expected = 100_000 * weights[weights > 0] / weights.sum()
    assert size == 1 or chisquare(counts[weights > 0], expected).pvalue > 0.001


def test_each_environment_explores_at_its_own_rate_among_legal_actions():
    rates = exploration_rates(ApexParams(), 8)
    assert rates == pytest.approx([0.4 ** (1 + place) for place in range(8)])
    values, rng = np.tile([0, ILLEGAL, 1], (8, 1)), np.random.default_rng(0)
    actions = np.hstack([epsilon_greedy(rates, values, rng) for _ in range(3000)])
    assert not (actions == 1).any()
    assert (actions == 0).mean(1) == pytest.approx(rates / 2, abs=0.02)


def test_it_learns_the_true_values_and_holds_the_ratio_through_a_pause_and_a_clone(tmp_path):
    # Over more steps, the values would count the exploring moves in between.
    params = {"kind": "discrete", "discount": 0.5, "is_cut": True, "n_steps": 1, "lr": 0.01}
    local = apex(tmp_path, params, PBT)
    local.train(2, 4)
    local.clone(samples_per_insert=1.5)
    metrics = local.train(5)
    assert local.outcomes == ["reached"] * 3 and metrics[5]["return"] == 4
    ratios = [metrics[step]["replay_ratio"] for step in (2, 3, 4, 5)]
    assert ratios == pytest.approx([4, 4, 4, 1.5], abs=0.1)
    env = toys.toy(local.params)
    agent = QAgent(env.observation_space, env.action_space, local.params)
    agent.model.load_state_dict(weights := torch.load(local.checkpoint / "model.pt"))
    assert agent.outputs(agent.senses.read([env.view]))[0] == pytest.approx([2, 1, 1], abs=0.05)
    assert agent.act(env.view) == -1
    with pytest.raises(RuntimeError, match="Missing key"):
        Agent(env.observation_space, env.action_space, local.params).model.load_state_dict(weights)


def replay_in(checkpoint):
    saved = torch.load(checkpoint / "learner.pt")["replay"]
    return saved, b"".join(
        (checkpoint / SEGMENTS / name).read_bytes() for name in saved["segments"]
    )


def test_a_checkpoint_writes_only_the_new_rows_and_is_whole_without_the_earlier_ones(tmp_path):
    params = {"kind": "image", "replay_size": 700, "samples_per_insert": 0.2}
    local = apex(tmp_path, params, PBT, frames=60, policy="cnn")
    local.promotions = [7]
    local.train(6)
    first, before = local.checkpoint, replay_in(local.checkpoint)
    local.clone(lr=0.01)
    local.train(8)
    saved, rows = replay_in(local.checkpoint)
    added = saved["end"] - before[0]["end"]
    kept = (len(saved["priorities"]) - added) * (row_bytes := len(rows) // 700)
    assert len(saved["priorities"]) == 700 and rows[:kept] == before[1][-kept:]
    inodes = {file.stat().st_ino for file in (first / SEGMENTS).iterdir()}
    files = [file.stat() for file in (local.checkpoint / SEGMENTS).iterdir()]
    written = sum(file.st_size for file in files if file.st_ino not in inodes) // row_bytes
    assert added <= written <= added + 2 * 700 // 64 < 700 / 4

    storage = open_storage(str(local.folder))
    for name in set(storage.names("")) - {local.checkpoint.name}:
        storage.delete(name)
    checksums.verify(storage, local.checkpoint.name, local.saved["checkpoint"]["size"])
    local.clone(replay_size=300)
    local.train(9)
    smaller, newest = replay_in(local.checkpoint)
    kept = (300 - smaller["end"] + saved["end"]) * row_bytes
    assert len(newest) == 300 * row_bytes and newest[:kept] == rows[-kept:]


def test_a_restored_memory_draws_as_the_saved_one_did():
    learner, _ = learner_with(np.random.default_rng(0), 7, replay_size=90)
    learner.catch_up()
    restored, _ = learner_with(np.random.default_rng(1), 0, replay_size=90)
    restored.restore(learner.state(), lambda name: learner.replay.segments()[name]())
    own, theirs = (each.replay.draw(500, np.random.default_rng(2)) for each in (learner, restored))
    np.testing.assert_array_equal(own, theirs)
    assert (restored.replay.rows == learner.replay.rows).all()
    torch.testing.assert_close(restored.target.state_dict(), learner.target.state_dict())


def test_a_damaged_segment_is_never_learnt_from(tmp_path):
    local = apex(tmp_path, {"kind": "discrete"})
    local.train(1)
    segment = next((local.checkpoint / SEGMENTS).iterdir())
    segment.write_bytes(segment.read_bytes()[::-1])
    local.train(2)
    assert SEGMENTS in local.endings[-1]["damage"]


def test_a_reward_that_is_not_finite_is_a_divergence(tmp_path):
    local = apex(tmp_path, {"kind": "nan"})
    local.train(2)
    assert local.outcomes == ["diverged"]


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"kind": "box"}, "apex needs Discrete actions"),
        ({"replay_size": 10}, "replay_size must hold"),
        ({"samples_per_insert": 0}, "must be above 0"),
        ({"priority_exponent": 2}, "from 0 to 1"),
        ({"n_steps": 2.5}, "n_steps must be a whole number"),
    ],
)
def test_a_bad_parameter_is_named(tmp_path, params, cause):
    local = apex(tmp_path, {"kind": "discrete"} | params)
    local.train(1)
    assert cause in local.error


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ({"name": "apex", "env": "a", "game": "b"}, "the impala recipe"),
        ({"name": "apex", "env": "a", "n_steps": 3}, "under `space`"),
        ({"game": "b", "central_inference": True}, "remove `central_inference`"),
    ],
)
def test_a_bad_recipe_is_refused(recipe, cause):
    with pytest.raises(SpecError, match=cause):
        spec(metric="return", mode="max", trial={"recipe": recipe})
