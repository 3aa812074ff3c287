import os

import pytest
from harness import STARTUP, Launch
from hypothesis import settings

pytest_plugins = ["cluster", "projects"]

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(STARTUP)]))
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def launch(tmp_path):
    with Launch(tmp_path) as launch:
        yield launch
