"""How many jobs a worker asks for at once."""

_BATCH_SECONDS = 0.1
_MOST_JOBS = 64


class JobBatchSize:
    """Chooses how many jobs to ask for.

    It is one, unless jobs are so short that a call and a commit for each would take most of the
    time.
    """

    def __init__(self) -> None:
        self.jobs = 1
        self._seconds = 0.0
        self._done = 0

    def note(self, seconds: float) -> None:
        self._seconds += seconds
        self._done += 1

    def next_batch(self) -> int:
        """Return the size of the next batch of jobs.

        It at most doubles, since a few quick failures say little about the next job.
        """
        fitting = int(_BATCH_SECONDS * self._done / max(self._seconds, 1e-6))
        self.jobs = max(1, min(fitting, 2 * self.jobs, _MOST_JOBS))
        self._seconds, self._done = 0, 0
        return self.jobs
