"""The rule for `limits.retries`, which the service and the simulator share."""

from rungway.spec.experiment import Limits


def may_retry(worker_failures: int, limits: Limits) -> bool:
    """Return whether a trial that has lost its worker so many times in a row gets another."""
    return worker_failures <= limits.retries
