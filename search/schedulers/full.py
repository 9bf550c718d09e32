from rungway.search.schedulers.base import Scheduler


class Full(Scheduler):
    """Trains every trial to the end."""

    def next_stop(self, trial: int, step: int) -> int:
        return self.setup.max_steps
