import shlex
import subprocess

import pytest
from ledgers import failed, fold, opening, recovered, saved

from launcher.diagnosis.result import Diagnosis
from launcher.policy.rules import Decision
from launcher.report import narration, timeline, wording
from launcher.run.records import Began, Decided, Ended, Finished, Opened, Progress, Started
from launcher.shared.paths import RunFolder

NAN = Diagnosis("nan_loss")


def closing(records):
    return "\n".join(remark.text for remark in narration.closing(RunFolder("/runs/a"), fold(records)))


def test_a_rollback_abandons_steps_and_their_time():
    run = fold(recovered())
    assert [(each.start, each.kept, each.end) for each in timeline.stretches(run)] == [
        (0, 60, 80),
        (60, 100, 100),
    ]
    spent = timeline.time_spent(run, {})
    assert spent == {"training": 100, "lost work": 20, "start-up and restarts": 15, "queue": 100}


def test_the_night_between_a_lost_supervisor_and_its_successor_is_not_counted():
    records = [
        *opening(),
        Began(1, time=100),
        Opened("toy", [], time=9000),
        Started(["node1"], 2, 0.0, time=9000),
        Finished(1, Diagnosis("killed"), 50, first_step_time=110, time=9000),
        Began(2, {}, saved(40), time=9000),
        Finished(2, None, 60, first_step_time=9005, resumed=True, time=9025),
    ]
    spent = timeline.time_spent(fold(records), {1: 160})
    assert spent == {"training": 60, "lost work": 10, "start-up and restarts": 15, "queue": 100}


def test_only_remedies_behind_surviving_steps_make_the_difference():
    records = [
        *opening(),
        Began(1),
        Finished(1, NAN, 80),
        Began(2, {"fp32": True}, saved(60)),
        Finished(2, NAN, 85, applied=["fp32"]),
        Began(3, {"lr_scale": 0.5}, saved(60)),
        Finished(3, NAN, 200, applied=["lr_scale"]),
        Began(4, {"lr_scale": 0.25, "static_graph": True}, saved(150)),
        Finished(4, None, 300, applied=["lr_scale"]),
    ]
    assert wording.differences(fold(records)) == (
        ["learning rate ×0.5, from step 60 to step 150", "learning rate ×0.25, from step 150 on"],
        ["DDP's static graph on, from step 150 on (not confirmed to have taken effect)"],
    )


def test_a_script_that_does_not_resume_starts_its_remedy_from_the_start():
    records = [
        *opening(),
        Began(1),
        Finished(1, NAN, 80),
        Began(2, {"fp32": True}, saved(60)),
        Finished(2, None, 100, resumed=False, applied=["fp32"]),
    ]
    assert wording.differences(fold(records))[0] == ["fp32 in place of half precision, from the start"]


def test_the_next_command_has_the_remedies_and_a_folder_of_its_own():
    words = shlex.split(wording.next_command(fold(recovered())))
    assert words == ["launch", "apply=[lr_scale:0.5]", "nproc=2", "--", "train.py", "--note", "a b"]
    assert wording.next_command(fold(failed())) is None


def test_a_command_with_hydras_quotes_is_legible_and_a_shell_reads_it_back():
    words = ["python='/my env/python'", "a='$HOME'", "b='\\'", 'c="\'"', "d='`x`!'", "e='\n'", ""]
    line = wording.command_line(words)
    assert line.startswith("""launch "python='/my env/python'" """)
    printed = subprocess.check_output(["sh", "-c", f'launch() {{ printf "%s|" "$@"; }}; {line}'], text=True)
    assert printed.split("|")[:-1] == words


@pytest.mark.parametrize(
    "decision, fresh, inherited",
    [
        (
            Decision("requeue", ""),
            "Going back to the queue.",
            "Going on, now that the job is back from the queue.",
        ),
        (Decision("restart", "", delay=4), "Restarting in 4.0s.", "Restarting."),
    ],
)
def test_a_later_supervisor_announces_no_wait_that_is_over(decision, fresh, inherited):
    for successor, said in (([], fresh), ([Started(["node2"], 2, 0.0)], inherited)):
        records = [
            *opening(),
            Began(1),
            *successor,
            Finished(1, Diagnosis("node_failure")),
            Decided(decision),
        ]
        assert [remark.text for remark in narration.narrate(records[-1], fold(records))] == [said]


def test_the_closing_summary_of_a_recovery():
    text = closing(recovered())
    for part in (
        "Finished at step 100",
        "nan_loss",
        "×0.5, from step 60",
        "changes the numerics",
        "/out/last.pt",
    ):
        assert part in text
    assert "unverified" not in text


def test_the_closing_summary_of_a_failure():
    text = closing(failed())
    for part in ("Gave up", "user_error", "rank 1", "train.py:3", "Fix the line.", "launch resume /runs/a"):
        assert part in text


def test_an_unwatched_run_and_modified_code_are_pointed_out():
    records = [*opening(), Began(1, code="a"), Finished(1, NAN), Began(2, code="b")]
    assert "code was modified" in list(narration.narrate(records[-1], fold(records)))[-1].text
    text = closing([*records, Finished(2), Ended("succeeded", "", 0)])
    assert "unverified" in text and "code was modified" in text


@pytest.mark.parametrize(
    "progress, line",
    [
        (
            Progress(0, 2, 500, 1500, 0.12345, 5.0),
            "attempt 2 | step 500/1,500 | loss 0.1235 | 5.0 steps/s | ETA 3m 20s",
        ),
        (Progress(0, 1, 7, speed=0.25), "attempt 1 | step 7 | 4.0 s/step"),
        (Progress(0, 1), "attempt 1"),
    ],
)
def test_the_live_line(progress, line):
    assert narration.live_line(progress, {"fp32": True}) == f"{line} | fp32"
