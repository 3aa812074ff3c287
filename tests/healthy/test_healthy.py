"""Unusual but healthy scripts finish under `launch` as they do bare, and draw no warning.

Each asserts that it has learnt what it set out to, and prints `result` and a digest.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PYTHON, TRAINERS

SCRIPTS = Path(__file__).with_name("scripts")
TWO_RANKS = {"local_sgd", "seed_per_rank"}
# A forked script skips the interpreter's shutdown, and these are about how a process ends.
OWN_INTERPRETER = {"failed_plot"}
# For a script that cannot be told from a sick one: a pattern for each warning that it draws, in order.
EXPECTED_WARNINGS = {
    "failed_plot": ["caught an error, and exited 0"],
    "local_sgd": ["weights of ranks 0 and 1 differ"],
    "manual_updates": ["could not watch the weights"],
    "search": ["not finite at its step 60, and was saved like that"],
    "search_in_pool": ["not finite at its step 60, and was saved like that"],
}


def command_for(project, name):
    script = f"{name}.py"
    shutil.copy(SCRIPTS / script, project.cwd)
    if name in TWO_RANKS:
        return [PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", script]
    if name in OWN_INTERPRETER:
        return [PYTHON, script]
    return [sys.executable, "-IS", TRAINERS / "forked.py", script]


def results(output):
    """Sorted, as ranks end in any order."""
    return sorted(re.findall(r"\bresult ([\d ]+)$", output, re.MULTILINE))


@pytest.mark.timeout(200)  # a pool whose worker is stopped waits for ever
@pytest.mark.parametrize("name", sorted(path.stem for path in SCRIPTS.glob("*.py")))
def test_a_healthy_script_is_left_alone(make_project, name):
    alone, project = make_project("bare"), make_project()
    command = command_for(alone, name)
    bare = subprocess.run(command, cwd=alone.cwd, env=alone.env, capture_output=True, text=True)
    assert bare.returncode == 0 and results(bare.stdout), f"it fails bare:\n{bare.stdout}{bare.stderr}"

    launched = project.train(command=command_for(project, name), check=0)

    assert project.classes() == [None]
    assert results(launched.out) == results(bare.stdout)
    warnings, expected = project.status()["warnings"], EXPECTED_WARNINGS.get(name, [])
    assert len(warnings) == len(expected) and all(map(re.search, expected, warnings)), warnings
