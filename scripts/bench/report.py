"""Times `launch status` on 1,000 runs and `launch report` on a million steps.

The runs are ledgers made from records. `squeue` is a stand-in that answers at once and counts its calls.
"""

import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from launcher.checkpoints.schema import Checkpoint
from launcher.config.compose import compose
from launcher.diagnosis.result import Diagnosis, Line
from launcher.policy.rules import Decision
from launcher.run import provenance
from launcher.run.records import Began, Decided, Ended, Finished, Opened, Progress, Started, Submitted
from launcher.shared.loss_curve import LOSS
from launcher.shared.paths import RunFolder

RUNS, STEPS, REPEATS = 1000, 1_000_000, 5
FAILS_AT, BACK_TO = 400_000, 380_000


def write_run(path, settings, job_id, ended):
    """A NaN, a rollback, and a second attempt that has finished or is under way."""
    evidence = [Line("FloatingPointError: loss is nan", 8, "rank-0.err")] * 5
    cut = {"lr_scale": 0.5}
    records = [
        Opened("bench", ["--", "train.py"], swept={"seed": path.name}, provenance=settings),
        Submitted(job_id),
        Started(["node1"], 1, 0.0, job_id),
        Began(1),
        Finished(1, Diagnosis("nan_loss", evidence[0].text, 0, "node1", evidence=evidence), FAILS_AT),
        Decided(Decision("rollback", "the first rung", cut)),
        Began(2, cut, Checkpoint("a", BACK_TO, "last.pt")),
    ]
    if ended:
        records += [Finished(2, None, STEPS, 0.1, applied=list(cut), watched=True), Ended("succeeded", "", 0)]
    folder = RunFolder(path)
    path.mkdir(parents=True)
    folder.ledger.write_bytes(msgspec.json.Encoder().encode_lines(records))
    folder.progress.write_bytes(msgspec.json.encode(Progress(time.time(), 2, 500_000, STEPS, 0.2, 3.0)))
    for number in (1, 2):
        folder.attempt(number).path.mkdir(parents=True)
        for kind in ("out", "err"):
            folder.attempt(number).rank(0, kind).write_text("a line\n")
    return folder


def timed(*arguments):
    """Medians, from the start of the process to its end."""
    wall, cpu = [], []
    for _ in range(REPEATS):
        before = os.times()
        subprocess.run([sys.executable, "-m", "launcher", *arguments], check=True, stdout=subprocess.DEVNULL)
        after = os.times()
        wall.append(after.elapsed - before.elapsed)
        cpu.append(
            after.children_user + after.children_system - before.children_user - before.children_system
        )
    return f"{statistics.median(wall):.2f} s ({statistics.median(cpu):.2f} s of CPU)"


def main(root):
    settings = provenance.collect(compose(["--", "true"]).plans[0])
    for index in range(RUNS):
        write_run(root / "sweep" / str(index), settings, f"7_{index}", ended=index % 2 == 0)
    (root / "queue").write_text("".join(f"7_{index}|RUNNING|None\n" for index in range(1, RUNS, 2)))
    (root / "squeue").write_text('#!/bin/sh\ncd "$(dirname "$0")"; echo >>calls; cat queue\n')
    (root / "squeue").chmod(0o755)
    os.environ["PATH"] = f"{root}:{os.environ['PATH']}"

    print(f"status, one run: {timed('status', root / 'sweep/0')}")
    for options in ([], ["--json"]):
        (root / "calls").write_text("")
        took = timed("status", *options, root / "sweep")
        calls = len((root / "calls").read_text()) / REPEATS
        print(f"{' '.join(['status', *options])}, {RUNS:,} runs: {took}, {calls:g} call of squeue")

    folder = write_run(root / "long", settings, "8", ended=True)
    noise = random.Random(0)
    for number, steps in ((1, range(1, FAILS_AT + 1)), (2, range(BACK_TO + 1, STEPS + 1))):
        losses = (LOSS.pack(step, 15 - math.log(step) + noise.gauss(0, 0.1)) for step in steps)
        folder.attempt(number).losses.write_bytes(b"".join(losses))
    took = timed("report", folder.path)
    print(f"report, {STEPS:,} steps: {took}, {folder.report.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
