"""`launch check` from the command line, with real trainers."""

import json
import shutil
import signal
import subprocess

import pytest
from harness import PYTHON, TOY, Launch, wait_for

SHORT = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for step in range(30):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def stepless(tmp_path_factory):
    """The check of a command that never steps. It also shows whether this machine can confine one."""
    with Launch(tmp_path_factory.mktemp("stepless")) as launch:
        if (result := launch("check", "--", "true")).code == 2 and "cannot keep a script" in result.err:
            pytest.skip(result.err)
    return result


@pytest.fixture
def check(launch, stepless):
    """`launch`, with a temporary folder in which a test can see what is left."""
    (launch.cwd / "tmp").mkdir()
    launch.env["TMPDIR"] = str(launch.cwd / "tmp")
    return launch


def files(launch):
    return {str(path.relative_to(launch.cwd)) for path in launch.cwd.rglob("*")}


def states(result):
    return {each["name"]: each["state"] for each in json.loads(result.out)["protections"]}


def test_a_command_that_never_steps_is_not_called_protected(stepless):
    assert stepless.code == 3 and "saw no step" in stepless.out


def test_a_trainer_is_taken_through_a_preemption_and_a_nan_and_nothing_is_left(check):
    shutil.copy(TOY, check.cwd / "train.py")
    subprocess.run([PYTHON, TOY, check.out, "--steps=5"], check=True)
    before, earlier = files(check), (check.out / "last.pt").read_bytes()
    command = PYTHON, "train.py", check.out, "--exit-0-on-term"
    result = check("check", "--json", "--time=5m", f"run_dir={check.run_dir}", "--", *command, check=0)
    # What it saves on the signal is as new as the autosave, so there is no landing to see.
    assert {name for name, state in states(result).items() if state != "works"} == {"autosave"}
    assert f"It resumes from {check.out / 'last.pt'}" in json.loads(result.out)["warnings"][0]
    assert (check.out / "last.pt").read_bytes() == earlier
    assert files(check) == before and not check.processes()


def test_a_script_that_ends_before_the_interruption_is_interrupted_sooner(check):
    (check.cwd / "train.py").write_text(SHORT)
    result = check("check", "--json", "--time=5m", "warm=false", "--", PYTHON, "train.py", check=0)
    assert "it ends after 30 steps" in result.err
    assert (states(result)["autosave"], states(result)["checkpoints"]) == ("works", "not_seen")


def test_a_crash_is_diagnosed_without_its_secret_and_without_a_hook(check):
    (check.cwd / "train.py").write_text("import sys\nprint({}[sys.argv[2]])")
    command = PYTHON, "train.py", "--api-key", "hunter2hunter2"
    result = check("check", f"hook=[touch,{check.cwd / 'hooked'}]", "--", *command, check=1)
    assert "KeyError" in result.out and "train.py:2" in result.out and "hunter2" not in result.text
    assert files(check) == {"home", "tmp", "train.py"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_and_no_file(check, number):
    process = check.start("check", "--", "sh", "-c", "trap '' INT TERM; touch begun; setsid sleep 999")
    check.wait_for(lambda: list((check.cwd / "tmp").glob("*/run/attempts/001/node-0.out")))
    process.send_signal(number)
    if number == signal.SIGKILL:  # which leaves the scratch folder, empty
        wait_for(lambda: not check.processes())
        assert not list((check.cwd / "tmp").glob("*/run"))
    else:
        assert process.wait() == 128 + number
        assert not check.processes() and files(check) == {"home", "tmp", "launch.log"}
