"""The manual is true to the code."""

import re
import shlex

import pytest
from harness import ROOT

from launcher.cli.main import VERBS, main
from launcher.policy.remedies import CATALOGUE
from launcher.policy.rules import FACTS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def commands():
    for page in PAGES:
        for block in re.findall(r"^```(?:sh|console)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
            for line in re.findall(r"^(?:\$ )?launch (.*)", block.replace("\\\n", " "), re.MULTILINE):
                yield pytest.param(shlex.split(line, comments=True), id=f"{page.stem}: {line[:40].strip()}")


@pytest.fixture
def newcomer(launch, monkeypatch):
    """A folder with the files that the examples speak of, on a machine that seems to have SLURM."""
    tools = launch.cwd / "bin"
    tools.mkdir()
    for name in ("bin/sbatch", "on-event.sh"):
        (launch.cwd / name).write_text("#!/bin/sh\n")
        (launch.cwd / name).chmod(0o755)
    (launch.cwd / "train.py").touch()
    (launch.cwd / "slurm-4711.out").write_text(
        "slurmstepd: error: *** JOB 4711 ON n1 CANCELLED DUE TO TIME LIMIT ***"
    )
    monkeypatch.chdir(launch.cwd)
    monkeypatch.setattr(
        "launcher.command.pyxis.system_folder", lambda: None
    )  # ours may be the system's Python
    monkeypatch.setenv("HOME", launch.env["HOME"])
    monkeypatch.setenv("PATH", f"{tools}:{launch.env['PATH']}")
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    return launch


@pytest.mark.parametrize("arguments", list(commands()))
def test_a_command_of_the_manual_works(arguments, newcomer, capfd):
    """Those that would train are rehearsed with dry_run."""
    if arguments[0] == "resume":
        newcomer(f"run_dir={arguments[1]}", "policy=observe", "--", "false", check=1)
        arguments = [*arguments, "dry_run=true"]
    elif arguments[0] == "check":
        arguments = ["check", "dry_run=true", *arguments[1:]]
    elif arguments[0] not in VERBS:
        arguments = ["dry_run=true", *arguments]
    status, printed = main(arguments), capfd.readouterr()
    if any(word.startswith("vars.checkout=") for word in arguments):  # which the reader has, and we do not
        assert status == 2 and "vars.checkout" in printed.err
    else:
        assert status == 0, printed.err


def test_the_example_policy_works(newcomer):
    (example,) = re.findall(r"```yaml\n(# (\S+), for (\S+)\n.*?)```", page("reference/remedies"), re.DOTALL)
    text, path, override = example
    (newcomer.cwd / path).parent.mkdir(parents=True)
    (newcomer.cwd / path).write_text(text)
    assert main([override, "dry_run=true", "--", "train.py"]) == 0


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def test_remedies_and_facts_are_listed_as_they_are():
    for name, remedy in CATALOGUE.items():
        row = rf"^\| `{name}\b.*\| {'yes' if remedy.numerics else 'no'} \|$"
        assert re.search(row, page("reference/remedies"), re.MULTILINE), name
    for name, meaning in FACTS.items():
        assert f"| `{name}` | {meaning} |" in page("reference/remedies")


def test_links_lead_somewhere_and_every_page_is_linked():
    linked = {
        (source.parent / target).resolve()
        for source in PAGES
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", source.read_text())
    }
    assert [target for target in linked if not target.exists()] == []
    assert set(PAGES[1:]) <= linked
