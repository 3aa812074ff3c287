"""The loop around commands that need no torch: signals, orphans, limits, and launching again."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from harness import wait_for

# Leaves behind a process that has its own session, ignores SIGTERM, and whose parent is gone.
STUBBORN = "(trap '' TERM INT; setsid sleep 600 &); touch started; sleep 600"
FLAKY = "raise OSError(5, 'Input/output error')"


def started(launch, *overrides, script=STUBBORN):
    supervisor = launch.start("grace=1", *overrides, command=["sh", "-c", script])
    launch.wait_for((launch.cwd / "started").exists)
    return supervisor


def state(launch):
    return json.loads(launch("status", "--json", launch.run_dir, check=0).out)["state"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_and_leaves_no_process(launch, number):
    supervisor = started(launch)
    supervisor.send_signal(number)
    assert supervisor.wait() == 128 + number
    assert (state(launch), launch.classes()) == ("cancelled", ["cancelled"])
    assert not launch.processes()


def test_a_command_that_exits_0_on_the_signal_has_not_finished(launch):
    supervisor = started(launch, "grace=200", script="trap 'exit 0' TERM; touch started; sleep 600 & wait")
    supervisor.terminate()
    assert (supervisor.wait(), state(launch)) == (143, "cancelled")


def test_a_second_supervisor_is_refused_and_a_killed_one_leaves_no_process(launch):
    supervisor = started(launch)
    assert "running already" in launch.train(command=["true"], check=2).err
    supervisor.kill()
    supervisor.wait()
    wait_for(lambda: not launch.processes())
    assert state(launch) == "lost"


def test_the_command_does_not_outlive_its_reaper(launch):
    supervisor = started(
        launch, script="test -e started && exit; echo $PPID > pid; mv pid started; exec sleep 600"
    )
    os.kill(int((launch.cwd / "started").read_text()), signal.SIGKILL)
    assert supervisor.wait() == 0
    assert launch.classes() == ["killed", None]
    wait_for(lambda: not launch.processes())


def test_a_finished_run_is_unverified_without_the_probe_and_is_not_run_again(launch):
    command = ["sh", "-c", "echo once >> count; setsid sleep 600 & printf 'bar 1\\rbar 2\\n'"]
    result = launch.train(command=command, check=0)
    assert "unverified" in result.err and "bar 2" in result.out
    assert not launch.processes()
    assert "finished already" in launch.train(command=command, check=0).err
    assert (launch.cwd / "count").read_text() == "once\n"


def test_a_finished_run_goes_again_only_when_its_experiment_has_changed(launch):
    (launch.cwd / "train.sh").write_text(f"echo $SEED >> {launch.cwd}/seeds")
    for overrides in (["+env.SEED=1"], ["+env.SEED=1", "grace=5"], ["+env.SEED=2"]):
        launch.train("snapshot=true", *overrides, command=["sh", "train.sh"], check=0)
    assert (launch.cwd / "seeds").read_text().split() == ["1", "2"]


@pytest.mark.parametrize(
    ("script", "cls"), [("import os; os.kill(os.getpid(), 9)", "killed"), ("{}['label']", "user_error")]
)
def test_a_pipe_does_not_turn_a_death_into_a_finish(launch, script, cls):
    (launch.cwd / "train.py").write_text(script)
    launch.train("policy=observe", command=["sh", "-c", "RANK=0 LOCAL_RANK=0 python train.py | cat"], check=1)
    assert launch.classes() == [cls]


def test_a_nan_in_the_log_counts_where_the_probe_saw_no_optimizer(launch):
    script = "for n in range(9): print(f'| epoch 1 | {n}/9 batches | loss', 'nan' if n > 2 else 5.1)"
    launch.train("policy=observe", command=["env", "RANK=0", "LOCAL_RANK=0", "python", "-c", script], check=1)
    assert launch.classes() == ["nan_loss"]


def test_the_attempt_limit_and_a_fresh_budget(launch):
    command = [sys.executable, "-c", FLAKY]
    assert "2 attempts" in launch.train("limits.attempts=2", command=command, check=1).err
    launch.train("policy=observe", command=command, check=1)
    assert launch.classes() == ["io_error"] * 3


def test_the_deadline_stops_a_run(launch):
    result = launch.train("limits.deadline=2s", "grace=1", command=["sleep", "600"], check=143)
    assert "deadline" in result.err


def test_a_local_sweep_goes_on_after_a_failure(launch):
    script = "import sys; {'good': 0}[sys.argv[1]]"
    launch.train("-m", "+vars.key=bad,good", command=[sys.executable, "-c", script, "{key}"], check=1)
    lines = launch("status", "--json", launch.run_dir).out.splitlines()
    assert [json.loads(line)["state"] for line in lines] == ["failed", "succeeded"]


def test_a_detached_run_goes_on_alone(launch):
    launch.train("detach=true", command=["sh", "-c", "until test -e go; do sleep 0.1; done"], check=0)
    supervisor = wait_for(lambda: launch.run().started)
    assert os.getsid(supervisor.pid) == supervisor.pid
    (launch.cwd / "go").touch()
    wait_for(lambda: launch.run().state == "succeeded" and not launch.processes())


def test_a_closed_terminal_does_not_end_a_run_under_nohup(launch):
    script = "touch started; until test -e go; do echo working; sleep 0.1; done"
    argv = ["nohup", "launch", *launch.training(command=["sh", "-c", script])]
    with subprocess.Popen(
        argv, cwd=launch.cwd, env=launch.env, stdout=-1, stderr=subprocess.STDOUT
    ) as process:
        wait_for((launch.cwd / "started").exists)
        process.stdout.close()
        psutil.Process(process.pid).send_signal(signal.SIGHUP)
        (launch.cwd / "go").touch()
    assert (process.returncode, state(launch)) == (0, "succeeded")


def test_a_misspelt_verb(launch):
    assert "Did you mean status?" in launch("staus", check=2).err
