"""RLlib's IMPALA on CartPole. It prints the frames a second that it plays, trained on or not."""

import json
import sys
import time
from typing import Any

import ray
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

WARM_UP, SECONDS = 4, 12


def main(job: dict[str, Any], folder: str) -> None:
    ray.init("local", include_dashboard=False, _temp_dir=folder)
    model = DefaultModelConfig(
        fcnet_hiddens=[64, 64], fcnet_activation="tanh", vf_share_layers=False
    )
    algorithm = (
        IMPALAConfig()
        .environment("CartPole-v1")
        .env_runners(
            num_env_runners=1,
            num_envs_per_env_runner=job["envs"],
            rollout_fragment_length=job["unroll"],
            gym_env_vectorize_mode=job["mode"],
        )
        .learners(num_learners=0)
        .training(train_batch_size_per_learner=job["envs"] * job["unroll"], lr=1e-3)
        .rl_module(model_config=model)
        .reporting(min_time_s_per_iteration=1)
        .debugging(seed=job["seed"])
        .build_algo()
    )

    def train(seconds: float) -> tuple[float, int]:
        end = time.monotonic() + seconds
        while True:
            played = algorithm.train()["env_runners"].get("num_env_steps_sampled_lifetime")
            if played and time.monotonic() >= end:
                return time.monotonic(), played

    (began, before), (ended, after) = train(WARM_UP), train(SECONDS)
    print("rate", (after - before) / (ended - began), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
