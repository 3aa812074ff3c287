"""When a start is cold, and what the server's own troubles cost. An empty package stands in for torch."""

import os
import signal
import socket
import sys

import psutil
import pytest
from harness import wait_for

from launcher.supervisor.node.process_tree import is_alive, send
from launcher.warm import client

TORCH = """
import os, types
default_generator = types.SimpleNamespace(seed=lambda: None)
pid, threads = os.getpid(), os.environ.get("OMP_NUM_THREADS")
"""

SCRIPT = """
import os, subprocess, sys, time
import settings
import torch
print("preloaded" if torch.pid != os.getpid() else "imported", torch.threads, settings.value)
if "stay" in sys.argv:
    subprocess.Popen(["sleep", "300"], start_new_session="apart" in sys.argv)
    print("waiting")
    while not os.path.exists("go"):
        time.sleep(0.02)
"""


@pytest.fixture
def job(attempts):
    job = attempts([sys.executable, "train.py"], unset=["OMP_NUM_THREADS"])
    job.write("site-packages/torch/__init__.py", TORCH + "import torch.cuda\n")
    for name in ("cuda", "distributed/__init__", "distributed/run"):
        job.write(f"site-packages/torch/{name}.py", "")
    job.write("settings.py", "value = 1\n")
    job.write("train.py", SCRIPT)
    return job


def server_of(job):
    wait_for(lambda: job.warm_start._server._notes.first("pid"))
    return psutil.Process(job.warm_start._server._notes.first("pid"))


def start_staying(job, *arguments):
    job.run()
    job.start("stay", *arguments)
    wait_for(lambda: "waiting" in job.printed("out"))
    forks = job.warm_start.processes()
    assert len(forks) == 2
    return forks


def test_the_first_start_is_cold_and_later_ones_warm(job):
    runs = [job.run(), job.run(WANDB_RUN_ID="a"), job.run(WANDB_RUN_ID="b")]
    assert [run.why_cold for run in runs] == ["it was the first start on its node", None, None]
    assert [run.out.split()[0] for run in runs] == ["imported", "preloaded", "preloaded"]


def test_torch_may_be_imported_by_another_library(job):
    job.write("site-packages/timm.py", "import torch\n")
    job.write("train.py", "import timm\n" + SCRIPT)
    assert [job.run().out, job.run().out] == ["imported None 1\n", "preloaded None 1\n"]


@pytest.mark.parametrize("part", ["Notes", "from_notes"])
def test_a_fault_of_our_own_means_a_cold_start(job, monkeypatch, part):
    monkeypatch.setattr(f"launcher.supervisor.node.warm_start.{part}", lambda *arguments: 1 / 0)
    job.run()
    ended = job.run()
    assert ended.code == 0 and "ZeroDivisionError" in ended.why_cold


def test_a_module_runs_as_main(job):
    job.plan.command[1:] = ["-u", "-m", "train"]
    job.write("train.py", SCRIPT + "print(__name__, __spec__.name, sys.argv, sys.path)\n")
    cold, warm = job.run("x"), job.run("x")
    assert warm.out == cold.out.replace("imported", "preloaded") != cold.out


def test_an_edit_is_seen_with_all_it_does_ahead_of_torch(job):
    job.run()
    job.write("settings.py", "import os\nvalue = os.environ['OMP_NUM_THREADS'] = '3'\n")
    edited, later = job.run(), job.run()
    assert (edited.why_cold, edited.out) == (f"{job.folder}/settings.py had changed", "imported 3 3\n")
    assert (later.why_cold, later.out) == (None, "preloaded 3 3\n")


@pytest.mark.parametrize("by_setup_line", [False, True])
def test_a_changed_variable_renews_the_server(job, by_setup_line):
    job.run()
    if by_setup_line:
        job.plan.unset, job.plan.setup = [], ["export OMP_NUM_THREADS=5"]
    else:
        job.plan.unset, job.plan.env["OMP_NUM_THREADS"] = [], "5"
    changed, later = job.run(), job.run()
    assert "had changed" in changed.why_cold and changed.out == "imported 5 1\n"
    assert (later.why_cold, later.out) == (None, "preloaded 5 1\n")


