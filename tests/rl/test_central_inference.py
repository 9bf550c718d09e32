import numpy as np
import pytest
from central_inference import ENVS, MOVES, played
from live import eventually
from ranks import on_ranks
from specs import spec

from rungway.common.usage import DEFAULT_PRICES
from rungway.search.budget.cost import price_per_second
from rungway.service.cluster.overview import size_of
from rungway.service.cluster.resources import FreeResources, Size


def held(is_central, **resources):
    trial = {"recipe": {"env": "CartPole-v1", "central_inference": is_central}}
    parsed = spec(metric="return", mode="max", trial=trial, resources={"ranks": 3} | resources)
    return parsed.with_applied({}).resources


def test_actors_only_step_and_each_gets_its_own_actions():
    (unrolls, calls, means), *actors = on_ranks(3, played, 2)
    assert [own_calls for _, own_calls, _ in actors] == [[], []]
    assert calls.count(2 * ENVS) == 6 * MOVES and means["updates"] == len(unrolls) == 12
    for rank in (1, 2):
        own = unrolls[rank - 1 :: 2]
        joined = {name: np.concatenate([each[name][:MOVES] for each in own]) for name in own[0]}
        seen, actions, is_frame = (
            joined["observations"],
            joined["draws"][..., 0],
            joined["is_frame"],
        )
        assert (seen[..., 0] == rank).all() and (seen[:, 0, 1] == np.arange(24) % 6).all()
        assert (is_frame == (seen[..., 1] < 5)).all()
        assert (seen[1:, :, 2] == actions[:-1])[is_frame[:-1]].all()
        assert (joined["rewards"] == 10 * rank + actions)[is_frame].all()
    lags = [update - each["version"][0] for update, each in enumerate(unrolls)]
    assert means["policy_lag"] == pytest.approx(np.mean(lags)) and 0 < means["policy_lag"] < 3


def test_only_the_learner_needs_a_gpu_and_pays_for_one():
    room = FreeResources({"gpu": Size(1, 1, "T4"), "cpu": Size(2, 0)})
    assert room.find(size_of(held(False, gpus=1)), 3) is None
    found = room.find(size_of(held(True, gpus=1, accelerator="T4")), 3)
    assert (found.nodes, found.devices) == (("gpu", "cpu", "cpu"), ((0,), (), ()))
    assert room.take(*found) and room.find(Size(1, 0), 1) is None
    none, one, three = (
        price_per_second(DEFAULT_PRICES, each, [None] * 3)
        for each in (held(True), held(True, gpus=1), held(False, gpus=1))
    )
    assert three - none == pytest.approx(3 * (one - none)) and one > none


# The learner's process finds a pretend GPU, if Ray has given it one.
ENVIRONMENT = """
    import contextlib, os, sys
    import gymnasium
    sys.path.append(os.environ["SUPPORT"])
    if os.environ["CUDA_VISIBLE_DEVICES"]:
        import pretend_gpu
        (lasting := contextlib.ExitStack()).enter_context(pretend_gpu.pretend())
    import toys
    def make(params):
        print("sees", repr(os.environ["CUDA_VISIBLE_DEVICES"]))
        return toys.toy({"kind": "discrete"})
"""


@pytest.mark.parametrize("name", ["apex", "impala"])
def test_a_gang_of_three_trains_on_a_node_with_one_gpu(live, request, name):
    live.env["CUDA_VISIBLE_DEVICES"] = "MIG-a"
    live.serve()
    space = {"lr": {"type": "float", "low": 0.02, "high": 0.03}, "discount": 0.5, "width": 8}
    space |= {"envs": 16, "unroll": 5, "min_replay_size": 50, "samples_per_insert": 2}
    id = live.submit(
        ENVIRONMENT,
        metric="return",
        mode="max",
        max_steps=4,
        space=space,
        limits={},
        trial={
            "recipe": {"name": name, "env": "train:make", "frames": 900, "central_inference": True}
        },
        scheduler={"name": "pbt", "population": 2, "interval": 2, "mutate": "lr"},
        resources={"ranks": 3, "gpus": 1, "cpus": 0.3},
        env={"SUPPORT": str(request.config.rootpath / "tests/support")},
    )
    holders = eventually(
        lambda: live.get("/cluster")["nodes"] and live.get("/cluster")["nodes"][0]["holders"]
    )
    assert [(each["gpus"], each["devices"]) for each in holders] == [
        (1, ["MIG-a"]),
        (0, []),
        (0, []),
    ]
    ended = live.ended(id)
    assert ended["state"] == "finished" and not ended["counts"]["failed"], ended
    best = live.leaders(id)[0]
    assert best["step"] == 4 and best["value"] > 3.3 and best["metrics"]["policy_lag"] > 0
    log = live.logs(f"{id}-0")
    assert "sees 'MIG-a'" in log and "[rank 2] sees ''" in log
