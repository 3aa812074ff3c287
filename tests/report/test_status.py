import json
import os
import socket
import subprocess
import sys
import time

import msgspec
import psutil
import pytest
from ledgers import failed, recovered, write

from launcher.cli.main import main
from launcher.diagnosis.result import Diagnosis
from launcher.report import screen
from launcher.run import recent
from launcher.run.records import AnyRecord, Began, Detached, Finished, Opened, Progress, Started, Submitted
from launcher.run.status_check import survey_under
from launcher.shared.omissions import DroppedUpdate, Sample

HERE = socket.gethostname()
ME = (os.getpid(), psutil.Process().create_time())
GONE = (os.getpid(), 1.0)  # an earlier process that had this pid


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)

    def run(*words, check=0):
        assert main(list(map(str, words))) == check
        out, err = capfd.readouterr()
        return err if check else out

    return run


@pytest.fixture
def scheduler(tmp_path, monkeypatch):
    """Stand-ins for squeue and sacct, which answer with the given rows and count their calls."""

    def install(*rows, code=0):
        tools = tmp_path / "bin"
        tools.mkdir()
        (tools / "rows").write_text("".join(f"{row}\n" for row in rows))
        (tools / "squeue").write_text(
            f'#!/bin/sh\ncd "$(dirname "$0")"; echo >>calls; cat rows; exit {code}\n'
        )
        (tools / "sacct").write_text("#!/bin/sh\n")
        for tool in ("squeue", "sacct"):
            (tools / tool).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
        return tools / "calls"

    return install


def job(job_id, started=False):
    supervisor = [Started(["far-away"], 1, 0.0, job_id, time=0)] if started else []
    return [Opened("toy", []), Submitted(job_id), *supervisor]


def test_json_has_the_promised_fields(run, tmp_path):
    write(tmp_path / "sweep/10", failed())
    write(tmp_path / "sweep/2", recovered())
    good, bad = map(json.loads, run("status", "--json", "sweep").splitlines())
    assert (good["run_dir"], good["state"], good["job_id"]) == (str(tmp_path / "sweep/2"), "succeeded", None)
    assert (good["numerics_changed"], bad["numerics_changed"], bad["state"]) == (True, False, "failed")
    fields = ("class", "rank", "host", "step", "remedies")
    assert [[attempt[field] for field in fields] for attempt in good["attempts"]] == [
        ["nan_loss", 1, "node1", 80, []],
        [None, None, None, 100, ["lr_scale:0.5"]],
    ]


@pytest.mark.parametrize(
    "opener, later, state",
    [
        (ME, [Started([HERE], *ME)], "running"),
        (ME, [Started([HERE], *GONE)], "lost"),
        (ME, [Started(["far-away"], *GONE, time=time.time() + 3600)], "running"),
        (ME, [Started(["far-away"], *ME, time=0)], "lost"),
        (ME, [], "pending"),
        (GONE, [], "lost"),
        (GONE, [Detached(*ME)], "pending"),
        (ME, [Detached(*GONE)], "lost"),
    ],
    ids=range(8),
)
def test_the_ledger_is_checked_against_the_process(tmp_path, opener, later, state):
    write(tmp_path, [Opened("toy", [], provenance={"opener": [HERE, *opener]}), *later])
    assert survey_under(tmp_path)[0].state == state


def test_one_query_serves_a_whole_array(tmp_path, scheduler):
    calls = scheduler("7_0|RUNNING|None", "7_1|PENDING|Priority", "7_2|PENDING|BeginTime")
    for index, started in enumerate((True, False, True)):
        write(tmp_path / f"sweep/{index}", job(f"7_{index}", started))
    found = [(status.state, status.why) for status in survey_under(tmp_path / "sweep")]
    assert found == [("running", ""), ("pending", "Priority"), ("pending", "BeginTime")]
    assert calls.read_text() == "\n"


def test_jobs_that_left_the_queue(tmp_path, scheduler):
    scheduler("1|CANCELLED|None", "2|NODE_FAIL|None")
    for job_id in "123":
        write(tmp_path / "runs" / job_id, job(job_id, started=job_id != "1"))
    assert [status.state for status in survey_under(tmp_path / "runs")] == ["cancelled", "lost", "lost"]


def test_a_silent_scheduler_does_not_lose_a_waiting_job(tmp_path, scheduler):
    scheduler(code=1)
    write(tmp_path / "run", job("1"))
    [status] = survey_under(tmp_path / "run")
    assert (status.state, status.why) == ("pending", "the scheduler does not answer")


def test_a_running_run_shows_its_progress_even_with_a_nan(run, tmp_path):
    folder = write(tmp_path / "a", [Opened("toy", []), Started([HERE], *ME), Began(1, {"fp32": True})])
    progress = Progress(time.time(), 1, 50, 150, float("nan"), 2.0, checkpoint_time=time.time() - 7200)
    folder.progress.write_bytes(msgspec.json.encode(progress))
    text = run("status", "a")
    for part in ("a: running", "step 50/150", "ETA 50s", "Saved:      2h", "changes the numerics"):
        assert part in text
    assert json.loads(run("status", "--json", "a"))["attempts"][0]["step"] == 50


