"""Preemption and power cuts on the real cluster. They hit every job, so one story is told once."""

import json
import shlex
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from cluster import Job
from harness import PYTHON, TOY

from launcher.run.records import Started

pytestmark = [pytest.mark.xdist_group("slurm"), pytest.mark.timeout(600)]

PAUSES = (7, 12, 17, 22)


def toy(out, *options, rank="{node_rank}"):
    """One rank per node needs no torchrun, which halves the cost of an attempt."""
    place = [
        f"RANK={rank}",
        "LOCAL_RANK=0",
        "WORLD_SIZE=2",
        "MASTER_ADDR={master_addr}",
        "MASTER_PORT={port}",
    ]
    return ["env", *place, PYTHON, TOY, out, "--steps=30", "--unused", *options]


def cut_power(cluster, job, node):
    host, before = job.run().started.hosts[node], job.classes()
    cluster.manage("kill-node", host)
    try:
        if node > 0:  # the leader notices by itself
            job.until(lambda: job.classes() != before)
        # SLURM would take half a minute to find this out.
        cluster("scontrol", "update", f"NodeName={host}", "State=DOWN", "Reason=power")
    finally:
        cluster.manage("revive-node", host)
    return host


@pytest.fixture
def story(cluster, tmp_path_factory):
    with ExitStack() as stack:
        story = SimpleNamespace()
        for name in ("trainer", "polite", "doomed"):
            setattr(story, name, stack.enter_context(Job(tmp_path_factory.mktemp(name), cluster)))
        trainer, polite, doomed = story.trainer, story.polite, story.doomed
        faults = [f"--fault=wait@{step}" for step in PAUSES]
        command = toy(trainer.out, "--exit-0-on-term", *faults)
        story.waiting = trainer.start("wait=true", "nodes=2", "slurm.silence=10", "grace=10", command=command)
        polite.train("slurm.partition=grace", command=polite.acts("wait", "ok"), check=0)
        doomed.train("slurm.partition=grace", "grace=600", command=doomed.acts("linger"), check=0)

        def pause(index):
            trainer.until((trainer.out / f"waiting-{PAUSES[index]}").exists)

        pause(0)
        polite.until(polite.hosts)
        doomed.until(doomed.hosts)
        cluster("sbatch", "--partition=high", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true")
        doomed.until((doomed.out / "signal-0").exists)
        cluster("scancel", doomed.id)
        (doomed.out / "go").touch()
        pause(1)
        cluster("scancel", "--signal=USR2", trainer.id)  # what SLURM sends ahead of the time limit
        pause(2)
        polite.result()
        story.first = cut_power(cluster, trainer, 0)
        pause(3)
        story.second = cut_power(cluster, trainer, 1)
        trainer.result()
        yield story


def test_runs_live_through_preemption_a_time_limit_and_power_cuts(story, launch):
    each_upheaval_has_its_class(story)
    assert story.waiting.wait() == 0  # `wait=true` has followed the job through its requeues
    an_earlier_remedy_stays_in_force(story)
    the_weights_are_those_of_an_undisturbed_run(story, launch)
    exit_0_in_the_grace_time_is_no_finish(story)
    scancel_in_the_grace_time_is_final(story)


def each_upheaval_has_its_class(story):
    run = story.trainer.run()

    assert story.trainer.classes() == [
        "ddp_unused_parameters",
        "preempted",
        "time_limit",
        "node_failure",
        "node_failure",
        None,
    ]
    assert [attempt.diagnosis.host for attempt in run.attempts[3:5]] == [story.first, story.second]
    assert len({record.job_id for record in run.records if isinstance(record, Started)}) == 1


def an_earlier_remedy_stays_in_force(story):
    for attempt in story.trainer.run().attempts[1:]:
        assert attempt.finished.applied == ["find_unused_parameters"]


def the_weights_are_those_of_an_undisturbed_run(story, launch):
    ranks = " & ".join(shlex.join(map(str, toy(launch.out, rank=rank))) for rank in (0, 1))
    launch.train("apply=[find_unused_parameters]", command=["sh", "-c", f"{ranks}; wait"])

    undisturbed, disturbed = (
        json.loads((out / "result.json").read_text()) for out in (launch.out, story.trainer.out)
    )
    assert disturbed["digest"] == undisturbed["digest"]


def exit_0_in_the_grace_time_is_no_finish(story):
    assert story.polite.classes() == ["preempted", None]
    assert story.polite.run().state == "succeeded"


def scancel_in_the_grace_time_is_final(story):
    story.doomed.result()

    assert story.doomed.status()[0]["state"] == "cancelled"
    assert len(story.doomed.hosts()) == 1
