"""The apex recipe beside Stable-Baselines3's DQN, and both agent recipes with central inference.

Usage: python benchmarks/replay.py [minatar] [central]
"""

import multiprocessing
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from agents import SEEDS, finished, mean_return
from contenders import WORKLOADS, scratch, served
from figures import differences, figure, print_table
from workloads.worlds import breakout

import rungway
from rungway.rl import QAgent

FRAMES, STEPS = 200_000, 4
BASE = {"metric": "return", "mode": "max", "scheduler": "full"}


def _rate(client: rungway.Client, trial: dict[str, Any]) -> float:
    """Over the whole job, with its tests and its checkpoints."""
    frames = list(client.metrics(trial["id"]))[-1]["metrics"]["frames"]
    return frames / sum(each["seconds"] for each in client.trial(trial["id"])["attempts"])


def _apex(client: rungway.Client, seed: int) -> Iterator[tuple[float, float]]:
    """Yield the return and the rate with prioritised replay, and then with uniform replay."""
    recipe = {"name": "apex", "env": "worlds:breakout", "policy": "cnn", "frames": FRAMES // STEPS}
    spec = BASE | {"max_steps": STEPS, "trial": {"recipe": recipe}, "seed": seed, "sampler": "grid"}
    spec["space"] = {"priority_exponent": {"type": "choice", "values": [0.6, 0]}}
    trials = list(client.trials(finished(client, spec, WORKLOADS).id))
    for trial in sorted(trials, key=lambda each: -each["params"]["priority_exponent"]):
        env = breakout({})
        agent = QAgent(env.observation_space, env.action_space, policy="cnn")
        with scratch() as folder:
            saved = client.download_checkpoint(trial["id"], folder / "saved")
            agent.model.load_state_dict(torch.load(saved / "model.pt"))
        yield mean_return(env, agent.act), _rate(client, trial)


def _dqn(seed: int) -> tuple[float, float]:
    """It has the network and the settings of apex, as far as it has such options."""
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Convolution(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, 16 * 8 * 8)
            self.layer = torch.nn.Conv2d(space.shape[-1], 16, 3)

        def forward(self, images: torch.Tensor) -> torch.Tensor:
            return self.layer(images.movedim(3, 1)).relu().flatten(1)

    torch.set_num_threads(1)
    model = DQN(
        "MlpPolicy",
        make_vec_env(lambda: breakout({}), 16, seed),
        learning_rate=1e-3,
        batch_size=128,
        train_freq=1,
        n_steps=3,
        buffer_size=100_000,
        learning_starts=1000,
        target_update_interval=1600,
        policy_kwargs={"features_extractor_class": Convolution, "net_arch": [128]},
        seed=seed,
    )
    began = time.perf_counter()
    model.learn(FRAMES)
    rate = FRAMES / (time.perf_counter() - began)
    return mean_return(breakout({}), lambda seen: model.predict(seen, deterministic=True)[0]), rate


def minatar() -> None:
    """Each training has one core, and two run at a time."""
    with scratch() as folder, served(folder) as (client, _):
        prioritised, uniform = zip(*(list(_apex(client, seed)) for seed in SEEDS), strict=True)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        dqn = pool.map(_dqn, SEEDS, 1)
    found = {"apex": prioritised, "apex, uniform replay": uniform, "Stable-Baselines3's DQN": dqn}
    rows, best = [], [each for each, _ in prioritised]
    for name, runs in found.items():
        returns, rates = zip(*runs, strict=True)
        rows.append(
            [name, figure(returns, 1), figure(differences(returns, best), 1), figure(rates)]
        )
    header = ["", "Return", "Less that of apex", "Frames a second"]
    print_table(f"MinAtar's Breakout, after {FRAMES:,} frames", header, rows)


def central() -> None:
    """One rank learns, and one acts."""
    cases = [
        ({"name": "impala", "env": "worlds:cartpole"}, 40_000),
        ({"name": "impala", "env": "worlds:breakout"}, 30_000),
        ({"name": "apex", "env": "worlds:cartpole"}, 10_000),
        ({"name": "apex", "env": "worlds:breakout", "policy": "cnn"}, 5000),
    ]

    def rows(client: rungway.Client) -> Iterator[list[object]]:
        for recipe, frames in cases:
            row: list[object] = [recipe["name"], recipe["env"].partition(":")[2]]
            for is_central in (False, True):
                own = recipe | {"frames": frames, "central_inference": is_central}
                spec = BASE | {"max_steps": 2, "trial": {"recipe": own}, "resources": {"ranks": 2}}
                spec |= {
                    "space": {"lr": 1e-3},
                    "repeats": len(SEEDS),
                    "limits": {"trials": len(SEEDS)},
                }
                trials = list(client.trials(finished(client, spec, WORKLOADS).id))
                lasts = [list(client.metrics(trial["id"]))[-1]["metrics"] for trial in trials]
                row.append(figure([each["frames_per_second"] for each in lasts]))
                row.append(f"{sum(each['policy_lag'] for each in lasts) / len(lasts):.1f}")
            yield row

    with scratch() as folder, served(folder) as (client, _):
        header = ["Recipe", "Environment", "Actors infer", "Lag", "Central inference", "Lag"]
        print_table("Frames a second", header, rows(client))


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (minatar, central)}
    for wanted in sys.argv[1:] or parts:
        parts[wanted]()