def test_a_sweep_fits_one_screen_and_shows_what_needs_attention(run, tmp_path):
    for index in range(40):
        records = failed(text="bad\x1b[2J\nline") if index == 39 else recovered(swept={"lr": f"0.{index}"})
        folder = write(tmp_path / f"sweep/{index}", records)
    folder.log.write_bytes(bytes(5000))
    lines = screen.table(survey_under(tmp_path / "sweep"), tmp_path / "sweep", os.terminal_size((140, 24)))
    assert len(lines) < 24 and max(map(len, lines)) <= 140
    assert lines[1].split()[:2] == ["39", "failed"] and r"user_error: bad\x1b[2J line" in lines[1]
    assert all(part in lines[2] for part in ("lr=0.0", "0.25", "lr_scale:0.5"))
    assert "40 runs: 1 failed, 39 succeeded; numerics changed in 39." in lines
    assert "5 kB of logs could be freed." in lines
    assert run("status", "--watch", "sweep").count("lr=") == 39  # a pipe gets every run


def test_without_a_folder_it_shows_recent_launches(run, tmp_path):
    assert "No recent runs" in run("status")
    for name in ("a", "b", "deleted", "a"):
        recent.remember(tmp_path / name)
    write(tmp_path / "a", failed())
    write(tmp_path / "b", recovered())
    states = [json.loads(line)["state"] for line in run("status", "--json").splitlines()]
    assert states == ["succeeded", "failed"]


@pytest.mark.parametrize("verb", ["status", "logs", "stop", "resume", "report"])
def test_a_folder_without_runs_is_a_wrong_call(run, tmp_path, verb):
    assert "no folder" in run(verb, "missing", check=2)
    assert "no run" in run(verb, tmp_path, check=2)


def test_main_returns_the_status_of_a_wrong_option_and_of_help(run):
    assert "--jsn" in run("status", "--jsn", check=2)
    assert "usage" in run("status", "--help")


def test_resume_refuses_a_folder_of_unrelated_runs(run, tmp_path):
    for name in "ab":
        write(tmp_path / "runs" / name, failed())
    assert "not one sweep" in run("resume", "runs", check=2)


def test_logs_shows_the_rank_at_fault_by_default(run, tmp_path):
    folder = write(tmp_path / "a", [*recovered()[:6], Finished(2, Diagnosis("user_error", rank=1))])
    for number in (1, 2):
        folder.attempt(number).path.mkdir(parents=True)
        for rank in (0, 1):
            for kind in ("out", "err"):
                folder.attempt(number).rank(rank, kind).write_text(f"{number}.{rank}.{kind} ")
    assert run("logs", "a") == "2.1.out 2.1.err "
    assert run("logs", "a", "--attempt", "1", "--rank", "0") == "1.0.out 1.0.err "
    assert run("logs", "a", "--rank", "all") == "2.0.out 2.0.err 2.1.out 2.1.err "
    assert "no attempt 3" in run("logs", "a", "-a", "3", check=2)
    assert "rank 5" in run("logs", "a", "-r", "5", check=2)


def test_status_needs_neither_the_plan_nor_heavy_libraries(tmp_path):
    write(tmp_path, recovered())
    code = (
        "import sys; from launcher.cli.main import main; main(['status', sys.argv[1]]); print(*sys.modules)"
    )
    words = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split()
    assert "succeeded" in words
    assert not {"hydra", "omegaconf", "torch", "jinja2", "pygal", "submitit"} & set(words)


def test_a_remedy_of_another_release_is_shown_by_its_name(run, tmp_path):
    stored = msgspec.json.encode(recovered()).replace(b"lr_scale", b"newer")
    write(tmp_path / "run", msgspec.json.decode(stored, type=list[AnyRecord]))
    line = json.loads(run("status", "--json", "run"))
    assert (line["remedies"], line["numerics_changed"]) == (["newer:0.5"], True)
    assert "newer:0.5, from step 60 on" in run("status", "run")


def test_the_ranks_positions_stand_in_for_the_line(run, tmp_path):
    records, positions = failed("hang"), ["rank 0 waits in backward", "rank 1 reads a batch"]
    records[3].diagnosis.positions = positions
    folder = write(tmp_path / "run", records)
    assert json.loads(run("status", "--json", "run"))["attempts"][0]["positions"] == positions
    run("report", "run")
    for text in (run("status", "run"), folder.report.read_text()):
        assert all(line in text for line in positions) and "train.py:3" not in text


def test_only_what_is_behind_the_result_counts_as_left_out(run, tmp_path):
    records = recovered()
    records[3].dropped = [DroppedUpdate(1, 60), DroppedUpdate(1, 61)]
    records[3].skipped = [Sample("Images", 4, step=9), Sample("Images", 5, step=70)]
    records[6].stage, records[6].origin, records[6].skipped = 1, 60, [Sample("Images", 4, step=90)]
    write(tmp_path / "run", records)
    line = json.loads(run("status", "--json", "run"))
    assert line["dropped_updates"] == [{"stage": 1, "step": 60}]
    assert [(each["index"], each["step"]) for each in line["skipped_samples"]] == [(4, 9)]
