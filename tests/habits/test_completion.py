"""`launch completion` and `launch --version`."""

import subprocess
import sys

import pytest

from launcher import __version__
from launcher.cli.completion import offers
from launcher.cli.main import main


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("st", "status stop stop_signal="),
        ("nproc=2 st", "stop_signal="),
        ("slu", "slurm."),
        ("slurm.par", "slurm.parallel= slurm.partition="),
        ("policy", "policy. policy="),
        ("policy.collapse=", "policy.collapse=rollback policy.collapse=warn"),
        ("-m warm=true,f", "warm=true,false"),
        ("+", "+env. +recipe= +vars."),
        ("+recipe=dinov2_t", "+recipe=dinov2_tiny"),
        ("--config-dir more +recipe=m", "+recipe=mine"),
        ("resume run exec", "executor="),
        ("logs --", "--attempt --follow --help --rank"),
        ("logs st", ""),
        ("-- train.py st", ""),
        ("'name=a st", ""),
    ],
)
def test_what_is_offered(line, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "more/recipe").mkdir(parents=True)
    (tmp_path / "more/recipe/mine.yaml").touch()
    assert offers(f"launch {line}") == expected.split()


def test_bash_is_given_what_follows_the_equals_sign(launch):
    script = """
        eval "$(launch completion bash)"
        COMP_LINE='launch executor=sl -- train.py' COMP_POINT=18
        _launch launch sl =
        echo "${COMPREPLY[@]}"
    """
    assert subprocess.check_output(["bash", "-c", script], env=launch.env, text=True) == "slurm\n"


def test_a_tab_does_not_wait_for_hydra():
    script = "import sys; from launcher.cli.completion import offers; offers('launch n'); print(*sys.modules)"
    assert "hydra" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_the_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"launch {__version__}\n"
