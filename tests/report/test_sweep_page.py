"""The report of a sweep: whose values it shows, how far it trusts them, and what it advises."""

import html
import math
import os
import re
import shutil
import subprocess

import pytest
from ledgers import failed, opening, recovered, write

from launcher.cli.main import main
from launcher.report import page, sweep_advice, sweep_chart, sweep_results
from launcher.report.final_advice import RATE_IS_FIXED, parting_advice
from launcher.run.records import Began, Ended, Finished, Opened
from launcher.run.status_check import survey_under
from launcher.shared import metric_files

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "</script><img src=x>"


def finished(doubts=(), **swept):
    last = Finished(1, step=10, watched=True, doubts=list(doubts))
    return [*opening(swept=swept), Began(1, time=100), last, Ended("succeeded", "", 0)]


def log(folder, attempt, path, text):
    """Appends to a table as that attempt would, with the note that the probe makes."""
    path = folder.path / path
    path.parent.mkdir(parents=True, exist_ok=True)
    folder.attempt(attempt).path.mkdir(parents=True, exist_ok=True)
    size = path.stat().st_size if path.exists() else 0
    noted = metric_files.MetricFile(str(path), size, size and metric_files.checksum(str(path), size))
    metric_files.add(folder.attempt(attempt), noted)
    with path.open("a") as file:
        file.write(text)


def results(root):
    statuses = survey_under(root)
    return sweep_results.results(statuses, root, sweep_results.shared_files(statuses))


def values(root):
    return {each.row.name: {name: got.value for name, got in each.values.items()} for each in results(root)}


def test_nothing_of_a_rolled_back_branch_counts(tmp_path):
    losses = {1: [(step, 1.0 if step <= 60 else 9.0) for step in range(1, 81)], 2: []}
    losses[2] = [(step, 0.5) for step in range(61, 101)]
    versions, appended = write(tmp_path / "a", recovered(), losses), write(tmp_path / "b", recovered())
    log(versions, 1, "csv/version_0/metrics.csv", "step,acc,best\n70,0.9,0.9\n")
    log(versions, 2, "csv/version_1/metrics.csv", "step,acc\n65,0.5\n")
    log(appended, 1, "log.csv", "step,acc,best\n70,0.9,0.9\n75,0.")
    log(appended, 2, "log.csv", "65,0.5,\n")
    assert values(tmp_path) == {"a": {"training loss": 0.5, "acc": 0.5}, "b": {"acc": 0.5}}
    first = results(tmp_path)[0]
    assert (first.standing, first.lost_steps) == ("changed", 20)
    assert {loss for _, loss in first.curve} == {1.0, 0.5}


def test_a_run_gets_only_its_own_files(tmp_path):
    root = tmp_path / "sweep"
    a, b = write(root / "a", finished()), write(root / "b", finished())
    log(a, 1, tmp_path / "a.csv", "step,own\n1,1\n")
    log(b, 1, tmp_path / "b.csv", "step,overwritten\n1,1\n")
    os.utime(tmp_path / "b.csv", (0, b.ledger.stat().st_mtime + 100))
    for folder in (a, b):
        log(folder, 1, tmp_path / "all.csv", "step,shared\n1,1\n")
    (b.path / "link.csv").symlink_to(tmp_path / "a.csv")
    for split in ("train", "val"):
        (b.path / f"{split}.csv").write_text(f"step,loss\n1,{len(split)}\n")
    assert values(root) == {"a": {"own": 1}, "b": {"train.csv: loss": 5, "val.csv: loss": 3}}
    assert main(["report", str(root)]) == 0
    assert f"Several runs wrote {tmp_path}/all.csv" in (root / "report.html").read_text()


def test_kept_measurements_follow_the_files(tmp_path):
    folder = write(tmp_path / "a", finished())
    log(folder, 1, "log.csv", "step,acc,loss\n1,0.5,nan\n")
    for _ in range(2):
        assert repr(values(tmp_path)) == repr({"a": {"acc": 0.5, "loss": math.nan}})
    log(folder, 1, "log.csv", "2,0.75,1\n")
    assert values(tmp_path) == {"a": {"acc": 0.75, "loss": 1}}


