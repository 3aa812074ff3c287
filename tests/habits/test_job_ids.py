"""Naming a run by the id of its job, or not at all. The answers of SLURM are stand-ins here."""

import json
import os
from pathlib import Path

import pytest
from ledgers import failed, write

from launcher.cli.main import main
from launcher.run import recent
from launcher.run.records import Opened, Started, Submitted
from launcher.slurm import queue


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(queue, "folders", lambda job_id: ([], []))
    monkeypatch.setattr(queue, "jobs", lambda ids: dict.fromkeys(ids, queue.Job("PENDING")))
    monkeypatch.setattr(queue, "submitted_at", lambda times: [])
    monkeypatch.setattr(queue, "cancel", lambda *ids: pytest.fail(f"cancelled {ids}"))

    def run(*words, check=0):
        assert main(list(words)) == check
        return "".join(capfd.readouterr())

    return run


def launched(name, *job_ids):
    folder = write(name, [each for job in job_ids for each in (Opened("toy", []), Submitted(job))])
    recent.remember(Path(name).parts[0])
    return folder


def shown(run, word):
    return [
        os.path.relpath(json.loads(line)["run_dir"]) for line in run("status", "--json", word).splitlines()
    ]


def test_an_id_names_a_job_an_array_or_an_element(run):
    launched("earlier", "12")  # before the cluster's ids began again
    for name, job_id in (("single", "12"), ("sweep/0", "123_0"), ("sweep/1", "123_1")):
        launched(name, job_id)
    for later in range(recent.SHOWN):
        launched(f"later-{later}", f"9{later}")
    assert [shown(run, word) for word in ("12", "123", "123_1")] == [
        ["single"],
        ["sweep/0", "sweep/1"],
        ["sweep/1"],
    ]
    assert "such as 123_0" in run("logs", "123", check=2)
    assert "no run of a job 1 " in run("status", "1", check=2)
    write("12", failed())
    assert shown(run, "12") == ["12"]


def test_an_allocations_id_names_all_that_ran_or_waits_in_it(run):
    opened = Opened("toy", [], provenance={"opener": ["elsewhere", 1, 0.0]})
    for name in ("first", "sweep/0"):
        write(name, [opened, Started(["elsewhere"], 1, 0.0, "7")])
        recent.remember(Path(name).parts[0])
    write("sweep/1", [opened])
    assert sorted(shown(run, "7")) == ["first", "sweep/0", "sweep/1"]


def test_stop_leaves_other_jobs_alone(run):
    assert "no run of a job 5" in run("stop", "5", check=2)
    folder = launched("resumed", "5", "6")
    assert "has been resumed since job 5" in run("stop", "5")
    assert "what is now job 6 was left alone" in run("stop", "6", check=2)
    assert not folder.stop.exists()


def test_logs_are_the_latest_runs_by_default(run):
    assert "no recent run" in run("logs", check=2)
    for name, started in (("old", 300), ("sweep/0", 200), ("sweep/1", 100)):
        folder = write(name, [*failed()[:1], Started(["node1"], 1, 0.0, time=started), *failed()[2:]])
        folder.attempt(1).path.mkdir(parents=True)
        folder.attempt(1).rank(1, "out").write_text(f"output of {name}\n")
        recent.remember(Path(name).parts[0])
    assert "output of sweep/0" in run("logs")
