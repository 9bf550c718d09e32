"""The `qmc` sampler: quasi-Monte Carlo, which covers a space more evenly than random draws."""

from collections.abc import Iterator

from rungway.search.samplers.base import Sampler
from rungway.search.samplers.optuna_study import new_study, silence_optuna, unit_box
from rungway.search.samplers.unit_cube import UnitCube
from rungway.search.seeds import derive_seed
from rungway.search.setup import Setup
from rungway.wire import Params

# Optuna yields points only in order, so a restart replays them. Short sequences bound that cost.
_SEQUENCE_LENGTH = 512


class QmcSampler(Sampler):
    """Gives each trial the next point of Optuna's scrambled Sobol sequence."""

    works_ahead = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._cube = UnitCube(setup.space)
        self._sequence = -1
        self._source: Iterator[list[float]] = iter(())
        self._points: list[list[float]] = []

    def propose(self, number: int) -> Iterator[Params]:
        sequence, index = divmod(number, _SEQUENCE_LENGTH)
        if sequence != self._sequence:
            self._sequence, self._source, self._points = sequence, self._sobol(sequence), []
        while len(self._points) <= index:
            self._points.append(next(self._source))
        yield self._cube.decode(self._points[index])

    def _sobol(self, sequence: int) -> Iterator[list[float]]:
        silence_optuna()
        from optuna.samplers import QMCSampler

        sampler = QMCSampler(scramble=True, seed=derive_seed(self.setup.seed, "qmc", sequence))
        study, box = new_study(sampler), unit_box(self._cube.names)
        study.ask()
        while True:
            point = sampler.sample_relative(study, study.trials[0], box)
            yield [point[name] for name in self._cube.names]