def four_runs(root):
    runs = finished(lr="1e-3"), finished(["It rose."], lr=MARKUP), failed(swept={"lr": "1"}), recovered()
    for number, (records, acc) in enumerate(zip(runs, (0.5, 0.99, 0.98, 0.75), strict=True)):
        folder = write(root / str(number), records, {1: [(1, 2.0), (2, 1.0)]})
        last = sum(isinstance(record, Began) for record in records)
        log(folder, last, "log.csv", f"step,acc,{MARKUP}\n1,{acc},1\n")
        folder.attempt(last).returned_numbers.write_text(str(number))


def test_only_final_values_are_extremes(tmp_path):
    four_runs(tmp_path)
    low, high = sweep_results.extremes(results(tmp_path), "acc")
    assert (low.value, high.value, high.as_asked.value) == (0.5, 0.75, 0.5)
    returned = {name: each.get("returned") for name, each in values(tmp_path).items()}
    assert returned == {"0": 0, "1": 1, "2": None, "3": 3}


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_in_a_browser_doubtful_values_sort_last_and_text_stays_text(tmp_path):
    four_runs(tmp_path / "sweep")
    assert main(["report", str(tmp_path / "sweep")]) == 0
    # The page's policy admits its own script alone, so the clicks come from a page around it.
    (tmp_path / "user.html").write_text("""<iframe src="sweep/report.html" onload="
        const inner = this.contentDocument;
        const heading = [...inner.querySelectorAll('#runs th')].find(th => th.textContent.trim() == 'acc');
        heading.click(); heading.click();
        document.body.textContent = [...inner.querySelectorAll('#runs tbody tr')].map(
            row => row.cells[heading.cellIndex].textContent).join(' ')
            + `|${inner.images.length}|${inner.querySelector('#runs').textContent}`"></iframe>""")
    options = "--headless --no-sandbox --disable-gpu --disable-dev-shm-usage --no-first-run --dump-dom"
    command = [CHROMIUM, *options.split(), "--disable-background-networking"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"]
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "user.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    order, images, table = html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]).split("|")
    assert (order, images, table.count(MARKUP)) == ("0.75 0.5 (0.99) (0.98)", "0", 2)


def test_each_cause_has_its_own_runs_pattern_and_advice(tmp_path):
    for number, lr in enumerate(("0.001", "0.01", "0.1", "1", "3", "10", "30")):
        swept = {"swept": {"lr": lr}}
        kinds = [finished(lr=lr)] * 2 + [recovered(**swept)] * 2 + [failed(**swept)] * 2
        write(tmp_path / str(number), [*kinds, failed(text="NameError: x", **swept)][number])
    bug, other_bug, nan = sweep_advice.causes(results(tmp_path), ["lr"])
    assert [[run.row.name for run in each.ended] for each in (bug, other_bug, nan)] == [["4", "5"], ["6"], []]
    assert bug.patterns == ["It struck only runs with lr of 3 or more: 2 of the 3 of that kind."]
    assert [text for text, _ in bug.advice] == ["Fix the line."]
    assert [(text, len(runs)) for text, runs in nan.cures] == [
        ("learning rate ×0.5 (apply=[lr_scale:0.5])", 2)
    ]


def test_a_swept_learning_rate_is_not_to_be_halved(tmp_path):
    write(tmp_path, failed("nan_loss", forbidden=["lr_scale"]))
    assert parting_advice(survey_under(tmp_path)[0].run) == RATE_IS_FIXED


def test_a_hydra_sweeps_page_is_at_its_root_and_grows_with_it(tmp_path):
    (tmp_path / "multirun.yaml").touch()
    for count, name in enumerate(("a/0", "b/0"), 1):
        opened = Opened("toy", ["--", "python", "hydra.launcher.job=x"], swept={"k": name})
        page.write_sweep_if_over(write(tmp_path / name, [opened, *finished()[1:]]).path.parent)
        assert f": {count} succeeded" in (tmp_path / "report.html").read_text()
    assert not list(tmp_path.glob("*/report.html"))


@pytest.mark.parametrize("losses", [[0.0], [1.0, 1.0], [-5.0, 1e99], [1e-320, 0.0], [1e-90, 1e90], [3, 1e-3]])
@pytest.mark.parametrize("is_final", [True, False])
def test_odd_curves_stay_inside_the_plot(losses, is_final):
    plot = sweep_chart.plot([list(enumerate(losses, 1)), []], [is_final, False])
    tops = [*map(int, plot.paths[0][1:-2].split()[1::2]), *(top for top, _ in plot.losses)]
    assert plot.losses and all(0 <= top <= sweep_chart.HEIGHT for top in tops)
