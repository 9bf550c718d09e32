import pytest

from rungway.service.cluster.cluster import driver_environment
from rungway.service.cluster.gangs import Berth, places
from rungway.service.cluster.sharing import Request, fits, share
from rungway.service.settings import read_settings


def size(cpus, gpus=0):
    return {"cpus": cpus, "gpus": gpus}


@pytest.mark.parametrize(
    ("shape", "nodes", "workers"),
    [
        (size(1, 0.15), [size(64, 8)], 48),
        (size(0.1), [size(2)], 20),
        (size(1, 2), [size(8, 3), size(8, 3)], 2),
        (size(3), [size(2), size(2)], 0),
    ],
)
def test_how_many_workers_fit(shape, nodes, workers):
    assert share([Request(shape, 1000, 0)], nodes) == [workers]
    assert fits(shape, nodes) == bool(workers)


def test_a_gang_gets_all_its_ranks_or_none():
    nodes = [size(3), size(4)]
    assert share([Request(size(1), 9, 0, ranks=3)], nodes) == [2]
    assert share([Request(size(2), 9, 0, ranks=4), Request(size(1), 9, 0)], nodes) == [0, 7]
    assert fits(size(2), nodes, 3) and not fits(size(2), nodes, 4)


@pytest.mark.parametrize(
    ("gpus", "local_ranks", "devices"),
    [(1, [0, 0, 1], ["5,7", "6", "5,7"]), (0.5, [0, 0, 0], ["5", "6", "7"])],
)
def test_a_nodes_ranks_are_neighbours_and_local_rank_names_a_gpu(gpus, local_ranks, devices):
    found = places([Berth("a", "5"), Berth("b", "6"), Berth("a", "7")], gpus)
    assert [(place["rank"], place["node_rank"]) for place in found] == [(0, 0), (2, 1), (1, 0)]
    assert [place["local_rank"] for place in found] == local_ranks
    assert [place["devices"] for place in found] == devices


def test_experiments_share_evenly_and_idle_workers_give_way():
    assert share([Request(size(1), 9, 4), Request(size(1), 9, 0)], [size(4)]) == [2, 2]
    assert share([Request(size(1), 1, 4), Request(size(1), 9, 0)], [size(4)]) == [1, 3]
    assert share([Request(size(1), 1, 4)], [size(4)]) == [4]


@pytest.mark.parametrize("address", ["", "local"])
def test_embedded_ray_stays_on_loopback_and_calls_nobody(tmp_path, address):
    own = {"RUNGWAY_HOME": str(tmp_path), "HOME": "/home/me", "RUNGWAY_TOKEN": "secret"}
    own["RAY_ADDRESS"] = address
    env = driver_environment(read_settings(own), own)
    assert (tmp_path / "ray/ray_bootstrap_config.yaml").read_text().strip() == "{}"
    assert (env["HOME"], env["RUNGWAY_USER_HOME"]) == (str(tmp_path / "ray"), "/home/me")
    assert env["RAY_USAGE_STATS_ENABLED"] == env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert env["RAY_AUTH_MODE"] == "token"
    assert "RUNGWAY_TOKEN" not in env and "RAY_ADDRESS" not in env
