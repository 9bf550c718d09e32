import pytest


@pytest.fixture
def service(served, monkeypatch, tmp_path):
    """The module's service, as the one that code in this process finds."""
    monkeypatch.setenv("RUNGWAY_HOME", str(served.home))
    monkeypatch.chdir(tmp_path)
    return served
