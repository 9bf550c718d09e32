"""The compose files: what they declare, and their own commands run as a small cluster."""

import contextlib
import json
import shutil
import subprocess

import httpx
import pytest
from audit import audit
from chaos import Chaos
from live import eventually
from manifests import ray_groups
from postgres import need
from stack import PATH, ROOT, Stack, compose_config, lacking, make_secrets

pytestmark = pytest.mark.timeout(1000)


@pytest.fixture
def secrets(tmp_path):
    need(shutil.which("docker-compose", path=PATH), "docker-compose (`make tools`)")
    return make_secrets(tmp_path)


@pytest.fixture
def machine():
    need(not lacking(), lacking())


def test_every_secret_is_generated_and_required(secrets):
    lines = secrets.read_text().split()
    assert len({line.partition("=")[2] for line in lines}) == 4 and min(map(len, lines)) > 48
    assert secrets.stat().st_mode & 0o077 == 0
    for left_out in lines:
        secrets.write_text("\n".join(line for line in lines if line != left_out))
        with pytest.raises(ValueError, match=left_out.partition("=")[0]):
            compose_config(secrets)
    assert make_secrets(secrets.parent).read_text().split()[:-1] == lines[:-1]
    assert compose_config(secrets)


def test_each_container_is_checked_and_restarted_and_only_the_service_is_published(secrets):
    services = compose_config(secrets, "docker-compose.gpu.yml")["services"]
    assert services.keys() == {"postgres", "storage", "ray", "worker", "service"}
    assert "\nUSER rungway\n" in (ROOT / "Dockerfile").read_text()
    for service in services.values():
        assert service["healthcheck"]["test"] and service["restart"] == "unless-stopped"
        assert "build" in service or service["user"] == "postgres"
    published = [(n, port["host_ip"]) for n, s in services.items() for port in s.get("ports", [])]
    assert published == [("service", "127.0.0.1")]
    (device,) = services["worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert device["capabilities"] == ["gpu"] and int(services["worker"]["shm_size"]) == 16 * 2**30
    assert [n for n in services["worker"]["environment"] if "RUNGWAY" in n] == ["RUNGWAY_S3_BUCKET"]


@pytest.mark.parametrize("index", ["", "http://127.0.0.1/whl/cu126"])
def test_the_image_installs_the_chosen_build_of_torch(secrets, index):
    secrets.write_text(secrets.read_text() + f"TORCH_INDEX_URL={index}\n" * bool(index))
    services = compose_config(secrets)["services"].values()
    builds = [service["build"]["args"] for service in services if "build" in service]
    assert builds == [{"TORCH_INDEX_URL": index}] * 4

    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    install = lines[lines.index("ARG TORCH_INDEX_URL=") + 1].replace("RUN pip", "echo")
    arguments = subprocess.check_output(["sh", "-c", install], env=builds[0], text=True).split()
    assert arguments[4:] == ["--index-url", index] * bool(index) + ["torch"]


def test_the_stack_serves_a_search_from_post_to_checkpoint(machine, tmp_path):
    # Nothing listens at this proxy, so any call that went through it would fail.
    proxy = {"environment": dict.fromkeys(("http_proxy", "HTTP_PROXY"), "http://127.0.0.1:9")}
    proxied = {"services": dict.fromkeys(("storage", "ray", "worker", "service"), proxy)}
    with contextlib.closing(Stack(proxied, WORKER_CPUS="1")) as stack:
        for name, group in zip(("ray", "worker1"), ray_groups(), strict=True):
            probe = group["template"]["spec"]["containers"][0]["readinessProbe"]["exec"]["command"]
            assert stack.containers[name].execute(*probe).returncode == 0
        assert stack.containers["storage"].execute(*probe).returncode != 0

        # As after an upgrade from a stack that kept its files in a folder.
        service, old = stack.containers["service"], ROOT / "tests/migrations/stored/0001"
        shutil.copytree(old / "files", stack.folder / "files", dirs_exist_ok=True)
        service.kill()
        eventually(lambda: service.log.read_text().count("is serving at") == 2)
        (weights,) = (old / "files").glob("checkpoints/*/trial0*/model.pt")
        path = weights.relative_to(old / "files")
        read = "from rungway.common.storage import open_storage as storage; "
        read += f"print(storage('s3://rungway').read('{path}').hex())"
        assert service.execute("python", "-c", read).stdout.strip() == weights.read_bytes().hex()

        spec = (ROOT / "examples/digits/spec.yaml").read_text().replace("trials: 81", "trials: 9")
        id = stack.api.post("/experiments", content=spec).raise_for_status().json()["id"]
        assert stack.ended(id)["state"] == "finished"
        assert stack.leaders(id)[0]["value"] > 0.8
        stack.cli("checkpoint", id, "-o", tmp_path / "best")
        assert (tmp_path / "best/model.pt").stat().st_size > 1000
        storage = f"http://{stack.containers['storage'].address}:8333/rungway"
        assert httpx.get(storage, trust_env=False).status_code == 403
        assert not service.execute("rungway", "backup", "/tmp/saved").returncode
        assert len(list(service.disk.glob("tmp/saved/files/checkpoints/*/*/model.pt"))) == 9
        logged = [json.loads(line) for line in service.log.read_text().splitlines() if "{" in line]
        assert any((e.get("experiment"), e.get("state")) == (id, "finished") for e in logged)


def test_no_fault_loses_work(machine):
    with contextlib.closing(Chaos(seed=1)) as chaos:
        stack = chaos.stack
        long = {"scheduler": "full", "max_steps": 10_000, "limits": {"trials": 7}}
        id = chaos.submit("asha", **long, env={"SEARCH": "long"})

        def runs():
            return {entry["run"] for entry in chaos.ledger()}

        def steps():
            with contextlib.suppress(httpx.HTTPError):  # A killed service takes a moment to die.
                return stack.experiment(id)["steps"]
            return 0

        def trains_on():
            before = eventually(steps)
            eventually(lambda: steps() > before + 40)

        # A node joins for the trial that did not fit, and the autoscaler was told of all seven.
        eventually(lambda: len(runs()) == 6)
        asked = "{'CPU': 1.0}: 7 from request_resources"
        eventually(lambda: asked in stack.containers["ray"].execute("ray", "status").stdout)
        newcomer = stack.add("worker")
        newcomer.start()
        eventually(lambda: len(runs()) == 7)
        for fault in (chaos.kill_service, chaos.freeze_service):
            fault()
            trains_on()
            assert len(eventually(stack.ready)) == 1
            assert len(runs()) == 7, "a trial was started again"
        eventually(lambda: stack.cli("cluster").count(f"{id}-") == 7)
        stack.cli("cancel", id)
        stack.api.delete(f"/experiments/{id}").raise_for_status()
        chaos.experiments.popitem()
        newcomer.stop()

        for fault in (
            *("kill_worker", "kill_in_checkpoint", "freeze_worker"),
            *("restart_postgres", "kill_node", "cut_node"),
        ):
            chaos.strike(fault)
        breaches, tally = audit(chaos)
        assert breaches == []
        assert tally["attempts lost"] >= 3 and tally["most steps lost"] > 0
