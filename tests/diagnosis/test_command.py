"""`launch diagnose`, and its page in the manual."""

import gzip
import json
import os
import re
import subprocess
import sys

import pytest
from harness import ROOT
from ledgers import failed, recovered, write
from logs import OOM, PEER, slurm, steps, traceback

from launcher.cli.diagnose import main
from launcher.diagnosis.classes import CLASSES
from launcher.diagnosis.result import Diagnosis
from launcher.run.ledger import Ledger
from launcher.run.records import Began, Ended, Finished, Opened
from launcher.shared.paths import RunFolder
from launcher.util import yamlfile


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))

    def run(files, *arguments, status=0):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        assert main(list(arguments)) == status
        out = capsys.readouterr().out
        return [json.loads(line) for line in out.splitlines()] if "--json" in arguments else out

    return run


def test_one_line_per_file_in_order_even_if_unreadable(run):
    answers = run({"a": traceback(OOM), "b": steps(0, 3)}, "b", "gone", "--json", "a", status=2)
    assert [(a["file"], a["class"]) for a in answers] == [
        ("b", "none"),
        ("gone", "unknown"),
        ("a", "cuda_oom"),
    ]
    assert "Cannot read gone" in answers[1]["summary"]
    assert answers[2]["evidence"][-1] == {"line": 6, "text": OOM, "file": None}
    assert answers[2]["rank"] is None and answers[2]["related"] == [] and answers[2]["advice"]


def test_a_folder_of_ranks_is_one_answer(run):
    text = run(
        {"job/rank0.log": traceback(PEER), "job/rank1.log": traceback(OOM), "job/empty.err": ""}, "job"
    )
    for words in (
        "job: cuda_oom",
        "rank 1",
        "train.py:11: step(batch)",
        "rank1.log:6: ",
        "closed by peer",
        "Halve",
    ):
        assert words in text


def test_a_folder_of_jobs_is_one_answer_each(run):
    files = {"slurm-1.out": steps(0, 3), "slurm-1.err": traceback(OOM), "slurm-2.out": slurm(), "a.py": OOM}
    answers = run(files, "--json", ".")
    assert [(a["file"], a["class"]) for a in answers] == [
        (". (job 1)", "cuda_oom"),
        (". (job 2)", "cancelled"),
    ]


def test_only_torchruns_last_attempt_counts(run):
    files = {"attempt_0/0/stderr.log": traceback(OOM), "attempt_1/3/stderr.log": traceback("KeyError: 1")}
    assert [(a["class"], a["rank"]) for a in run(files, "--json", ".")] == [("user_error", 3)]


def test_a_folder_without_logs(run):
    assert "no log" in run({}, ".")


def test_a_run_of_ours_is_read_from_its_ledger(run, tmp_path):
    ledger = Ledger(RunFolder(tmp_path))
    for record in (Opened(name="a", arguments=[]), Began(number=1), Finished(1, Diagnosis("hang", rank=1))):
        ledger.write(record)
    assert [(a["class"], a["rank"]) for a in run({}, "--json", ".")] == [("hang", 1)]


def test_a_sweep_is_one_answer_for_each_run(run, tmp_path):
    first = write(tmp_path / "sweep/0", failed()).attempt(1)
    second = write(tmp_path / "sweep/1", recovered()).attempt(2)
    for attempt, text in ((first, traceback("KeyError: 'lr'")), (second, steps(0, 3))):
        attempt.path.mkdir(parents=True)
        attempt.rank(0, "err").write_text(text)
    answers = [(a["file"], a["class"]) for a in run({}, "--json", "sweep")]
    assert answers == [("sweep/0", "user_error"), ("sweep/1", "none")]


def test_a_launch_that_gave_up_before_its_first_attempt_did_fail(run, tmp_path):
    write(tmp_path, [*recovered(), Opened("toy", []), Ended("failed", "sbatch refused the job", 2)])
    assert [(a["class"], a["summary"]) for a in run({}, "--json", ".")] == [
        ("unknown", "sbatch refused the job")
    ]


@pytest.mark.parametrize("folder", ["conf/launcher", "config/launcher"])
def test_users_signatures_are_found(run, folder):
    files = {
        f"{folder}/signatures/site.yaml": "- {name: a, class: io_error, match: evicted}",
        "a": "evicted\n",
    }
    assert run(files, "--json", "a")[0]["class"] == "io_error"


def test_standard_input_with_neither_torch_nor_hydra(tmp_path):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "launcher", "diagnose", "-"],
        input=gzip.compress(traceback(f"{OOM} █").encode()),
        capture_output=True,
        cwd=tmp_path,
        env={**os.environ, "XDG_CONFIG_HOME": str(tmp_path), "PYTHONIOENCODING": "ascii"},
        check=True,
    )
    imported = set(re.findall(r"\| +(\w+)", done.stderr.decode()))
    assert done.stdout.startswith(b"-: cuda_oom")
    assert "re2" in imported and not imported & {"torch", "hydra", "omegaconf"}


def test_the_manuals_table_has_every_class_with_its_remedies():
    page = (ROOT / "docs" / "reference" / "classes.md").read_text()
    table = dict(
        re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", page.split("## Classes")[1].split("\n## ")[0], re.M)
    )
    assert set(table) == set(CLASSES)
    ladders = yamlfile.read(ROOT / "conf" / "policy" / "default.yaml")["ladders"]
    for cls, cell in table.items():
        rungs = [rung for rung in ladders.get(cls) or [] if "under_bf16" not in rung.get("when", [])]
        remedies = {name.split(":")[0] for rung in rungs for name in rung.get("remedies", [])}
        assert set(re.findall(r"`(\w+)`", cell)) == remedies, cls
