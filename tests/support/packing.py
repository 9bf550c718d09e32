"""A real worker's loop, packs included, on a real engine. Only HTTP and Ray are left out."""

import json
import tempfile
import threading
import time

import pytest
import torch
from harness import Harness
from local import cache

from rungway.trainers.channel.job_channel import JobChannel
from rungway.trainers.channel.outage_retry import OutageRetry
from rungway.trainers.checkpoints.store import Checkpoints
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.factory import load_runner
from rungway.trainers.kinds.loading import resolve
from rungway.trainers.packs.channel import PackChannel
from rungway.trainers.packs.stack import Stack
from rungway.trainers.process.energy import EnergyShare
from rungway.trainers.process.meter import Meter
from rungway.trainers.process.output import Output


class InProcessWorker:
    """`on_call` sees each request before the engine does."""

    def __init__(self, harness, experiment, folder, checkpoint_seconds=60, on_call=None):
        self.harness, self.experiment, self.on_call = harness, experiment, on_call
        self.id, token, spec = harness.engine.register_worker(experiment)
        self.most_held, self.is_done = 0, False
        launch = {"worker": self.id, "token": token, "spec": spec, "scratch": str(folder)}
        launch |= {"url": "http://127.0.0.1:1", "lease_seconds": 30}
        self.channel = JobChannel(
            launch, harness.storage, OutageRetry(launch), Meter(EnergyShare([], folder))
        )
        self.printed = tempfile.TemporaryFile(buffering=0, mode="a+b")  # noqa: SIM115
        self.channel.client.output = Output(self.printed.fileno(), self.channel.client._redact)
        self.channel.client._retrying_client = self
        checkpoints = Checkpoints(harness.storage, experiment)
        data = cache(folder, experiment=experiment)
        context = Context(
            *(WorkerSpec.of(spec), checkpoints, self.channel, folder, data, checkpoint_seconds),
            profiles=Profiles(harness.storage),
        )
        self.runner = load_runner(context)
        self.packer = resolve(context.spec.trial.recipe_kind.packer)(
            context, self.runner, self.channel
        )

    def call(self, method, route, request):
        if self.is_done:
            threading.Event().wait()  # A channel's thread ends only with its process.
        if self.on_call:
            self.on_call(request)
        self.most_held = max(self.most_held, len(request["updates"]))
        answer = self.harness.engine.sync(self.id, json.loads(json.dumps(request, allow_nan=False)))
        if not (request["updates"] or answer["jobs"]):
            time.sleep(0.002)
        return json.loads(json.dumps(answer))

    def work(self):
        try:
            while job := self.channel.wait_for_job():
                self.packer.take_over(job) or self.runner.run(job)
        finally:
            self.is_done = True
        return self.harness.views.experiment(self.experiment)


SPACE = {"lr": {"type": "float", "low": 0.001, "high": 0.03}, "batch_size": 8}


def choice(*values):
    return {"type": "choice", "values": list(values)}


def recipe(**options):
    own = {"model": "packed_nets:Net", "data": "packed_nets:pictures", "precision": "float64"}
    return {"recipe": own | options}


class Searches:
    """Small searches of a recipe, each on one worker."""

    def __init__(self, folder):
        self.folder = folder
        self.harness = Harness(f"sqlite:///{folder}/rungway.db", folder / "files")

    def create(self, space=None, **changes):
        spec = {"metric": "val_loss", "max_steps": 3, "scheduler": "full", "trial": recipe()}
        spec |= {"limits": {"trials": 6}, "space": SPACE | (space or {}), "pack": 4}
        return self.harness.create(**spec | changes)

    def worker(self, id, **options):
        return InProcessWorker(self.harness, id, self.folder, **options)

    def run(self, space=None, **changes):
        self.latest = self.worker(self.create(space, **changes))
        return self.latest.work()

    def records(self, experiment):
        return self.harness.views.records(experiment["id"], 1000, history=True)["items"]

    def numbers(self, experiment):
        """Each trial's curve, and its weights and its optimizer's state at the end."""
        found = {}
        for record in self.records(experiment):
            own = found[record["number"]] = {e["step"]: e["metrics"] for e in record["history"]}
            if record["state"] == "completed":
                folder = record["checkpoint_url"]
                own["model"] = dict(torch.load(f"{folder}/model.pt", "cpu"))
                own["optimizer"] = torch.load(f"{folder}/optimizer.pt", "cpu")["state"]
        return found

    def assert_as_unpacked(self, space=None, tolerance=1e-10, **changes):
        packed = self.run(space, **changes)
        assert self.latest.most_held > 1, packed["packing"]
        assert_close(self.numbers(packed), self.unpacked(space, **changes), tolerance)
        return packed

    def unpacked(self, space=None, **changes):
        return self.numbers(self.run(space, **changes | {"pack": False}))


def assert_close(one, other, tolerance=1e-10):
    torch.testing.assert_close(one, other, rtol=0, atol=tolerance)


@pytest.fixture(autouse=True)
def patient_packs(monkeypatch):
    """A pack that waits for jobs waits until they come, so that no delay changes its size."""
    exchange = PackChannel.exchange

    def patiently(channel, timeout):
        waiting = threading.Thread(target=exchange, args=[channel, timeout and 60], daemon=True)
        waiting.start()
        # A channel that is over answers no more.
        while waiting.is_alive() and channel._thread.is_alive():
            waiting.join(0.01)

    monkeypatch.setattr(PackChannel, "exchange", patiently)


@pytest.fixture
def searches(tmp_path):
    threads, made = torch.get_num_threads(), Searches(tmp_path)
    torch.set_num_threads(1)
    yield made
    torch.set_num_threads(threads)
    made.harness.close()


@pytest.fixture
def fused(monkeypatch):
    """How many members each fused update had."""
    sizes, train = [], Stack.train

    def counted(stack, *arguments):
        sizes.append(len(stack.members))
        train(stack, *arguments)

    monkeypatch.setattr(Stack, "train", counted)
    return sizes
