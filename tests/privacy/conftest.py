import pytest


@pytest.fixture(autouse=True)
def _no_power_cuts(monkeypatch):
    """A private site syncs its disk for every answer, and these tests kill no machine."""
    monkeypatch.setattr("os.fsync", lambda file: None)
