"""`weights_only` may be overruled for a checkpoint that the run wrote, and for no other file."""

import pytest

TRUST = ["trust_own_checkpoints"]
SCRIPT = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args, job = parser.parse_args(), Job()
{resume}
for step in job.run(60):
    torch.save(job.state(args=args), "out/last.pt")
"""
GUESSED = SCRIPT.format(
    resume="if args.resume: job.restore(torch.load(open(args.resume, 'rb'), weights_only=True))"
)


def guesses(project):
    return [attempt.finished.guess for attempt in project.run().attempts]


def test_a_refusal_is_no_wrong_guess_and_a_file_that_is_put_back_is_trusted(project):
    result = project.go(GUESSED, faults="kill@15 climb@26")
    assert project.classes() == ["killed", "user_error", "nan_loss", None]
    assert (guesses(project), project.origins) == (
        [None, "open", "confirmed", "confirmed"],
        [None, None, 10, 20],
    )
    assert "loaded without weights_only, from step 10 on. The numerics are the same." in result.err


def test_it_serves_launch_resume(project):
    project.go(GUESSED, faults="bug@25", check=1)
    project("resume", project.run_dir, check=0)
    assert (project.origins[-1], project.status()["remedies"]) == (20, TRUST)


def test_where_it_is_forbidden_the_script_starts_over(project):
    project.go(GUESSED, "policy.forbid=[trust_own_checkpoints]", faults="kill@15")
    assert (guesses(project), project.status()["remedies"]) == ([None, "wrong", None], [])


def test_a_file_of_the_same_attempt_is_trusted(project):
    ending = """
with open("out/best.pt", "wb") as file:
    torch.save(job.state(args=args), file)
torch.save(args, "out/args.bin")
shutil.copy("out/last.pt", "out/copy.pt")
best, copy, own = (torch.load(f"out/{name}") for name in ("best.pt", "copy.pt", "args.bin"))
print("best", best["step"], copy["args"] == own)
"""
    project.go(SCRIPT.format(resume="") + ending, "resume_args=never")
    assert (project.classes(), project.said("best")) == (["user_error", None], ["60 True"])


@pytest.mark.parametrize(
    ("foreign", "name"),
    [
        ("shutil.copy('theirs.pt', 'out/last.pt')", "last.pt"),
        ("shutil.copy('theirs.pt', 'out/teacher.pt')", "teacher.pt"),
        ("os.system('cp theirs.pt out/last.pt')", "last.pt"),
    ],
    ids=["copied over a save", "copied beside a save", "overwritten by another"],
)
def test_any_other_file_is_refused(project, foreign, name):
    project.bare("import argparse; torch.save(Job().state(args=argparse.Namespace()), 'theirs.pt')")
    source = f"""
        job = Job()
        for step in job.run(10):
            torch.save(job.state(), "out/last.pt")
        {foreign}
        torch.load("out/{name}")
    """
    project.go(source, "apply=[trust_own_checkpoints]", check=1)
    diagnosis = project.run().last.diagnosis
    assert project.classes() == ["user_error"] and "own_checkpoint" not in diagnosis.facts
    assert "Weights only load failed" in diagnosis.summary
