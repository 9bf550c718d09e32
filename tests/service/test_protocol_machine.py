"""The store and the worker protocol under crashes, lost answers and repeated calls."""

import contextlib
import tempfile
from pathlib import Path

import pytest
import sqlalchemy as sa
from harness import LEASE, Harness
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from rungway.service.errors import Conflict, Unauthorized

SEATS = st.integers(0, 2)
FAULTS = st.sampled_from(
    [None, None, None, "lost answer", "crash after", "crash before", "rollback"]
)
PBT = {"name": "pbt", "population": 3, "interval": 2, "mutate": "x"}
METHODS = [{"scheduler": s} for s in (PBT, "full", "asha", {"pause": False}, "hyperband")]
METHODS += [{"scheduler": s, "repeats": 2} for s in ("asha", {"pause": False})]


class PowerCut(Exception):
    pass


class Protocol(RuleBasedStateMachine):
    def __init__(self, url):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.harness = Harness(url, Path(self.folder.name))
        self.seats = {}
        self.gone = []
        self.sent = []
        self.acknowledged = {}  # (trial, step): the value that was first acknowledged
        self.saved = {}  # trial: the step of its last acknowledged checkpoint
        self.id = None

    @initialize(method=st.sampled_from(METHODS))
    def create(self, method):
        self.most_trials = 20 if method["scheduler"] == PBT else 8
        limits = {"steps": 50, "retries": 99} | (
            {} if method["scheduler"] == PBT else {"trials": 8}
        )
        self.id = self.harness.create(**method, limits=limits)

    @contextlib.contextmanager
    def failing_commit(self):
        def cut(connection):
            connection.connection.driver_connection.rollback()
            raise PowerCut

        sa.event.listen(self.harness.database.writer, "commit", cut)
        with contextlib.suppress(PowerCut):
            yield
        sa.event.remove(self.harness.database.writer, "commit", cut)

    def deliver(self, worker, request, fault):
        if fault in ("crash before", "rollback"):
            with self.failing_commit():
                self.harness.engine.sync(worker.id, request)
        first = None
        if fault in ("lost answer", "crash after"):
            first = self.harness.engine.sync(worker.id, request)
        if fault in ("crash before", "crash after"):
            self.harness.restart()
        answer = worker.send(request)
        assert first is None or answer["jobs"] == first["jobs"]
        self.sent.append((worker.id, request))
        for update in request["updates"]:
            for report in update["reports"]:
                key = (update["trial"], report["step"])
                self.acknowledged.setdefault(key, report["metrics"]["loss"])
                if "checkpoint" in report:
                    self.saved[update["trial"]] = report["step"]
        for job in answer["jobs"]:
            if job["inherited"]:
                self.saved.setdefault(job["trial"], job["start_step"])
            assert job["start_step"] == self.saved.get(job["trial"], 0), "saved work is redone"

    @rule(seat=SEATS, steps=st.integers(1, 9), save=st.booleans(), fault=FAULTS)
    def work(self, seat, steps, save, fault):
        if seat not in self.seats:
            # Each worker gets other numbers, as on a GPU, so an overwritten result would show.
            noise = len(self.gone) / 1000 + seat / 10_000
            self.seats[seat] = self.harness.worker(self.id, lambda p, s: p["x"] + 1 / s + noise)
        worker = self.seats[seat]
        if worker.job is None:
            request = worker.request(wanted=1)
        elif worker.step + steps >= worker.job["stop_step"]:
            request = worker.last_request()
        else:
            request = worker.request(worker.reports(worker.step + steps, save))
        self.deliver(worker, request, fault)

    @rule(seat=SEATS)
    def kill(self, seat):
        if worker := self.seats.pop(seat, None):
            self.harness.engine.remove_worker(worker.id, "was killed", blame=True)
            self.gone.append(worker)

    @rule(seat=SEATS)
    def freeze_past_the_lease(self, seat):
        frozen = self.seats.pop(seat, None)
        for _ in range(2):
            for worker in self.seats.values():
                worker.call()
            self.harness.engine.tick(0.6 * LEASE)
        if frozen:
            self.gone.append(frozen)

    @precondition(lambda self: self.gone)
    @rule(data=st.data())
    def wake_a_stale_worker(self, data):
        worker = data.draw(st.sampled_from(self.gone))
        with pytest.raises(Unauthorized):
            worker.call([{"step": 9, "metrics": {"loss": -1}}], {"outcome": "completed"}, wanted=1)

    @precondition(lambda self: self.sent)
    @rule(data=st.data())
    def replay_an_old_call(self, data):
        worker, request = data.draw(st.sampled_from(self.sent))
        with contextlib.suppress(Conflict, Unauthorized):
            self.harness.engine.sync(worker, request)
        for seated in self.seats.values():
            if seated.id == worker:
                seated.call()  # Its next heartbeat.

    @rule(action=st.sampled_from(["pause", "resume", "resume", "resume"]))
    def command(self, action):
        with contextlib.suppress(Conflict):
            self.harness.engine.command(self.id, action)

    @invariant()
    def the_store_holds_exactly_what_was_acknowledged(self):
        trials = self.harness.trials(self.id)
        stored = {
            (trial["number"], step): metrics["loss"]
            for trial in trials
            for step, metrics in self.harness.metrics(self.id, trial["number"]).items()
        }
        assert stored == self.acknowledged
        assert len(trials) <= self.most_trials and len(stored) <= 50

    @invariant()
    def each_running_trial_has_one_live_owner(self):
        owned = sorted(worker.job["trial"] for worker in self.seats.values() if worker.job)
        assert owned == [
            t["number"] for t in self.harness.trials(self.id) if t["state"] == "running"
        ]

    @invariant()
    def every_named_checkpoint_exists(self):
        for number, step in self.saved.items():
            trial = self.harness.views.trial(f"{self.id}-{number}")
            assert Path(trial["checkpoint_url"], "weights").read_text() == str(step)

    def teardown(self):
        try:
            if self.id:
                for seat in list(self.seats):
                    self.kill(seat)
                self.command("resume")
                ended = self.harness.finish(self.id)
                assert ended["state"] == "finished" and ended["counts"]["completed"]
                assert ended["counts"]["completed"] + ended["counts"]["stopped"] == ended["trials"]
                self.harness.engine.delete(self.id)
        finally:
            self.harness.close()
            self.folder.cleanup()


def test_nothing_is_lost_doubled_or_stuck(database_url):
    run_state_machine_as_test(
        lambda: Protocol(database_url),
        settings=settings(
            max_examples=30,
            stateful_step_count=50,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
