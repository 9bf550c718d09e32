"""What a deployment's files and settings do, short of starting a cluster."""

import os
import re
import socket
import time
from importlib import metadata

import kubernetes_validate
import psycopg
import pytest
from manifests import PATH, by_kind, ray_groups

from rungway.common.errors import StartupError
from rungway.common.home import Home, ServiceAddress
from rungway.common.settings import read_settings
from rungway.common.slurm import given_on_this_node
from rungway.service.store.database import Database


def test_the_manifests_fit_the_schemas_of_kubernetes_and_the_image():
    found = by_kind()
    pods = [{"apiVersion": "v1", "kind": "Pod"} | group["template"] for group in ray_groups()]
    for each in (found["Deployment"], found["Service"], *pods):
        kubernetes_validate.validate({"metadata": {"name": "a"}} | each, "1.33", strict=True)
    pinned = re.search(r"^ray==(.*)", (PATH.parents[1] / "constraints.txt").read_text(), re.M)
    assert found["RayCluster"]["spec"]["rayVersion"] == pinned[1]
    assert set(re.findall(r"image: (.*)", PATH.read_text())) == {
        f"rungway:{metadata.version('rungway')}"
    }
    assert re.search(
        r"^FROM python:3\.\d+\.\d+-", (PATH.parents[1] / "Dockerfile").read_text(), re.M
    )


def test_a_home_that_another_machine_holds_is_left_alone_until_its_claim_lapses(
    tmp_path, monkeypatch
):
    home = Home(tmp_path)
    (claim := tmp_path / "service.host").write_text("node7")
    home.publish(ServiceAddress("http://10.1.2.3:8642", 1, True, "12"))
    assert home.hold() is None and home.address().job == "12"

    home.publish(ServiceAddress("http://127.0.0.1:8642", 1, True, "12"))
    monkeypatch.setattr(time, "sleep", lambda _: os.utime(claim, (0, time.time() + 1)))
    with pytest.raises(StartupError, match=r"on node7 holds .* `srun --jobid=12"):
        home.address()

    os.utime(claim, (0, time.time() - 31))
    with home.hold():
        assert claim.read_text() == socket.gethostname() and home.address() is None
    assert not claim.exists()


@pytest.mark.parametrize(("visible", "gpus"), [(None, 0), ("NoDevFiles", 0), ("2,3", 2)])
def test_a_job_offers_only_what_slurm_gave_it(visible, gpus):
    env = {"SLURM_CPUS_ON_NODE": "3"} | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert given_on_this_node(env) == (3, gpus)


def test_an_allocation_is_used_unless_the_user_says_otherwise():
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n1", "SLURMD_NODENAME": "n1"}
    assert not read_settings(job).slurm.needs_srun
    assert read_settings(job | {"SLURM_JOB_NUM_NODES": "2"}).slurm.needs_srun
    for other in ({"RUNGWAY_SLURM": "false"}, {"RAY_ADDRESS": "head:6379"}):
        assert read_settings(job | other).slurm is None


def execute(url, *statements):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


def test_postgresql_that_cannot_be_used_says_why(postgres):
    name = (url := postgres.new_database()).rpartition("/")[2]
    execute(url, "CREATE USER guest", f"GRANT ALL ON DATABASE {name} TO guest")
    with pytest.raises(StartupError, match="GRANT CREATE ON SCHEMA public"):
        Database(url.replace("rungway@", "guest@"))
    execute(url, "CREATE TABLE alembic_version AS SELECT '0001' AS version_num")
    with pytest.raises(StartupError, match="another program's tables"):
        Database(url)


def test_postgresql_in_sql_ascii_or_with_two_hosts_works(postgres):
    server = (url := postgres.new_database()).rpartition("/")[0]
    execute(url, "CREATE DATABASE plain ENCODING SQL_ASCII TEMPLATE template0")
    for given in (f"{server}/plain", url.replace("@", "@127.0.0.1:1,")):
        database = Database(given)
        assert isinstance(database.deployment, str)
        database.close()
