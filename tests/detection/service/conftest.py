import pytest

from detection import stage
from tests.support.incidents import Bench


@pytest.fixture
def bench(db, monkeypatch):
    monkeypatch.setattr(stage, "_trackers", {})
    return Bench()
