"""Failures that are a node's fault. The GPU errors and nvidia-smi are stand-ins."""

import os
import signal
import subprocess

import psutil
import pytest

from launcher.diagnosis.result import Diagnosis
from launcher.supervisor.node import health, process_tree
from launcher.supervisor.node.interface import Outcome
from launcher.supervisor.node.local_node import LocalNode
from launcher.supervisor.sick_nodes import SickNodes

NO_DRIVER = 'raise RuntimeError("No CUDA GPUs are available")'
FAILS_ONCE = """
job = Job()
for _ in job.run(20):
    if once("cuda"):
        raise RuntimeError("CUDA error: unspecified launch failure")
"""
LOST = "Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error"


def program(folder, name, body):
    path = folder / "bin" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\n[ "$1" = -L ] && exit\n{body}\n')
    path.chmod(0o755)
    return f"{path.parent}:{os.environ['PATH']}"


def test_a_missing_gpu_is_the_nodes_fault_only_in_a_run_that_has_trained(make_project):
    fresh, trained = make_project("fresh"), make_project("trained")
    fresh.go(NO_DRIVER, check=1)
    source = f"if os.path.exists('struck-kill@5-0') and once('gone'): {NO_DRIVER}\nlist(Job().run(20))"
    trained.go(source, faults="kill@5")
    assert (fresh.classes(), trained.classes()) == (["environment"], ["killed", "gpu_hardware", None])


@pytest.mark.parametrize(
    ("body", "cls", "evidence"),
    [
        (f"echo '{LOST}'; exit 15", "gpu_hardware", LOST),
        ("echo '0, NVIDIA H100, 2'", "cuda_error", "GPU 0, NVIDIA H100 has had 2 uncorrected"),
        ("echo 'Field is not valid'; exit 2", "cuda_error", "unspecified launch failure"),
    ],
)
def test_nvidia_smi_is_asked_after_a_cuda_error(project, body, cls, evidence):
    project.env["PATH"] = program(project.cwd, "nvidia-smi", body)
    project.go(FAILS_ONCE)
    failure = project.run().attempts[0].diagnosis
    assert failure.cls == cls and evidence in str([failure.summary, failure.evidence])


def test_an_nvidia_smi_that_hangs_is_evidence_and_is_ended(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", program(tmp_path, "nvidia-smi", "echo $$; exec sleep 999"))
    monkeypatch.setattr(health, "SMI_TIMEOUT", 2.0)
    assert "did not answer" in health.ask_gpus(tmp_path / "out", lambda: False).fault
    assert not psutil.pid_exists(int((tmp_path / "out").read_text()))


@pytest.mark.parametrize(
    ("check", "said"),
    [("sh -c 'echo fan 3; exit 4'", "ended with status 4: fan 3"), ("nhx", "cannot be run")],
)
def test_without_another_node_a_failed_check_is_a_warning(project, check, said):
    result = project.go("list(Job().run(20))", f'node_check="{check}"', faults="kill@5")
    assert f"node_check {said}" in result.err and project.classes() == ["killed", None]


def test_stop_does_not_wait_for_a_slow_check(launch):
    launch.start("node_check=\"sh -c 'touch checking; sleep 100; touch checked'\"", command=["false"])
    launch.wait_for((launch.cwd / "checking").exists)
    launch("stop", launch.run_dir, check=0)
    assert launch.run().state == "cancelled" and not (launch.cwd / "checked").exists()


def test_a_process_that_survives_sigkill_is_a_node_failure():
    """One that was only stopped stands in for it."""
    with subprocess.Popen(["sleep", "999"]) as process:
        node = LocalNode.__new__(LocalNode)
        node.killed = [psutil.Process(process.pid)]
        process_tree.send(node.killed, signal.SIGSTOP)
        outcome = Outcome(host="node2", survivor=node._survivor())
        process.kill()
    failure = SickNodes(None, [], None).blame(Diagnosis("hang", "stuck"), [outcome], has_trained=True)
    assert (failure.cls, failure.host, node._survivor()) == ("node_failure", "node2", None)
    assert str(process.pid) in failure.summary
