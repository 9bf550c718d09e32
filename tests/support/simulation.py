"""The simulator, with curves that are functions of the parameters and the step."""

from specs import curve

from rungway.search.events import Opened, Result
from rungway.search.simulation import simulator


class Simulation(simulator.Simulation):
    def __init__(self, spec, curve=curve, workers=1, step_seconds=lambda params: 1.0, **conditions):
        """`curve` may return None, for a trial that fails."""

        def pairs(params):
            for step in range(1, spec.max_steps + 1):
                if (value := curve(params, step)) is None:
                    raise MemoryError
                yield value, step_seconds(params)

        super().__init__(spec, pairs, simulator.Conditions(workers, **conditions))
        self.run()
        self.opened = self.of_kind(Opened)
        self.params = {event.trial: event.params for event in self.opened}
        self.steps = {event.trial: event.step for event in self.of_kind(Result)}

    def of_kind(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def with_outcome(self, outcome):
        return [event.trial for event in self.of_kind(Result) if event.outcome == outcome]
