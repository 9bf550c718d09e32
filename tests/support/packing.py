"""A real worker's loop, packs included, on a real engine. Only HTTP and Ray are left out."""

import json
import tempfile
import threading
import time

from local import cache

from rungway.trainers.checkpoints import Checkpoints
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.factory import load_runner
from rungway.trainers.packs.packer import Packer
from rungway.trainers.worker.link import Link
from rungway.trainers.worker.output import Output
from rungway.trainers.worker.patience import Patience


class InProcessWorker:
    """`on_call` sees each request before the engine does."""

    def __init__(self, harness, experiment, folder, checkpoint_seconds=60, on_call=None):
        self.harness, self.experiment, self.on_call = harness, experiment, on_call
        self.id, token, spec = harness.engine.enlist(experiment)
        self.most_held, self.is_done = 0, False
        launch = {"worker": self.id, "token": token, "spec": spec, "scratch": str(folder)}
        launch |= {"url": "http://127.0.0.1:1", "lease_seconds": 30}
        self.link = Link(launch, harness.storage, Patience(launch))
        self.printed = tempfile.TemporaryFile(buffering=0, mode="a+b")  # noqa: SIM115
        self.link.caller.output = Output(self.printed.fileno(), self.link.caller._redact)
        self.link.caller._line = self
        checkpoints = Checkpoints(harness.storage, experiment)
        data = cache(folder, experiment=experiment)
        context = Context(spec, checkpoints, self.link, folder, data, checkpoint_seconds)
        self.runner = load_runner(context)
        self.packer = Packer(context, self.runner, self.link)

    def call(self, method, route, request):
        if self.is_done:
            threading.Event().wait()  # A link's thread ends only with its process.
        if self.on_call:
            self.on_call(request)
        self.most_held = max(self.most_held, len(request["updates"]))
        answer = self.harness.engine.sync(self.id, json.loads(json.dumps(request, allow_nan=False)))
        if not (request["updates"] or answer["jobs"]):
            time.sleep(0.002)
        return json.loads(json.dumps(answer))

    def work(self):
        try:
            while job := self.link.wait_for_job():
                self.packer.take_over(job) or self.runner.run(job)
        finally:
            self.is_done = True
        return self.harness.views.experiment(self.experiment)
