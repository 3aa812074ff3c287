"""`scripts/gpu-check`: for real where there is a GPU, and otherwise its rehearsal."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from harness import ROOT

from launcher.command.machine import gpus


@pytest.fixture
def scratch(launch):
    # Not in the test's folder: a loader's workers put sockets here, whose paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        launch.env |= {"PYTHON": sys.executable, "TMPDIR": folder}
        yield Path(folder)


def gpu_check(launch, *arguments):
    argv = [ROOT / "scripts" / "gpu-check", *arguments]
    return subprocess.run(argv, env=launch.env, cwd=launch.cwd, capture_output=True, text=True)


@pytest.mark.timeout(900)
def test_every_check_of_the_guide_passes(launch, scratch):
    result = gpu_check(launch)
    assert result.returncode == 0, result.stdout + result.stderr
    guide = (ROOT / "docs" / "guides" / "gpu-check.md").read_text()
    passed = re.findall(r"^(\S+) +passed +[\d.]+  \S", result.stdout, re.MULTILINE)
    assert passed and passed == re.findall(r"^\| `([\w-]+)` \|", guide, re.MULTILINE)
    assert result.stdout.count("Stand-in: ") == (0 if gpus({}) else len(passed))
    assert not list(scratch.glob("gpu-check-*")) and not launch.processes()


def test_a_check_fails_without_its_feature_and_keeps_its_folder(launch, scratch):
    result = gpu_check(launch, "oom-segments", "policy=observe")
    assert result.returncode == 1 and re.search(
        r"^oom-segments +FAILED .* cuda_oom", result.stdout, re.MULTILINE
    )
    (kept,) = re.findall(r"Kept: (.*)", result.stdout)
    assert launch.classes(Path(kept, "launched", "run")) == ["cuda_oom"]
