"""The three-node SLURM cluster of scripts/slurm-cluster, for tests and benchmarks."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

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
def started_cluster():
    # Not under TMPDIR: the paths of its sockets must be short.
    cluster = Cluster(Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp")))
    cluster.manage("up")
    try:
        yield cluster
    finally:
        cluster.manage("down")


@pytest.fixture(scope="session")
def cluster():
    if reason := obstacle():
        (pytest.fail if os.environ.get("LAUNCHER_REQUIRE_SLURM") == "1" else pytest.skip)(reason)
    with started_cluster() as started:
        yield started
