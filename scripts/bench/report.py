"""Times `launch status` on 1,000 runs and `launch report` on a million steps and on a sweep of 300.

The runs are ledgers made from records. `squeue` is a stand-in that answers at once and counts its calls.
Given a folder, it only makes that sweep there, to be looked at.
"""

import io
import itertools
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
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from launcher.checkpoints.schema import Checkpoint
from launcher.config.compose import compose
from launcher.diagnosis.advice import advice
from launcher.diagnosis.result import Diagnosis, Line
from launcher.policy.rules import Decision
from launcher.run import provenance
from launcher.run.records import Began, Decided, Ended, Finished, Opened, Progress, Started, Submitted
from launcher.shared.loss_curve import LOSS
from launcher.shared.paths import RunFolder

RUNS, STEPS, REPEATS = 1000, 1_000_000, 5
FAILS_AT, BACK_TO = 400_000, 380_000
SWEEP_STEPS, LOG_EVERY = 10_000, 10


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


def sweep_records(index, swept):
    """The highest rate diverges, and the next does until it is halved. A few meet a bug, or a preemption."""
    cut, half = {"lr_scale": 0.5}, SWEEP_STEPS // 2
    nan = Diagnosis("nan_loss", f"Non-finite at step {half}", advice=advice("nan_loss"))
    bug = Diagnosis("user_error", "KeyError: 'bias'", where="train.py:31", advice=advice("user_error"))
    fault = {"0.1": nan, "0.03": nan}.get(swept["lr"]) or (Diagnosis("preempted") if index % 9 == 0 else None)
    records = [Opened("bench", ["--", "train.py"], swept=swept, time=0), Began(1, time=0)]
    if (swept["width"], swept["decay"]) == ("64", "0"):
        return [*records, Finished(1, bug, time=5), Ended("failed", "a restart cannot help", 1)]
    applied = cut if fault is nan else {}
    if fault:
        records += [
            Finished(1, fault, half, first_step_time=5, time=500),
            Decided(Decision("rollback" if applied else "requeue", "", applied)),
            Began(2, applied, Checkpoint("a", half - 500, "last.pt"), time=510),
        ]
    last = Finished(1 + bool(fault), None, SWEEP_STEPS, applied=list(applied), watched=True, time=1000)
    last.doubts = ["The loss rose after step 9,000 and stayed up."] * (index % 41 == 7)
    if swept["lr"] == "0.1":
        last.diagnosis, last.step, last.doubts = nan, half + 1000, []
        return [*records, last, Ended("failed", "no remedy is left", 1)]
    return [*records, last, Ended("succeeded", "", 0)]


def event_file():
    """Four thousand scalars. Every run gets the same, as writing them takes longer than reading them."""
    data = io.BytesIO()
    for step, tag in itertools.product(range(0, SWEEP_STEPS, LOG_EVERY), ("lr", "norm", "speed", "memory")):
        event = Event(wall_time=step + 1, step=step)
        event.summary.value.add(tag=f"train/{tag}", simple_value=1 / (step + 1))
        RecordWriter(data).write(event.SerializeToString())
    return data.getvalue()


def write_sweep(root):
    """Each of 300 runs has 10,000 losses, an event file and a CSV file of 1,000 rows."""
    rates = ("0.1", "0.03", "0.01", "0.003", "0.001")
    grid = itertools.product(rates, (64, 128, 256, 512), (0, 0.01, 0.1), range(5))
    noise, events = random.Random(0), event_file()
    for index, values in enumerate(grid):
        swept = dict(zip(("lr", "width", "decay", "seed"), map(str, values), strict=True))
        folder, records = RunFolder(root / str(index)), sweep_records(index, swept)
        speed, floor, start = float(swept["lr"]) / 5, 20 / values[1] + values[2] + noise.random() / 20, 0
        for finished in (record for record in records if isinstance(record, Finished)):
            steps = range(start + 1, (finished.step or 0) + 1)
            losses = [floor + 3 / (1 + speed * step) + noise.gauss(0, 0.03) for step in steps]
            folder.attempt(finished.number).path.mkdir(parents=True)
            folder.attempt(finished.number).losses.write_bytes(b"".join(map(LOSS.pack, steps, losses)))
            start = SWEEP_STEPS // 2 - 500
        folder.ledger.write_bytes(msgspec.json.Encoder().encode_lines(records))
        if losses:
            logged = list(zip(steps, losses, strict=True))[::LOG_EVERY]
            rows = "".join(f"{step},{loss + 0.1},{math.exp(-loss)}\n" for step, loss in logged)
            (folder.path / "metrics.csv").write_text(f"step,val/loss,val/acc\n{rows}")
            (folder.path / "events.out.tfevents.1").write_bytes(events)


def timed(*arguments, repeats=REPEATS):
    """Medians, from the start of the process to its end."""
    wall, cpu = [], []
    for _ in range(repeats):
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

    write_sweep(root / "grid")
    first, again = timed("report", root / "grid", repeats=1), timed("report", root / "grid")
    size = RunFolder(root / "grid").report.stat().st_size / 1000
    print(f"report, 300 runs: {again}, {size:.0f} kB; the first time, with each run's own page, {first}")


if __name__ == "__main__" and sys.argv[1:]:
    write_sweep(Path(sys.argv[1]))
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
