"""Frameworks that start their own ranks, on two nodes of the real cluster."""

from pathlib import Path

import pytest
from cluster import Job
from harness import PYTHON

from launcher.run.records import Started

pytestmark = [pytest.mark.xdist_group("slurm"), pytest.mark.timeout(600)]

HERE = Path(__file__).parent
ACCELERATE = [
    *("accelerate", "launch", "--multi_gpu", "--num_machines=2", "--num_processes=4"),
    *("--machine_rank={node_rank}", "--main_process_ip={master_addr}", "--main_process_port={port}"),
]


@pytest.mark.parametrize(
    "command",
    [[PYTHON, HERE / "lightning_job.py"], [*ACCELERATE, HERE / "accelerate_job.py"]],
    ids=["lightning", "accelerate"],
)
def test_a_rank_that_is_killed_on_the_second_node_is_named(cluster, tmp_path, command):
    with Job(tmp_path, cluster) as job:
        keys = "nodes=2", "env.NODES=2", "env.VICTIM=3", "apply=[lr_scale:0.5]", "wait=true"
        job.train(*keys, command=command, check=0)
        run = job.run()

    (started,) = (record for record in run.records if isinstance(record, Started))
    first, second = run.attempts
    assert (first.diagnosis.cls, first.diagnosis.rank, first.diagnosis.host) == (
        "killed",
        3,
        started.hosts[1],
    )
    assert (second.finished.resumed, second.finished.step, run.doubts) == (True, 150, [])
