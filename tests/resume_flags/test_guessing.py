"""A script that resumes only when told to is told to, and a wrong guess costs one attempt and no file."""

import shlex
import textwrap

import pytest

PARSER = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--resume")
"""
LOOP = """
for step in job.run(40):
    torch.save(job.state(), "out/last.pt")
"""
PLAIN = PARSER + "job = Job().resume(parser.parse_args().resume)" + LOOP


def outcomes(project):
    return [attempt.finished.guess for attempt in project.run().attempts]


def test_a_guess_is_confirmed_and_then_serves_a_rollback(project):
    script = PLAIN.replace("run(40)", "run(80)").replace('"--resume"', '"--resume", help="hunter2"')
    result = project.go(script, faults="kill@25 climb@46", arguments=["--resume", "hunter2.pt"])
    assert (project.origins, outcomes(project)) == ([None, 20, 40], [None, "confirmed", "confirmed"])
    assert "Guessing that the script resumes with `--resume {checkpoint}`." in result.err
    assert result.err.count("The guess was right") == 1 and "Warning" not in result.err
    assert "hunter2" not in (project.run_dir / "attempts/001/rank-0.events").read_text()


PARSERS = {
    "a switch, in a subcommand with a remainder": (
        """
        import argparse
        parser = argparse.ArgumentParser()
        train = parser.add_subparsers().add_parser("train")
        train.add_argument("--resume", action="store_true")
        train.add_argument("opts", nargs=argparse.REMAINDER)
        args = parser.parse_args()
        assert args.opts == ["LR", "1"]
        main(args.resume and "out/last.pt")
        """,
        ["train", "LR", "1"],
    ),
    "click": (
        """
        import click
        click.command()(click.option("--resume-from", "path", type=click.Path(exists=True))(main))()
        """,
        [],
    ),
    "typer": (
        """
        import typer
        def command(resume: str = ""):
            main(resume)
        typer.run(command)
        """,
        [],
    ),
    "hydra": (
        """
        import hydra
        Path("config.yaml").write_text("{ckpt_path: null, wandb: {resume: allow}}")
        hydra.main(os.getcwd(), "config", version_base="1.3")(lambda config: main(config.ckpt_path))()
        """,
        [],
    ),
}


@pytest.mark.parametrize("kind", PARSERS)
def test_each_kind_of_parser_is_read_and_fed(project, kind):
    parse, arguments = PARSERS[kind]
    main = "def main(path):\n    job = Job().resume(path)" + textwrap.indent(LOOP, "    ")
    project.go(main + textwrap.dedent(parse), faults="kill@25", arguments=arguments)
    assert (project.origins, project.said("end")) == ([None, 20], ["40 after 40 updates"])


WRONG = {
    "exits": ("parser.error('no')", "did not work"),
    "ignores it": ("pass", "has not loaded the checkpoint"),
    "weights": ("job.model.load_state_dict(torch.load(path)['model'])", "only the weights"),
    "schedule": ("job.resume(path).step = 0", "starts its schedule again"),
    "evaluates": ("job.resume(path); sys.exit()", "ended without training"),
    "saves there": ("torch.save(job.state(), path)", "has not loaded the checkpoint"),
    "clears it": ("os.remove(path); sys.exit()", "ended without training"),
}


@pytest.mark.parametrize("kind", WRONG)
def test_a_wrong_guess_costs_one_attempt_and_no_file(project, kind):
    use, reason = WRONG[kind]
    script = f"""{PARSER}
job, path = Job(), parser.parse_args().resume
if path:
    {use}
elif os.path.exists("out/last.pt"):
    print("found", torch.load("out/last.pt")["step"])
{LOOP}"""
    result = project.go(script, "limits.attempts=3", faults="kill@25 kill@35")
    assert outcomes(project) == [None, "wrong", None, None] and reason in result.err
    assert (project.said("found"), project.said("end")) == (["20", "30"], ["40 after 40 updates"])


def test_a_mid_epoch_file_that_is_taken_for_an_epochs_end_gives_way_to_the_epochs(project):
    script = f"""{PARSER}
job, first, path = Job(), 0, parser.parse_args().resume
if path:
    first = torch.load(path)["epoch"] + 1
    job.resume(path).step = first * 20
for epoch in range(first, 4):
    for batch in torch.utils.data.DataLoader(range(20)):
        job.train()
        job.step % 4 or torch.save(job.state(epoch=epoch), f"out/recovery-{{job.step}}.pt")
    torch.save(job.state(epoch=epoch), "out/last.pt")
print("updates", int(job.model.updates))
"""
    project.go(script, faults="kill@26")
    assert (outcomes(project), project.origins[-1]) == ([None, "skips", "confirmed"], 20)
    assert (project.said("updates"), project.moved) == (["80"], [])


def test_a_later_fold_is_not_trained_from_the_first_ones_checkpoint(project):
    script = f"""{PARSER}
path = parser.parse_args().resume
for seed, name in enumerate("ab"):
    job = Job(name, seed).resume(path)
    for step in job.run(30):
        torch.save(job.state(), f"out/{{name}}-{{step}}.pt")
"""
    project.go(script, faults="a:kill@25")
    assert outcomes(project) == [None, "wrong", None] and "b20" not in project.said("start")[-1:]
    assert project.said("end")[-1] == "b30 after 30 updates"


def test_it_reaches_the_trainer_in_a_shell_script_and_no_later_command(project):
    train = shlex.join(
        map(str, project.script(PLAIN.replace("job =", "print('got', parser.parse_args().resume)\njob =")))
    )
    project.env["FAULTS"] = "kill@25"
    result = project.train(command=["sh", "-c", f"{train} && {train}"], check=0)
    assert [line.endswith("last.pt") for line in result.out.splitlines() if "got" in line] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("overrides", "arguments", "origin"),
    [(["resume_args=never"], [], None), ([], ["--resume=out/last.pt"], 20)],
    ids=["turned off", "it resumes by itself"],
)
def test_nothing_is_guessed(project, overrides, arguments, origin):
    result = project.go(PLAIN, *overrides, faults="kill@25", arguments=arguments)
    assert project.origins == [None, origin] and "uess" not in result.err.replace(str(project.cwd), "")


def test_a_bug_does_not_discredit_the_guess_for_the_next_launch(project):
    script = PLAIN.replace(
        "job =", "assert not os.path.exists('struck-kill@25-0') or os.path.exists('fix')\njob ="
    )
    project.go(script, faults="kill@25", check=1)
    (project.cwd / "fix").touch()
    project("resume", project.run_dir, check=0)
    assert (outcomes(project), project.origins[-1]) == ([None, "wrong", None, "confirmed"], 20)
