"""Drives a search on simulated workers, in simulated time."""

import heapq
import math

from specs import curve

from rungway.search.events import Opened, Result
from rungway.search.factory import make_sampler, make_search
from rungway.search.search import Open


class Simulation:
    def __init__(self, spec, curve=curve, workers=1, step_seconds=lambda params: 1.0):
        """`curve` may return None, for a trial that fails."""
        self.spec, self.curve, self.step_seconds = spec, curve, step_seconds
        self.search, self.sampler = make_search(spec), make_sampler(spec)
        self.events, self.params, self.steps, self.now = [], {}, {}, 0.0
        running = []
        while True:
            while len(running) < workers and (job := self._next_job()):
                heapq.heappush(running, self._train(job))
            if not running or running[0][0] > (spec.limits.time or math.inf):
                break
            self.now, _, result = heapq.heappop(running)
            self._observe(result)
            self.steps[result.trial] = result.step
            if verdict := self.search.verdict(result):
                self._observe(verdict)
                if verdict.trial in self.search.underway:
                    heapq.heappush(running, self._train(verdict))

    def _observe(self, event):
        self.events.append(event)
        self.search.observe(event)
        self.sampler.observe(event)

    def _next_job(self):
        decision = self.search.decide((self.spec.limits.time or math.inf) - self.now)
        if isinstance(decision, Open):
            params = self.sampler.propose(decision.trial)
            if params is None:
                self.search.space_is_exhausted = True
                return self._next_job()
            self.params[decision.trial] = params
            decision = Opened(decision.trial, params, decision.stop_step)
        if decision:
            self._observe(decision)
        return decision

    def _train(self, job):
        params, step = self.params[job.trial], job.stop_step
        value, seconds = self.curve(params, step), self.step_seconds(params)
        outcome = "completed" if step == self.spec.max_steps else "reached"
        if value is None or not math.isfinite(value):
            outcome = "failed" if value is None else "diverged"
        result = Result(job.trial, step, outcome, {"loss": value}, seconds)
        return self.now + seconds * (step - self.steps.get(job.trial, 0)), job.trial, result

    def with_outcome(self, outcome):
        return [e.trial for e in self.events if isinstance(e, Result) and e.outcome == outcome]
