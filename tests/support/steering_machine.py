"""The protocol's state machine, with a user who steers the search while its workers train."""

import contextlib
import hashlib

from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule
from protocol_machine import FAULTS, INDEXES, Protocol

from rungway.common.storage import code_key
from rungway.service.errors import Conflict, Unauthorized

NUMBERS = st.integers(0, 30)


class Steered(Protocol):
    most_steps = 2000

    def __init__(self, url, name, reached):
        super().__init__(url, name, reached)
        self.max_steps, self.version, self.failures = 9, 1, 0
        self.versions = {}  # trial: the version of the code that last reported for it
        self.starts = {}  # trial: the first step of its latest job
        self.stopped = {}  # trial: the step at which the user stopped it

    def ask(self, action, fault):
        """Carry a user's request out. After a fault the user sends it again."""
        with contextlib.suppress(Conflict):
            if fault in ("crash before", "rollback"):
                with self.failing_commit():
                    action()
            elif fault:
                action()
            if fault in ("crash before", "crash after"):
                self.harness.restart()
            return action()

    def steer(self, fault, method, *arguments):
        def action():
            return self.harness.engine.steer(self.id, lambda it: getattr(it, method)(*arguments))

        return self.ask(action, fault)

    def trial_at(self, index, *states):
        trials = [t for t in self.harness.trials(self.id) if not states or t["state"] in states]
        return trials[index % len(trials)] if trials else None

    def worker_at(self, index, ranks=None):
        """Replace an idle worker whose code or length is out of date, as the allocator does."""
        if (worker := self.workers.get(index)) and not worker.jobs and not self.is_current(worker):
            self.kill(index)
        return super().worker_at(index, ranks)

    def is_current(self, worker):
        known = worker.spec.get("code_version", 1), worker.spec["max_steps"]
        return known == (self.version, self.max_steps)

    def deliver(self, worker, request, fault=None):
        held = {(job["trial"], job["attempt"]) for job in worker.jobs.values()}
        super().deliver(worker, request, fault)
        now = {(job["trial"], job["attempt"]) for job in worker.jobs.values()}
        assert now <= held or self.is_current(worker), "an outdated worker got a job"

    def check_job(self, worker, job):
        super().check_job(worker, job)
        assert job["trial"] not in self.stopped
        self.starts[job["trial"]] = job["start_step"]
        if job["start_step"] >= 9 and job["checkpoint"]:
            self.reached.add("trained longer")

    def acknowledge(self, worker, trial, report):
        version = worker.spec.get("code_version", 1)
        if self.versions.setdefault(trial, version) != version:
            self.versions[trial] = version
            for key in [
                k for k in self.acknowledged if k[0] == trial and k[1] > self.starts[trial]
            ]:
                del self.acknowledged[key]
                self.reached.add("trained anew")
        super().acknowledge(worker, trial, report)

    @precondition(lambda self: self.max_steps < 15)
    @rule(fault=FAULTS)
    def train_longer(self, fault):
        self.max_steps += 3
        self.ask(lambda: self.harness.engine.amend(self.id, {"max_steps": self.max_steps}), fault)

    @rule(fault=FAULTS)
    def change_the_code(self, fault):
        self.version += 1
        digest = hashlib.sha256(content := bytes(self.version)).hexdigest()
        self.harness.storage.write(code_key(digest), content)
        self.ask(lambda: self.harness.engine.amend(self.id, {"code": digest}), fault)
        assert len(self.harness.views.versions(self.id)) == self.version

    @rule(index=INDEXES, fault=FAULTS)
    def change_the_code_after_unsaved_steps(self, index, fault):
        for _ in range(2):
            self.work(index, 1, False, None)
        self.change_the_code(None)
        self.kill(index)
        for _ in range(2):
            self.work(index, 1, False, fault)

    @precondition(lambda self: self.failures < 3)
    @rule(index=INDEXES, fault=FAULTS)
    def fail(self, index, fault):
        self.work(index, 1, False, None)
        worker, self.failures = self.workers[index], self.failures + 1
        ending = {"outcome": "failed", "has_begun": True}
        self.deliver(worker, worker.next_request(ending=ending), fault)

    @rule(index=NUMBERS, fault=FAULTS)
    def retry(self, index, fault):
        if trial := self.trial_at(index, "failed"):
            self.steer(fault, "retry", [trial["number"]])
            assert self.trial_at(trial["number"])["state"] == "pending"
            self.reached.add("retried")

    @rule(index=NUMBERS, fault=FAULTS)
    def stop(self, index, fault):
        if not (trial := self.trial_at(index, "running", "pending", "paused")):
            return
        self.steer(fault, "stop", trial["number"], "by hand")
        by_hand = [t for t in self.harness.trials(self.id) if t["reason"] == "by hand"]
        self.stopped = {each["number"]: each["step"] for each in by_hand} | self.stopped
        assert trial["number"] in self.stopped
        for at, worker in list(self.workers.items()):
            for number in self.stopped.keys() & worker.jobs.keys():
                self.reached.add("stopped while running")
                self.report_too_late(at, worker, worker.jobs.pop(number))

    def report_too_late(self, at, worker, job):
        update = {"trial": job["trial"], "attempt": job["attempt"], "output": ""}
        update["reports"] = [{"step": job["stop_step"], "metrics": {"loss": -1}}]
        request = worker.next_request()
        request["updates"].append(update)
        try:
            self.harness.engine.sync(worker.id, request)
        except Unauthorized:
            self.workers.pop(at, None)

    @rule(x=st.sampled_from([0.0, 0.5, 1.0]), index=st.none() | NUMBERS, fault=FAULTS)
    def add(self, x, index, fault):
        before = len(self.harness.trials(self.id))
        parent = None if index is None else self.trial_at(index)
        number = self.steer(fault, "add", {"x": x}, parent and parent["number"])
        added = [t for t in self.harness.trials(self.id)[before:] if t["origin"] == "manual"]
        assert [each["number"] for each in added] in ([], [number])
        for trial in added:
            self.most_trials += 2
            self.reached.add("cloned" if trial["parent"] else "added")

    @invariant()
    def a_stopped_trial_stays_as_it_was(self):
        for trial in self.harness.trials(self.id) if self.stopped else ():
            if trial["number"] in self.stopped:
                assert (trial["state"], trial["step"]) == ("stopped", self.stopped[trial["number"]])

    def finish(self):
        self.most_trials = 100  # A population replaces what has failed or was stopped.
        self.steer(None, "retry", None)
        return super().finish()

    def check_the_end(self, ended):
        assert ended["state"] == "finished"
        assert ended["counts"]["completed"] + ended["counts"]["stopped"] == ended["trials"]
        # Without pauses, the user may have stopped the only trial that had not been cut for good.
        has_others = ended["spec"]["scheduler"].get("pause") is not False or not self.stopped
        if has_others and ended["trials"] > len(self.stopped):
            assert self.harness.leaders(self.id)[0]["step"] == self.max_steps
