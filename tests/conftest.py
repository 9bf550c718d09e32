import gc
import os
import signal
from pathlib import Path

import hypothesis
import pytest
from harness import Harness
from live import Live
from postgres import Postgres

pytest.register_assert_rewrite("pausing", "protocol_machine", "steering_machine")

# These run several processes, or take a minute. The longest come first, so that the processes of
# `make test-slow` end together.
_SLOW = (
    *("service/test_protocol_machine.py", "docs/test_pages.py", "system/", "docs/test_tutorial.py"),
    *("trainers/parallel/test_exactness.py", "release/", "dashboard/browser/"),
    *("pauses/test_huggingface.py", "pauses/test_lightning.py", "search/test_samplers.py"),
    *("trainers/test_recipes.py", "trainers/packs/test_numbers.py", "service/test_fuzzing.py"),
    *("trainers/parallel/test_auto.py", "rl/test_impala.py", "rl/test_league.py"),
    "rl/test_central_inference.py",
    *("python/test_run.py", "python/test_client.py", "exchange/test_export.py"),
    *("pauses/test_files.py", "service/test_standby.py", "service/test_importance.py"),
    *("exchange/test_optuna.py", "exchange/test_tune.py", "exchange/test_sweeps.py"),
)

# A shell's background job ignores Ctrl-C, and so would the processes that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests' processes outnumber the cores, so a thread pool would mostly spin.
os.environ["OMP_NUM_THREADS"] = "1"

gc.set_threshold(20_000)  # With torch and its kin loaded, each full collection is slow.

hypothesis.settings.register_profile("rungway", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("rungway")


def pytest_configure(config):
    config.addinivalue_line("markers", "real_gpu: needs a CUDA device, and is skipped without one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu"):
        cuda = pytest.importorskip("torch").cuda
        if not cuda.is_available():
            pytest.skip("There is no CUDA device.")
        cuda.init()  # After a pretend device, torch's C++ side believes that this was done.


def _place_among_slow(item):
    name = item.path.relative_to(Path(__file__).parent).as_posix()
    return next((at for at, start in enumerate(_SLOW) if name.startswith(start)), len(_SLOW))


@pytest.hookimpl(tryfirst=True)  # `-m` selects in this same hook.
def pytest_collection_modifyitems(items):
    """Mark the slow files, and the cases on PostgreSQL, whose twins on SQLite are quick."""
    items.sort(key=_place_among_slow)
    for item in items:
        if _place_among_slow(item) < len(_SLOW) or "postgresql" in item.name:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.real_gpu)])
def gpu(request):
    """One device on which "cuda" works: a pretend one, and then a real one if there is one."""
    import pretend_gpu  # Most tests do without torch.

    if request.param == "real":
        yield pretend_gpu.RealGpu()
    else:
        with pretend_gpu.pretend() as machine:
            yield machine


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


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Jobs collect garbage and scan the heap, which takes a second with every framework in it."""
    gc.collect()
    gc.freeze()
