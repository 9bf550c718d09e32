"""The real engine and store, with workers that speak the protocol and only pretend to train."""

import time

from specs import curve, spec

from rungway.common.storage import checkpoint_key, checkpoint_prefix, open_storage
from rungway.service.engine.engine import Engine
from rungway.service.store.database import Database
from rungway.service.store.views import Views
from rungway.wire import ENDED, to_value

LEASE = 30


class Harness:
    def __init__(self, url, folder):
        self.url = url
        self.storage = open_storage(str(folder))
        self.open()

    def open(self):
        self.database = Database(self.url)
        self.engine = Engine(self.database, self.storage, LEASE)
        self.views = Views(self.database, self.storage)
        self.engine.activate_all()

    def close(self):
        self.engine.close()
        self.database.close()

    def restart(self):
        """Forget all that is in memory. It also waits for pending deletions."""
        self.close()
        self.open()

    def create(self, **changes):
        return self.engine.create(spec(**changes))

    def worker(self, experiment, curve=curve, ranks=None, setting=None):
        return FakeWorker(self, experiment, curve, ranks, setting)

    def finish(self, experiment, curve=curve):
        worker = self.worker(experiment, curve)
        while self.views.experiment(experiment)["state"] not in ENDED:
            if worker.job or worker.ask():
                worker.train()
            else:
                time.sleep(0.002)  # The sampler is still at work.
        return self.views.experiment(experiment)

    def trials(self, experiment):
        return self.views.trials(experiment, 1000)["items"]

    def leaders(self, experiment, **how):
        return self.views.leaderboard(experiment, 1000, **how)["items"]

    def metrics(self, experiment, number):
        items = self.views.metrics(f"{experiment}-{number}", 1000)["items"]
        return {item["step"]: item["metrics"] for item in items}

    def checkpoints(self, experiment):
        return set(self.storage.names(checkpoint_key(experiment)))


class FakeWorker:
    def __init__(self, harness, experiment, curve, ranks=None, setting=None):
        self.harness = harness
        self.experiment = experiment
        self.curve = curve
        self.id, self.token, self.spec = harness.engine.register_worker(
            experiment, ranks=ranks, setting=setting
        )
        self.sequence = 0
        self.job = None
        self.step = 0

    def request(self, reports=(), ending=None, output="", wanted=0):
        self.sequence += 1
        updates = []
        if self.job:
            owner = {"trial": self.job["trial"], "attempt": self.job["attempt"]}
            updates = [owner | {"reports": list(reports), "output": output}]
            if ending:
                updates[0]["ending"] = ending
        return {"sequence": self.sequence, "updates": updates, "wanted": wanted}

    def send(self, request):
        answer = self.harness.engine.sync(self.id, request)
        if not request["updates"] or "ending" in request["updates"][0]:
            self.job = next(iter(answer["jobs"]), None)
            self.step = self.job["start_step"] if self.job else 0
        return answer

    def call(self, *arguments, **options):
        return self.send(self.request(*arguments, **options))

    def ask(self):
        self.call(wanted=1)
        return self.job

    def reports(self, upto, save=False):
        job = self.job
        made = [
            {"step": step, "metrics": self._metrics(step)}
            for step in range(self.step + 1, upto + 1)
        ]
        self.step = upto
        if save:
            name = f"{checkpoint_prefix(job['trial'], job['attempt'])}step{upto}"
            with self.harness.storage.writing(checkpoint_key(self.experiment, name)) as folder:
                (folder / "weights").write_text(str(upto))
                (folder / "optimizer").write_bytes(bytes(100 - len(str(upto))))
            made[-1]["checkpoint"] = {"name": name, "size": 100}
        return made

    def _metrics(self, step):
        found = self.curve(self.job["params"], step)
        named = found if isinstance(found, dict) else {"loss": found}
        return {name: to_value(value) for name, value in named.items()}

    def last_request(self, save=True, wanted=1):
        stop = self.job["stop_step"]
        outcome = "completed" if stop == self.spec["max_steps"] else "reached"
        return self.request(self.reports(stop, save), {"outcome": outcome}, wanted=wanted)

    def train(self, save=True, wanted=1):
        return self.send(self.last_request(save, wanted))
