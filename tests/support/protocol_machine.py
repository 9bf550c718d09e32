"""A state machine that drives the engine with workers, crashes, lost answers and repeated calls."""

import contextlib
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import sqlalchemy as sa
from harness import LEASE, FakeWorker, Harness
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
)

from rungway.common.storage import checkpoint_key
from rungway.service.errors import Conflict, Unauthorized

INDEXES = st.integers(0, 2)
FAULTS = st.sampled_from(
    [None, None, None, "lost answer", "crash after", "crash before", "rollback"]
)
X = {"type": "float", "low": 0, "high": 1}
PBT = {"name": "pbt", "population": 3, "interval": 2, "mutate": "x"}
LEAGUE = PBT | {"name": "league", "snapshots": 4}
METHODS = [{"scheduler": s} for s in (PBT, "full", "asha", {"pause": False}, "hyperband")]
METHODS += [{"scheduler": s, "repeats": 2} for s in ("asha", {"pause": False})]
PACK_QUOTA = 3
PACKED_PBT = PBT | {"population": 5, "mutate": "lr"}
PACKED = {
    "trial": {"recipe": {"model": "mlp", "data": "digits"}},
    "metric": "val_loss",
    "space": {"lr": X | {"low": 0.01}},
    "pack": PACK_QUOTA,
}
APPLIED = {"space": {"x": X, "ranks": {"type": "int", "low": 1, "high": 2}}, "apply": "ranks"}
ELASTIC = {"resources": {"ranks": {"min": 1, "max": 4}}}


@dataclass(frozen=True)
class Scenario:
    specs: list
    must_reach: set
    capacity: int = 1  # how many jobs a worker asks to hold
    trials: int = 8
    examples: int = 15


SCENARIOS = {
    "single": Scenario(METHODS, {"job", "job resumed", "job lost"}, examples=30),
    "batches": Scenario(
        [method for method in METHODS if method["scheduler"] != {"pause": False}],
        {"several jobs in one answer", "several jobs lost", "job resumed"},
        capacity=4,
    ),
    "packs": Scenario(
        [PACKED | method for method in [*METHODS[2:], {"scheduler": PACKED_PBT}]],
        {"several jobs in one answer", "several jobs lost", "pack refilled", "job resumed"},
        capacity=5,
        trials=20,
    ),
    "apply": Scenario(
        [APPLIED | method for method in METHODS],
        {"job on 1 ranks", "job on 2 ranks", "job resumed", "job lost"},
        capacity=2,
    ),
    "ranks": Scenario(
        [ELASTIC | {"scheduler": s} for s in ("full", "asha", PBT)],
        {"job on 4 ranks", "resumed on other ranks", "failure on extra ranks"},
    ),
    "league": Scenario(
        [{"scheduler": LEAGUE, "metric": None}],
        {"match", "match played again", "job with opponents lost", "job resumed"},
    ),
    "steering": Scenario(
        [*METHODS, {"scheduler": LEAGUE, "metric": None}, {"finals": 3}],
        {"retried", "stopped while running", "added", "cloned", "trained longer", "trained anew"},
        capacity=2,
        examples=20,
    ),
}


class PowerCut(Exception):
    pass


class MultiJobWorker(FakeWorker):
    """Holds several jobs. A pack trains them all at once, and any other worker the first."""

    def __init__(self, harness, experiment, noise, capacity, is_pack, **options):
        def curve(params, step):
            loss = params.get("x", params.get("lr")) + 1 / step + noise
            return {"loss": loss, "val_loss": loss}

        super().__init__(harness, experiment, curve, **options)
        self.capacity, self.is_pack = capacity, is_pack
        self.ranks = self.spec["resources"]["ranks"]
        self.jobs, self.steps = {}, {}
        self.wins = 1 + round(noise * 10_000)

    def next_request(self, steps=0, save=False, ending=None):
        """Train `steps` further, or end every job with `ending`. With neither, a heartbeat."""
        updates = []
        for position, (trial, job) in enumerate(self.jobs.items()):
            update = {"trial": trial, "attempt": job["attempt"], "reports": [], "output": ""}
            if ending:
                update["ending"] = ending
            elif steps > 2 * position and (self.is_pack or position == 0):
                # The members of a pack differ in speed, so that some end before others.
                update |= self._train(job, steps - 2 * position, save)
            updates.append(update)
        staying = sum("ending" not in update for update in updates)
        asks = steps and (self.is_pack or not staying)
        self.sequence += 1
        request = {"sequence": self.sequence, "updates": updates}
        request["wanted"] = self.capacity - staying if asks else 0
        return request | ({"is_pack": True} if self.is_pack else {})

    def _train(self, job, steps, save):
        self.job, self.step = job, self.steps[job["trial"]]
        upto = self.steps[job["trial"]] = min(self.step + steps, job["stop_step"])
        reports = self.reports(upto, save or upto == job["stop_step"])
        for report in reports if job.get("opponents") else ():
            report["matches"] = [
                {"opponent": each["trial"], "opponent_step": each["step"]}
                | {"wins": self.wins, "draws": 0, "losses": 5}
                for each in job["opponents"]
            ]
        if upto < job["stop_step"]:
            return {"reports": reports}
        outcome = "completed" if upto == self.spec["max_steps"] else "reached"
        return {"reports": reports, "ending": {"outcome": outcome}}

    def send(self, request):
        answer = self.harness.engine.sync(self.id, request)
        for update in request["updates"]:
            if "ending" in update:
                del self.jobs[update["trial"]]
        for job in answer["jobs"]:
            assert job["trial"] not in self.jobs, "it was given a job that it holds"
            self.jobs[job["trial"]], self.steps[job["trial"]] = job, job["start_step"]
        return answer

    def heartbeat(self):
        self.send(self.next_request())


