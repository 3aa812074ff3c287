"""What the check concludes from a rehearsal's records, and which run stands in for tonight's."""

import pytest
from ledgers import fold, opening, saved

from launcher.check import judgement, stand_in, wording
from launcher.check.observations import Confinement, Observations
from launcher.config.compose import compose
from launcher.diagnosis.result import Diagnosis
from launcher.policy.remedies import CATALOGUE
from launcher.policy.resume_flags import Guess
from launcher.policy.rules import Decision
from launcher.run.records import Began, Decided, Ended, Finished, Landed, Resumed
from launcher.shared import events
from launcher.util.errors import UsageError

CONFINED = Confinement("namespaces", True, "closed")
STOPPED, STOP = Diagnosis("cancelled"), Decided(Decision("stop", "it was cancelled"))
OVER = [STOP, Ended("cancelled", "the check is over", 143)]
PREEMPTED = [Began(1), Finished(1, Diagnosis("preempted"), 8), Decided(Decision("requeue", ""))]


@pytest.fixture(autouse=True)
def no_gpu_and_no_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


def chosen(*keys, command=("train.py",)):
    return stand_in.choose(compose([*keys, "--", *command]))


def judged(records, *keys, seen_events=(), **fields):
    told = {1: [events.Fact("surveyed"), *seen_events]}
    seen = Observations(fold([*opening(), *records]), CONFINED, told, has_losses=True, **fields)
    findings = judgement.judge(seen, chosen(*keys))
    assert findings.headline in " ".join(wording.text(findings, 80).split())
    return findings, {each.name: each for each in (*findings.protections, *findings.remedies)}


def restarted(*starts, **began):
    return [*PREEMPTED, Began(2, **began), *starts, Finished(2, STOPPED, 12, guess="confirmed"), *OVER]


def test_a_script_that_starts_over_has_a_gap_and_is_told_how_to_close_it():
    findings, by_name = judged(restarted(Resumed(2, 1, "fresh"), checkpoint=saved(5)), interrupted=1)
    assert (findings.verdict, by_name["resume"].state, by_name["stop_signal"].state) == ("gaps", "gap", "gap")
    assert "resume_args" in by_name["checkpoints"].advice


def test_a_guess_and_an_inexact_landing_are_named():
    starts = Resumed(2, 1, "resumed", 5), Landed(2, 1, 7, "the batch differs")
    guess = Guess("argparse", "train.py", "--resume")
    _, by_name = judged(restarted(*starts, checkpoint=saved(5), guess=guess), interrupted=1)
    assert "`--resume {checkpoint}`" in by_name["checkpoints"].text
    assert "not exactly: the batch differs" in by_name["autosave"].text


def test_what_the_time_did_not_allow_is_not_claimed():
    records = restarted(Resumed(2, 1, "fresh"), Landed(2, 1, 7))
    findings, by_name = judged(records, interrupted=1, is_out_of_time=True)
    assert findings.verdict == "inconclusive" and "--time" in findings.advice
    states = [by_name[name].state for name in ("resume", "checkpoints", "rollback")]
    assert states == ["works", "not_seen", "not_seen"]


def test_a_slow_start_is_no_failure():
    findings, _ = judged([Began(1), Finished(1, STOPPED), *OVER], is_out_of_time=True)
    assert (findings.verdict, findings.diagnosis, findings.protections) == ("inconclusive", None, [])


def test_a_policy_that_gives_up_on_the_checks_own_nan_is_a_gap_and_no_failure():
    giving_up = Decision("stop", "no remedy can be applied", skipped=["cut: the policy keeps the numerics"])
    second = Began(2), Landed(2, 1, 7), Finished(2, Diagnosis("nan_loss"), 12), Decided(giving_up)
    records = [*PREEMPTED, *second, Ended("failed", giving_up.reason, 1)]
    findings, by_name = judged(records, "policy=exact", interrupted=1, poisoned=2)
    assert (findings.verdict, findings.diagnosis) == ("gaps", None)
    assert [by_name[name].state for name in ("nan_watch", "rollback", "lr_scale")] == [
        "works",
        *["forbidden"] * 2,
    ]


def test_a_script_that_cannot_start_a_second_time_fails():
    error = Diagnosis("user_error", "FileExistsError: out")
    records = [*PREEMPTED, Began(2), Finished(2, error), STOP, Ended("failed", "it needs a fix", 1)]
    findings, _ = judged(records, interrupted=1)
    assert (findings.verdict, findings.headline) == ("fails", "It fails when it is restarted.")


def test_each_remedy_is_judged_and_what_needs_a_gpu_is_unknown_without_one():
    records = [Began(1), Finished(1, STOPPED, 8, unavailable={"recompute": "no blocks"}), *OVER]
    facts = [events.Fact("uses_ddp")]
    findings, here = judged(records, "policy.forbid=[static_graph]", seen_events=facts)
    assert [each.name for each in findings.remedies] == list(CATALOGUE)
    names = "find_unused_parameters", "static_graph", "recompute", "fp32"
    assert [here[name].state for name in names] == ["ready", "forbidden", "gap", "not_needed"]
    assert judged(records, "executor=slurm", "slurm.gpus=4")[1]["fp32"].state == "not_seen"


def test_a_job_is_checked_here_with_fewer_ranks_and_says_so():
    job = chosen("-m", "+vars.seed=1,2", "executor=slurm", "nodes=4", "nproc=8")
    assert (job.plan.executor, job.plan.nodes, job.plan.nproc, job.plan.vars["seed"]) == ("local", 1, 2, "1")
    assert "first of the sweep's 2" in job.notes[0] and "2 ranks on this machine" in job.notes[1]
    tasks = chosen(command=("srun", "-n4", "python", "train.py"))
    assert (tasks.plan.srun, tasks.plan.env["SLURM_NTASKS"], tasks.lacks_ranks) == (None, "1", True)


def test_a_container_that_a_daemon_starts_is_refused():
    with pytest.raises(UsageError, match="what docker runs"):
        chosen("prefix=[docker,run,image]")
