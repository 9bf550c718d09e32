import gc
import signal

import hypothesis
import pytest
from effort import THOROUGH
from harness import Harness
from live import Live
from postgres import Postgres

pytest.register_assert_rewrite("pausing")

_SLOW = ("system", "parallel", "docs", "python", "dashboard", "release", "pauses")
# Slow cases whose twins always run: in one process, or with another database, sampler or rank.
_TWINS = (
    "test_kills_at_any_moment_change_no_trial_and_no_rank[postgresql]",
    "test_no_request_gives_a_server_error[sqlite]",
    "test_nothing_is_lost_doubled_or_stuck[sqlite]",
    "test_two_runs_share_one_home_and_never_book_a_device_twice[postgresql]",
    "test_a_gang_that_loses_a_rank_stops_whole_and_resumes[function-1-9]",
    "test_a_search_changes_layout_twice_and_gives_the_numbers_of_one_process",
    "test_a_layout_that_the_model_cannot_take_is_refused_by_check_and_by_the_trial",
    "test_trials_depend_on_the_seed_alone[auto]",
    "test_a_sampler_that_learns_beats_random_search[gp-min]",
    "test_a_sampler_learns_to_avoid_failures_and_divergence[gp-None]",
    "test_conformance[gp]",
)

# A shell's background job ignores Ctrl-C, and so would the processes that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

gc.set_threshold(20_000)  # With torch and its kin loaded, each full collection is slow.

hypothesis.settings.register_profile("rungway", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("rungway")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that `make test`'s processes end together."""
    items.sort(key=lambda item: item.path.parent.name not in _SLOW)
    for item in items:
        if item.name in _TWINS and not THOROUGH:
            item.add_marker(pytest.mark.skip(reason="only with THOROUGH=1"))


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    yield server
    server.close()


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/rungway.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def harness(database_url, tmp_path):
    """The engine and the store, in this process, on each database."""
    made = Harness(database_url, tmp_path / "files")
    yield made
    made.close()


@pytest.fixture
def live(tmp_path):
    """A home of its own, for real `rungway` processes."""
    made = Live(tmp_path)
    yield made
    made.close()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """One `rungway serve`, with embedded Ray, for a whole module."""
    made = Live(
        tmp_path_factory.mktemp("served"),
        RUNGWAY_LEASE_SECONDS="4",
        HUB_TOKEN="s3cr3t-value",
        UNLISTED="not-for-trials",
    )
    made.serve()
    yield made
    made.close()