def test_a_variable_of_the_attempt_matters_if_an_import_reads_it(job):
    job.write("site-packages/torch/cuda.py", "import os\ndict(os.environ), os.getenv('WANDB_RUN_ID')\n")
    job.run(WANDB_RUN_ID="a")
    assert job.run(WANDB_RUN_ID="a", WANDB_NAME="b").why_cold is None
    assert job.run(WANDB_RUN_ID="b").why_cold == "the variable WANDB_RUN_ID had changed"


@pytest.mark.parametrize(
    "code, reason",
    [
        ("_initialized = True", "an import initialises CUDA"),
        (
            "from threading import Event, Thread\nThread(target=Event().wait, name='x', daemon=True).start()",
            "an import starts the thread x",
        ),
        ("import settings", "settings.py, which may be edited"),
    ],
)
def test_a_server_that_is_unfit_to_fork_says_why(job, code, reason):
    job.write("site-packages/torch/cuda.py", code)
    job.run()
    for ended in (job.run(), job.run()):
        assert reason in ended.why_cold and (ended.code, ended.out) == (0, "imported None 1\n")


@pytest.mark.parametrize(
    "change, reason",
    [
        ({"warm": False}, "warm=false"),
        ({"prefix": ["env"]}, "prefix"),
        ({"command": ["true"]}, "neither torchrun nor"),
        ({"command": [sys.executable, "-O", "train.py"]}, "neither torchrun nor"),
        ({"command": [sys.executable, "settings.py"]}, "not all seen to import torch"),
    ],
)
def test_what_always_starts_cold(job, change, reason):
    vars(job.plan).update(change)
    job.run()
    assert reason in job.run().why_cold and job.warm_start._server is None


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_server_lost_between_attempts_costs_one_cold_start(job, number):
    job.run()
    server = server_of(job)
    server.send_signal(number)
    killed = number == signal.SIGKILL  # then it may be gone before it can be asked for its status
    wait_for(lambda: not is_alive(server) if killed else server.status() == psutil.STATUS_STOPPED)
    lost, later = job.run(), job.run()
    assert "the fork server" in lost.why_cold and (lost.code, later.code, later.why_cold) == (0, 0, None)
    assert not is_alive(server)


def test_a_client_starts_cold_if_the_server_dies_over_its_imports(job):
    job.write("site-packages/torch/cuda.py", "import os, time\nif 'boot' in os.sys.argv[0]: time.sleep(300)")
    job.run()
    job.start()
    server_of(job).kill()
    ended = job.finish()
    assert "did not answer" in ended.why_cold and (ended.code, ended.out) == (0, "imported None 1\n")


def test_a_server_killed_during_an_attempt_takes_its_forks_along(job):
    forks = start_staying(job, "apart")
    server_of(job).kill()
    assert job.finish().code == -signal.SIGKILL
    assert not any(map(is_alive, forks))
    assert [job.run().why_cold, job.run().why_cold] == ["the fork server had died", None]


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGTERM, signal.SIGUSR2])
def test_an_attempt_outlasts_other_signals_to_the_server(job, number):
    forks = start_staying(job, "apart")
    server_of(job).send_signal(number)
    job.write("go", "")
    assert job.finish().code == 0
    assert not any(map(is_alive, forks))


def test_forks_die_with_their_client(job):
    forks = start_staying(job)
    send(job.tree.processes(), signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, forks)))
    job.finish()
    assert job.run().why_cold is None


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_is_not_served(job):
    job.run()
    server_of(job)
    with socket.socket(socket.AF_UNIX) as connection:
        os.seteuid(65534)
        try:
            connection.connect(client.socket_name(job.warm_start._server.address, 0))
        finally:
            os.seteuid(0)
        assert connection.recv(1) == b""
    assert job.run().why_cold is None


def test_a_server_that_is_stuck_in_an_import_costs_no_more_than_a_cold_start(job):
    stall = "import sys, time\nwhile 'boot.py' in sys.argv[0] and not os.path.exists('go'): time.sleep(0.05)"
    job.write("site-packages/torch/__init__.py", f"{TORCH}import torch.cuda\n{stall}\n")
    job.run()
    server = server_of(job)
    assert job.run().why_cold == client.TOO_SLOW
    assert job.warm_start.delay() == f"starts cold, as {client.TOO_SLOW}"
    assert (server_of(job), job.warm_start._server.patience) == (server, 0)
    job.write("go", "")
    wait_for(server.children)
    assert job.run().out.startswith("preloaded")
