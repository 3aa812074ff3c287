"""Measures what the launcher costs a healthy run, beside the same work without it.

The two take turns within one run. The whole job is job.py, with warm restarts and autosaves on, and its
weights are compared too. The other rows, but for `status` and `diagnose`, run one process of chores.py, which
keeps its tape but is too short for an autosave.

A step is a tiny one, begun every 20 ms after 50 steps of warm-up, and the share is the CPU time that the
probe adds, over 20 ms. The probe checks the model more often early in a run, so measure a second length
with --scale 4. A save is the median of three torch.save calls to one path, each followed by fsync; the bare
one overwrites its file and ours writes a new one. The supervisor's CPU time and resident memory are those
of its own process, without the fork server.
"""

import json
import sys
import time
from contextlib import suppress
from statistics import median

import psutil
from stopwatch import (
    HERE,
    JOB,
    LAUNCH,
    TORCHRUN,
    free_port,
    give_up,
    in_turns,
    parser_for,
    print_row,
    scratch,
    start,
    timed,
)

CHORES = [sys.executable, HERE / "chores.py"]
SUPERVISED = [*LAUNCH, "run_dir=run", "--"]
WITHOUT_AUTOSAVES = [*LAUNCH, "run_dir=run", "autosave.every=1h", "--"]  # but with the tape
SMALL_LOG = """step 1 loss 2.3
Traceback (most recent call last):
  File "train.py", line 9, in <module>
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.
"""


def checked(argv, folder):
    seconds, status = timed(argv, folder)
    if status:
        give_up(" ".join(map(str, argv)), folder)
    return seconds


def side_by_side(measure, repeats):
    """The medians of the figures that `measure(launched, folder)` returns: bare, then launched."""
    figures = {False: [], True: []}
    for launched in in_turns([False, True], repeats):
        with scratch() as folder:
            figures[launched].append(measure(launched, folder))
    return [{name: median(run[name] for run in runs) for name in runs[0]} for runs in figures.values()]


def chore(name, amount):
    """The supervisor's peak memory is sampled meanwhile."""

    def measure(launched, folder):
        process = start([*(WITHOUT_AUTOSAVES if launched else []), *CHORES, name, amount], folder)
        watched, memory = psutil.Process(process.pid), 0
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = max(memory, watched.memory_info().rss)
            time.sleep(0.05)
        if process.returncode:
            give_up(name, folder)
        return {**json.loads((folder / "figures.json").read_text()), "memory": memory}

    return measure


def healthy(options):
    results = set()

    def measure(launched, folder):
        torchrun = [*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}"]
        job = [JOB, folder, f"--steps={round(options.scale * options.steps)}"]
        seconds = checked([*(SUPERVISED if launched else []), *torchrun, *job], folder)
        results.add((folder / "weights").read_text())
        return {"seconds": seconds}

    bare, ours = (figures["seconds"] for figures in side_by_side(measure, options.repeats + 2))
    yield "a healthy job, start to exit", f"{bare:.2f} s", f"{ours:.2f} s", f"{ours / bare:.3f}"
    yield "its weights", "", "bit-identical" if len(results) == 1 else "DIFFERENT", ""


def probe(options):
    measure = chore("steps", round(250 * options.scale))
    bare, ours = (figures["seconds"] * 1000 for figures in side_by_side(measure, options.repeats))
    yield "CPU time of a 20 ms step", f"{bare:.3f} ms", f"{ours:.3f} ms", f"{(ours - bare) / 20:+.2%}"


def save(options):
    bare, ours = side_by_side(chore("saves", options.scale), options.repeats)
    seconds = [f"{figures['seconds']:.2f} s" for figures in (bare, ours)]
    yield f"saving {options.scale:g} GB, with fsync", *seconds, f"{ours['seconds'] / bare['seconds']:.3f}"
    yield (
        "growth of peak memory meanwhile",
        *(f"{figures['growth'] / 1e6:.0f} MB" for figures in (bare, ours)),
        "",
    )


def output(options):
    bare, ours = side_by_side(chore("prints", 3 * options.scale), options.repeats)
    seconds = [f"{figures['seconds']:.2f} s" for figures in (bare, ours)]
    yield "printing at 20 MB/s", *seconds, f"{ours['seconds'] / bare['seconds']:.3f}"
    yield "the supervisor's memory meanwhile", "", f"{ours['memory'] / 1e6:.0f} MB", ""


def quiet(options):
    with scratch() as folder:
        process = start([*SUPERVISED, *CHORES, "idles", max(2, 10 * options.scale)], folder)
        supervisor, readings = psutil.Process(process.pid), []
        for idling in (True, False):
            while (folder / "idling").exists() != idling:
                if process.poll() is not None:
                    give_up("idles", folder)
                time.sleep(0.05)
            readings.append((time.monotonic(), sum(supervisor.cpu_times()[:2])))
        process.wait()
    (began, before), (ended, after) = readings
    yield "the supervisor beside a quiet job", "", f"{(after - before) / (ended - began):.2%} of a core", ""


def verbs(options):
    with scratch() as folder:
        checked([*SUPERVISED, "true"], folder)
        (folder / "small.log").write_text(SMALL_LOG)
        for verb, subject in (("status", "run"), ("diagnose", "small.log")):
            seconds = median(checked([*LAUNCH, verb, subject], folder) for _ in range(5 * options.repeats))
            yield f"`launch {verb}`", "", f"{seconds:.3f} s", ""


def main():
    rows = {row.__name__: row for row in (healthy, probe, save, output, quiet, verbs)}
    parser = parser_for(__doc__, rows, repeats=3)
    parser.add_argument("--steps", type=int, default=250, help="of 20 ms each, in the healthy job")
    parser.add_argument("--scale", type=float, default=1.0, help="of all sizes and durations")
    options = parser.parse_args()
    print_row("Measure", "Bare", "Under `launch`", "Ratio or share", header=True)
    for row in options.rows:
        for cells in rows[row](options):
            print_row(*cells)


if __name__ == "__main__":
    main()
