"""The `full` scheduler, which stops no trial early."""

from rungway.search.schedulers.base import Scheduler


class FullScheduler(Scheduler):
    """Trains every trial to `max_steps` in one job."""

    def next_stop(self, trial: int, step: int) -> int:
        return self.setup.max_steps