class Protocol(RuleBasedStateMachine):
    most_steps = 50

    def __init__(self, url, name, reached):
        super().__init__()
        self.name, self.scenario, self.reached = name, SCENARIOS[name], reached
        self.folder = tempfile.TemporaryDirectory()
        self.harness = Harness(url, Path(self.folder.name))
        self.workers = {}
        self.gone = []
        self.sent = []
        self.acknowledged = {}  # (trial, step): the value that was first acknowledged
        self.matches = []  # for each step as it was first acknowledged: (trial, step), its matches
        self.saved = {}  # trial: the step of its last acknowledged checkpoint
        self.joined_at = {}  # a league's newcomer: the step at which it joined
        self.last_ranks = {}  # trial: the world size of its latest job
        self.failed_ranks = None  # the world size that the engine knows a trial to fail on
        self.id = None

    @initialize(data=st.data())
    def create(self, data):
        changes = data.draw(st.sampled_from(self.scenario.specs))
        is_population = "population" in changes.get("scheduler", {})
        self.most_trials = 20 if is_population else self.scenario.trials
        limits = {"steps": self.most_steps, "retries": 99} | (
            {} if is_population else {"trials": self.most_trials}
        )
        self.id = self.harness.create(**changes, limits=limits)

    @contextlib.contextmanager
    def failing_commit(self):
        def cut(connection):
            connection.connection.driver_connection.rollback()
            raise PowerCut

        sa.event.listen(self.harness.database.writer, "commit", cut)
        try:
            with contextlib.suppress(PowerCut):
                yield
        finally:
            sa.event.remove(self.harness.database.writer, "commit", cut)

    def deliver(self, worker, request, fault=None):
        if fault in ("crash before", "rollback"):
            with self.failing_commit():
                self.harness.engine.sync(worker.id, request)
        first = None
        if fault in ("lost answer", "crash after"):
            first = self.harness.engine.sync(worker.id, request)
        if fault in ("crash before", "crash after"):
            self.harness.restart()
        if fault not in (None, "lost answer"):
            self.failed_ranks = None  # The engine keeps that only in memory.
        answer = worker.send(request)
        # A call that changed nothing is answered afresh, and a restart lifts the limits that
        # crashes had put on packs and ranks.
        has_news = any(update["reports"] or "ending" in update for update in request["updates"])
        may_differ = fault == "crash after" and self.name in ("packs", "ranks") and not has_news
        if first and (first["jobs"] or not may_differ):
            assert answer["jobs"] == first["jobs"]
        self.sent.append((worker.id, request))
        for update in request["updates"]:
            for report in update["reports"]:
                self.acknowledge(worker, update["trial"], report)
        for job in answer["jobs"]:
            self.check_job(worker, job)
        if len(answer["jobs"]) > 1:
            self.reached.add("several jobs in one answer")
            assert worker.is_pack or len(self.workers) > 1, "a lone worker got a batch"
        if 0 < len(answer["jobs"]) < len(worker.jobs):
            self.reached.add("pack refilled")

    def acknowledge(self, worker, trial, report):
        key = (trial, report["step"])
        if key not in self.acknowledged and "matches" in report:
            self.matches.append((key, report["matches"]))
            self.reached.add("match")
        elif "matches" in report:
            self.reached.add("match played again")
        self.acknowledged.setdefault(key, report["metrics"]["loss"])
        if "checkpoint" in report:
            self.saved[trial] = report["step"]

    def check_job(self, worker, job):
        trial = job["trial"]
        if job["inherited"]:
            self.saved.setdefault(trial, job["start_step"])
        elif worker.spec["scheduler"]["name"] == "league" and trial not in self.saved:
            self.joined_at.setdefault(trial, job["start_step"])
        expected = self.saved.get(trial, self.joined_at.get(trial, 0))
        assert job["start_step"] == expected, "saved work is redone"
        assert job["params"].get("ranks", worker.ranks) == worker.ranks, "it has another setting"
        assert not self.failed_ranks or worker.ranks < self.failed_ranks, "those ranks have failed"
        self.reached |= {"job", f"job on {worker.ranks} ranks"}
        if job["attempt"] > 1 and job["start_step"]:
            self.reached.add("job resumed")
            if self.last_ranks.get(trial, worker.ranks) != worker.ranks:
                self.reached.add("resumed on other ranks")
        self.last_ranks[trial] = worker.ranks

    def worker_at(self, index, ranks=None):
        if index not in self.workers:
            options = {}
            if self.name == "apply":
                options = {"setting": {"ranks": 1 + index % 2}}
            elif self.name == "ranks":
                options = {"ranks": ranks or 2**index}
            # Each worker gets other numbers, as on a GPU, so an overwritten result would show.
            noise = len(self.gone) / 1000 + index / 10_000
            self.workers[index] = MultiJobWorker(
                self.harness,
                self.id,
                noise,
                self.scenario.capacity,
                self.name == "packs",
                **options,
            )
        return self.workers[index]

    def note_gone(self, worker):
        self.gone.append(worker)
        if worker.jobs:
            self.reached.add("job lost")
        if len(worker.jobs) > 1:
            self.reached.add("several jobs lost")
        if any(job.get("opponents") for job in worker.jobs.values()):
            self.reached.add("job with opponents lost")

    @rule(index=INDEXES, steps=st.integers(1, 9), save=st.booleans(), fault=FAULTS)
    def work(self, index, steps, save, fault):
        worker = self.worker_at(index)
        self.deliver(worker, worker.next_request(steps, save), fault)

    @precondition(lambda self: self.name != "single")
    @rule(steps=st.integers(1, 9), save=st.booleans(), fault=FAULTS)
    def all_work(self, steps, save, fault):
        """Move the search on faster, as batches need company and opponents need a first round."""
        for index in range(3):
            self.worker_at(index)
        for index in (0, 1, 2, 0, 1, 2):
            self.work(index, steps, save, fault if index == 1 else None)

    @precondition(lambda self: self.workers)
    @rule(data=st.data(), fault=FAULTS)
    def give_jobs_back(self, data, fault):
        worker = self.workers[data.draw(st.sampled_from(sorted(self.workers)))]
        self.deliver(worker, worker.next_request(ending={"outcome": "interrupted"}), fault)

    @precondition(lambda self: self.name == "league")
    @rule(index=INDEXES, fault=FAULTS)
    def play_an_unsaved_step_again(self, index, fault):
        self.all_work(2, True, None)
        self.work(index, 1, False, None)
        self.kill(index)
        for _ in range(2):
            self.work(index, 1, False, fault)

    @precondition(lambda self: self.name == "ranks")
    @rule(index=INDEXES, ranks=st.sampled_from([1, 2, 4]), fault=FAULTS)
    def change_ranks(self, index, ranks, fault):
        for _ in range(2):
            self.work(index, 1, True, None)
        worker = self.workers[index]
        self.deliver(worker, worker.next_request(ending={"outcome": "interrupted"}), fault)
        self.harness.engine.remove_worker(worker.id, "has left", blame=False)
        self.note_gone(self.workers.pop(index))
        self.worker_at(index, ranks)
        self.work(index, 1, False, fault)

    @precondition(lambda self: self.name == "ranks")
    @rule(index=INDEXES, fault=FAULTS)
    def fail_on_extra_ranks(self, index, fault):
        """The trial is not to blame, so `teardown` must still find no failed trial."""
        self.work(index, 1, False, None)
        if (worker := self.workers[index]).ranks > 1 and worker.jobs:
            self.failed_ranks = min(worker.ranks, self.failed_ranks or worker.ranks)
            self.deliver(worker, worker.next_request(ending={"outcome": "failed"}), fault)
            self.reached.add("failure on extra ranks")

    @rule(index=INDEXES)
    def kill(self, index):
        if worker := self.workers.pop(index, None):
            self.harness.engine.remove_worker(worker.id, "was killed", blame=True)
            self.note_gone(worker)

    @rule(index=INDEXES)
    def freeze_past_the_lease(self, index):
        frozen = self.workers.pop(index, None)
        for _ in range(2):
            for worker in self.workers.values():
                worker.heartbeat()
                for rank in range(1, worker.ranks):
                    self.harness.engine.workers.require(worker.id).renew_lease(rank)
            self.harness.engine.tick(0.6 * LEASE)
        if frozen:
            self.note_gone(frozen)

    @precondition(lambda self: self.gone)
    @rule(data=st.data())
    def wake_a_stale_worker(self, data):
        worker = data.draw(st.sampled_from(self.gone))
        request = worker.next_request(ending={"outcome": "completed"}) | {"wanted": 1}
        for update in request["updates"]:
            update["reports"] = [{"step": 9, "metrics": {"loss": -1}}]
        with pytest.raises(Unauthorized):
            worker.send(request)

    @precondition(lambda self: self.sent)
    @rule(data=st.data())
    def replay_an_old_call(self, data):
        id, request = data.draw(st.sampled_from(self.sent))
        with contextlib.suppress(Conflict, Unauthorized):
            self.harness.engine.sync(id, request)
        for worker in self.workers.values():
            if worker.id == id:
                worker.heartbeat()

    @rule(action=st.sampled_from(["pause", "resume", "resume", "resume"]))
    def command(self, action):
        self.failed_ranks = None  # A paused experiment with no workers leaves the engine's memory.
        with contextlib.suppress(Conflict):
            self.harness.engine.command(self.id, action)

    @invariant()
    def the_store_holds_exactly_what_was_acknowledged(self):
        trials = self.harness.views.records(self.id, 1000, history=True)["items"]
        stored = {
            (trial["number"], report["step"]): report["metrics"]["loss"]
            for trial in trials
            for report in trial["history"]
        }
        assert stored == self.acknowledged
        assert len(trials) <= self.most_trials and len(stored) <= self.most_steps
        # These share the one reading, which takes most of a step's time.
        self.each_running_trial_has_one_live_owner(trials)
        self.every_named_checkpoint_exists(trials)

    @invariant()
    def each_match_is_stored_once(self):
        _, events = self.harness.views.events(self.id, 0, 1000)
        played = [row.data for row in events if row.kind == "played"]
        assert [((each["trial"], each["step"]), each["matches"]) for each in played] == self.matches

    def each_running_trial_has_one_live_owner(self, trials):
        owned = sorted(trial for worker in self.workers.values() for trial in worker.jobs)
        assert owned == [trial["number"] for trial in trials if trial["state"] == "running"]

    @invariant()
    def no_worker_holds_more_than_it_may(self):
        most = {"packs": PACK_QUOTA, "apply": 1}.get(self.name, self.scenario.capacity)
        assert all(len(worker.jobs) <= most for worker in self.workers.values())

    def every_named_checkpoint_exists(self, trials):
        for number, step in self.saved.items():
            assert Path(trials[number]["checkpoint_url"], "weights").read_text() == str(step)
        jobs = [job for worker in self.workers.values() for job in worker.jobs.values()]
        for opponent in (each for job in jobs for each in job.get("opponents", ())):
            with self.harness.storage.reading(
                checkpoint_key(self.id, opponent["checkpoint"])
            ) as at:
                assert (at / "weights").read_text() == str(opponent["step"])

    def finish(self):
        """Run the search to its end on new workers: one, or one for each setting."""
        indexes = [0, 1] if self.name == "apply" else [0]
        for _ in range(1000):
            if (experiment := self.harness.views.experiment(self.id))["state"] != "running":
                return experiment
            for index in indexes:
                self.work(index, 9, True, None)
            if not any(worker.jobs for worker in self.workers.values()):
                time.sleep(0.002)  # The sampler is still at work.
        pytest.fail("the search is stuck")

    def check_the_end(self, ended):
        assert ended["state"] == "finished" and ended["counts"]["completed"]
        assert ended["counts"]["completed"] + ended["counts"]["stopped"] == ended["trials"]

    def teardown(self):
        try:
            if self.id:
                for index in list(self.workers):
                    self.kill(index)
                self.command("resume")
                self.reached = set()  # What follows meets no faults, so it does not count.
                ended = self.finish()
                self.check_the_end(ended)
                self.harness.engine.delete(self.id)
        finally:
            self.harness.close()
            self.folder.cleanup()
