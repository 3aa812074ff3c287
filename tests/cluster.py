"""The three-node SLURM cluster of scripts/slurm-cluster, for tests and benchmarks."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import TRAINERS, Launch, wait_for

from launcher.shared.paths import RunFolder

SCRIPT = Path(__file__).resolve().parent.parent / "scripts" / "slurm-cluster"


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": f"{folder}/bin:{os.environ['PATH']}"}

    def __call__(self, *argv, **options):
        """The output of a SLURM command."""
        return _output(argv, env=os.environ | self.env, **options)

    def manage(self, verb, *arguments):
        """kill-node, revive-node or exec."""
        return _output([SCRIPT, verb, self.folder, *arguments])

    def queued(self, job_id):
        """Its state, or nothing once it has left the queue."""
        states = dict(line.split() for line in self("squeue", "-hr", "--format=%i %T").splitlines())
        return states.get(job_id, "")

    def accounted(self, job_id):
        """The state of each of its allocations so far. The accounts lag by seconds."""
        lines = self("sacct", "-nXPD", "--format=State", f"--jobs={job_id}").splitlines()
        return [line.split()[0] for line in lines]

    @property
    def limits_memory(self):
        return (self.folder / "run" / "cgroups").exists()


def _output(argv, **options):
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, argv))} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout.strip()


def obstacle():
    """Why no cluster can start here, if none can."""
    if os.geteuid() != 0:
        return "the SLURM test cluster needs root"
    if not shutil.which("dpkg-query"):
        return "the SLURM test cluster needs Debian's packages"
    if subprocess.run(["unshare", "--net", "--pid", "--fork", "true"], capture_output=True).returncode:
        return "the SLURM test cluster needs the right to create namespaces"
    return None


@contextmanager
def started_cluster(*settings):
    """`settings` are lines of slurm.conf. Starting takes about five seconds."""
    # Not under TMPDIR: the paths of its sockets must be short.
    cluster = Cluster(Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp")))
    cluster.manage("up", *settings)
    try:
        yield cluster
    finally:
        cluster.manage("down")


def require_slurm():
    if reason := obstacle():
        (pytest.fail if os.environ.get("LAUNCHER_REQUIRE_SLURM") == "1" else pytest.skip)(reason)


@pytest.fixture(scope="session")
def cluster():
    require_slurm()
    with started_cluster() as started:
        yield started


class Job(Launch):
    """A user of the cluster. With executor="local" the same calls run on this machine."""

    def __init__(self, folder, cluster=None, executor="slurm"):
        super().__init__(folder)
        self.cluster, self.executor = cluster, executor
        if cluster:
            self.env |= cluster.env | {"PATH": f"{cluster.folder}/bin:{self.env['PATH']}"}

    def __exit__(self, *error):
        super().__exit__(*error)
        for ledger in self.cwd.rglob("ledger.jsonl") if self.cluster else []:
            if job_id := self.run(ledger.parent).job_id:
                self.cluster("scancel", "--quiet", job_id)

    def training(self, *overrides, command):
        return super().training(f"executor={self.executor}", "warm=false", *overrides, command=command)

    def sbatch(self, *options, script):
        """Submits a batch script of the user's own, whose output goes to `self.log`."""
        argv = ["sbatch", "--parsable", f"--output={self.log}", "--open-mode=append", *options]
        return _output([*argv, f"--wrap={script}"], cwd=self.cwd, env=self.env)

    def acts(self, *acts, out=None):
        """The command for trainers/scripted.py."""
        return [sys.executable, TRAINERS / "scripted.py", out or self.out, "{node_rank}", "+".join(acts)]

    def hosts(self, node=0, out=None):
        """Where the scripted trainer has started so far."""
        starts = (out or self.out) / f"starts-{node}"
        return starts.read_text().split() if starts.exists() else []

    @property
    def id(self):
        return self.run().job_id

    def status(self):
        return [json.loads(line) for line in self("status", "--json", self.run_dir, check=0).out.splitlines()]

    def until(self, condition):
        """Fails at once, with the job's log, if the run ends first."""
        wait_for(lambda: condition() or self.run().ended)
        assert condition(), self.job_log()

    def result(self, run_dir=None):
        """The run, once it has ended and its job has left the queue."""
        job_id = self.run(run_dir).job_id
        wait_for(lambda: not self.cluster.queued(job_id) or time.sleep(0.3))
        print(self.job_log(run_dir))  # shown when a test fails
        return self.run(run_dir)

    def job_log(self, run_dir=None):
        log = RunFolder(run_dir or self.run_dir).log
        return log.read_text(errors="replace") if log.exists() else ""
