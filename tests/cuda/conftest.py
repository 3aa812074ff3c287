import pytest

from launcher.command.machine import gpus


@pytest.fixture(autouse=True)
def plain_interpreters(monkeypatch):
    """On a GPU it matters when an object is freed, and in which process, so `tests/startup` is left out."""
    if gpus({}):
        monkeypatch.delenv("PYTHONPATH")
