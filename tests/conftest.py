import gc
import signal

import hypothesis
import pytest
from harness import Harness
from live import Live
from postgres import Postgres

pytest.register_assert_rewrite("pausing")

_SLOW = ("system", "parallel", "docs", "python", "dashboard", "release", "pauses")

# A shell's background job ignores Ctrl-C, and so would the processes that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

gc.set_threshold(20_000)  # With torch and its kin loaded, each full collection is slow.

hypothesis.settings.register_profile("rungway", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("rungway")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that `make test`'s processes end together."""
    items.sort(key=lambda item: item.path.parent.name not in _SLOW)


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
