"""The launcher tests that Hydra ships. The first two classes have no script, so their function is pickled."""

import pytest
from hydra.test_utils import launcher_common_tests as common


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))


@pytest.fixture
def launcher_name():
    return "launch"


class TestLauncher(common.LauncherTestSuite):
    @pytest.fixture
    def overrides(self):
        return []


class TestBatches(common.BatchedSweeperTestSuite):
    @pytest.fixture
    def overrides(self):
        return ["hydra.sweeper.max_batch_size=2"]


@pytest.mark.parametrize("task_launcher_cfg, extra_flags", [({}, ["-m", "hydra/launcher=launch"])])
class TestIntegration(common.IntegrationTestSuite):
    pass
