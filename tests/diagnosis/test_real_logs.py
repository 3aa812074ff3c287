"""What the installed torch really prints, and the labelled public logs where they are at hand."""

import csv
import subprocess

import pytest
from harness import PYTHON, ROOT, TRAINERS
from logs import diagnose

SHARED = ROOT.parent / "shared" / "logs"


def test_errors_of_the_installed_torch(tmp_path):
    subprocess.run([PYTHON, TRAINERS / "real_errors.py", tmp_path], check=True)
    answers = {log.stem: diagnose(log.read_bytes()) for log in tmp_path.glob("*.log")}
    assert len(answers) > 15
    assert {name: a.cls for name, a in answers.items()} == {name: name.split("-")[0] for name in answers}
    assert all(answer.where.startswith("real_errors.py:") for answer in answers.values())


@pytest.mark.skipif(
    not SHARED.is_dir(), reason="the labelled logs belong to their authors and are not shipped"
)
@pytest.mark.parametrize("made", [False, True])
def test_labelled_logs(made):
    with (SHARED / "labels.tsv").open() as table:
        rows = list(csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE))
    rows = [row for row in rows if row["file"].startswith("made/") == made]
    answers = [(row, diagnose((SHARED / row["file"]).read_bytes())) for row in rows]
    misses = [row for row, answer in answers if answer.cls not in row["classes"].split(",")]
    assert len(misses) <= 0.03 * len(rows), misses
    assert not [row for row in misses if row["classes"].startswith("none") or "motivating" in row["file"]]
    ranks = [row["rank"] == str(answer.rank) for row, answer in answers if row["rank"]]
    assert sum(ranks) >= 0.9 * len(ranks)
