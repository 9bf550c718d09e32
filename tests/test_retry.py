from types import SimpleNamespace

import pytest

from rungway.common import retry


@pytest.fixture
def sleeps(monkeypatch):
    """Record the sleeps, on a clock that only they advance."""
    slept = []
    clock = SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept))
    monkeypatch.setattr(retry, "time", clock)
    return slept


def test_the_delay_doubles_up_to_the_longest_and_ends_at_the_deadline(sleeps):
    backoff = retry.Backoff(12, first_delay=1, longest_delay=4)
    while backoff.wait():
        pass
    assert sleeps == [1, 2, 4, 4, 1]


def test_no_time_means_no_retry(sleeps):
    assert not retry.Backoff(0, first_delay=1, longest_delay=4).wait()
    assert sleeps == []


def test_a_reset_deadline_allows_the_full_time_again(sleeps):
    backoff = retry.Backoff(3, first_delay=1, longest_delay=2)
    assert [backoff.wait() for _ in range(3)] == [True, True, False]
    backoff.reset_deadline()
    assert [backoff.wait() for _ in range(3)] == [True, True, False]
    assert sleeps == [1, 2, 2, 1]
