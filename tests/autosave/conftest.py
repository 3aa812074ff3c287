import sys
import textwrap
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))
from loops import COMMON


@pytest.fixture
def strike(project, make_project):
    """Runs a script bare, and then under `launch` with kills. Returns whether the results are the same."""

    def run(source, *overrides, kills="18 33"):
        source = COMMON + textwrap.dedent(source)
        bare = make_project("bare").bare(source)
        assert bare.returncode == 0, bare.stderr
        project.env["KILLS"] = kills
        project.go(source, "autosave.every=5", *overrides)
        return f"result {project.said('result')[-1]}\n" in bare.stdout

    return run
