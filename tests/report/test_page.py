import html
import math
import re
import shutil
import subprocess

import pytest
from ledgers import failed, opening, recovered, write

from launcher.cli.main import main
from launcher.report import chart, timeline
from launcher.run.records import Began, Ended, Finished, Noted, Opened
from launcher.run.status_check import survey_under

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "</pre><script>document.title = 'ran'</script><img src=x> \x1b[31mred\x07"
AS_TEXT = r"</pre><script>document.title = 'ran'</script><img src=x> \x1b[31mred\x07"
LOSSES = {
    1: [(step, 1 / step if step < 75 else 10.0 ** (step - 70)) for step in range(1, 80)] + [(80, math.nan)],
    2: [(step, 1 / step) for step in range(61, 101)],
}


def report(path):
    assert main(["report", str(path)]) == 0
    return (path / "report.html").read_text()


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<style.*?</style>|<[^>]*>", " ", page, flags=re.S)).split())


def test_the_page_of_a_recovery(tmp_path):
    page = report(write(tmp_path, recovered(), LOSSES).path)
    text = text_of(page)
    assert (
        text.index("Finished at step 100")
        < text.index("learning rate ×0.5, from step 60")
        < text.index("Loss")
    )
    for part in ("lost work 20s", "queue 1m 40s", "train.py:7", "loss is nan", "apply=[lr_scale:0.5]"):
        assert part in text
    assert "<svg" in page and not re.search(r"<script|<link|src=|url\(|@import", page)


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_in_a_browser_markup_and_escapes_from_a_log_are_text(tmp_path):
    folder = write(tmp_path / "run", [*recovered(MARKUP), Noted(MARKUP)], LOSSES)
    report(folder.path)
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run"]
    options += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [
        CHROMIUM,
        *options,
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        folder.report.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    assert "<title>toy: report</title>" in dom and "<svg" in dom
    assert "<script" not in dom and "<img" not in dom and "\x1b" not in dom
    assert text_of(dom).count(AS_TEXT) == 3  # the error, the evidence and the note


def test_the_curve_is_split_where_the_run_went_back(tmp_path):
    folder = write(tmp_path, recovered(), LOSSES)
    first, second = chart.curves(folder, timeline.stretches(survey_under(tmp_path)[0].run))
    assert (first.kept[-1][0], first.abandoned[0][0], first.abandoned[-1][0]) == (60, 60, 79)
    assert (second.kept[0][0], second.abandoned) == (61, [])


def test_a_long_curve_is_thinned_and_keeps_its_spike(tmp_path):
    losses = [(step, 50.0 if step == 31_337 else 1.0) for step in range(1, 50_001)]
    folder = write(tmp_path, [*opening(), Began(1), Finished(1, step=50_000)], {1: losses})
    [curve] = chart.curves(folder, timeline.stretches(survey_under(tmp_path)[0].run))
    assert (31_337, 50.0) in curve.kept and len(curve.kept) <= 2 * chart.BUCKETS + 2


@pytest.mark.parametrize(
    "values", [[], [1.0], [0.0, 0.0], [math.nan, math.inf], [-1e300, 1e300], [1e-320, 0]]
)
def test_odd_losses_still_make_a_page(tmp_path, values):
    records = [*opening(), Began(1), Finished(1, step=len(values)), Ended("succeeded", "", 0)]
    assert "unverified" in report(write(tmp_path, records, {1: list(enumerate(values, 1))}).path)


def test_a_sweep_links_its_runs_and_groups_their_failures(tmp_path):
    write(tmp_path / "0 #a", recovered(swept={"lr": "<b>"}), LOSSES)
    write(tmp_path / "1", failed(swept={"lr": "1"}))
    write(tmp_path / "2", failed(swept={"lr": "2"}))
    write(tmp_path / "3", [Opened("toy", [])])
    page = report(tmp_path)
    assert set(re.findall(r'href="\./(.*?)/report.html"', page)) == {"0%20%23a", "1", "2", "3"}
    assert len(list(tmp_path.glob("*/report.html"))) == 4
    text = text_of(page)
    assert "4 runs: 2 failed, 1 pending, 1 succeeded" in text and "<b>" in text
    text = text.partition("by cause")[2]
    assert text.index("user_error") < text.index("Ended 2 runs: 1 , 2") < text.index("nan_loss")


def test_a_page_replaces_ours_and_never_the_users(tmp_path):
    folder = write(tmp_path / "run", failed())
    assert report(folder.path) == report(folder.path)
    (tmp_path / "report.html").write_text("mine")
    assert main(["report", str(tmp_path)]) == 2
    assert (tmp_path / "report.html").read_text() == "mine"
