"""Measures what autosaves are worth to a job that never saves, and what a dry step costs.

In the goodput row job.py takes 3,000 steps of 20 ms on two ranks and never saves. Every 10 s from the start,
its last rank gets SIGKILL. Times are from start to exit. The peers begin at step 0 each time, so they get
twice the undisturbed time and are then ended.

In the dry row resnet.py is killed near its end and fast-forwarded, on one thread. The figures are the median
times from one step to the next, real and dry, with the loader's work.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from statistics import median

import psutil
from restart import NAMES, PACE, command
from stopwatch import HERE, JOB, LAUNCH, give_up, parser_for, print_row, scratch, start, timed


def under_fire(contender, options, period, patience):
    """The seconds until the job was done, or None, and how often it was killed."""
    with scratch() as folder:
        job = [JOB, folder, f"--steps={round(options.seconds / PACE)}", "--save-every=0"]
        env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if contender in ("max-restarts", "ft") else {}
        began, process = time.monotonic(), start(command(contender, folder, job, options, False), folder, env)
        for kills in itertools.count():
            with suppress(subprocess.TimeoutExpired):
                process.wait(began + (kills + 1) * period - time.monotonic())
                break
            if time.monotonic() - began > patience:
                process.terminate()
                process.wait()
                break
            with suppress(psutil.Error, ValueError, OSError):
                rank = psutil.Process(int((folder / "pid").read_text()))
                if rank in psutil.Process(process.pid).children(recursive=True):
                    rank.kill()
        is_done = "done" in (folder / "timeline").read_text()
        return time.monotonic() - began if is_done else None, kills


def goodput(options):
    undisturbed, _ = under_fire("fresh", options, 10 * options.seconds, 10 * options.seconds)
    print_row("Never saves, killed every 10 s", "Seconds", "Kills", "Undisturbed ÷ actual", header=True)
    print_row("torchrun, undisturbed", f"{undisturbed:.1f}", "0", "1")
    peers = ["max-restarts", *(["ft"] if options.ft_python else [])]
    for contender in ["warm"] * options.repeats + peers:
        seconds, kills = under_fire(contender, options, 10, 2 * undisturbed)
        figures = (f"{seconds:.1f}", f"{undisturbed / seconds:.3f}") if seconds else ("unfinished", "0")
        print_row(NAMES[contender], figures[0], str(kills), figures[1])


def dry(options):
    print_row("ResNet-18", "Real step, ms", "Dry step, ms", "Dry ÷ real", header=True)
    for pixels, batch, steps in ((224, 16, 22), (32, 32, 102)):
        with scratch() as folder, tempfile.NamedTemporaryFile("r", dir="/dev/shm") as file:
            job = [sys.executable, HERE / "resnet.py", pixels, batch, steps, file.name]
            if timed([*LAUNCH, f"autosave.every={steps - 2}", "--", *job], folder)[1]:
                give_up("resnet.py", folder)
            attempts = itertools.groupby(map(str.split, file), lambda line: line[0])
            times = ([float(line[1]) for line in lines] for _, lines in attempts)
            real, replayed = (median(b - a for a, b in itertools.pairwise(each)) for each in times)
        cells = f"{1000 * real:.0f}", f"{1000 * replayed:.2f}", f"{replayed / real:.4f}"
        print_row(f"{batch} images of {pixels} pixels", *cells)


def main():
    rows = {row.__name__: row for row in (goodput, dry)}
    parser = parser_for(__doc__, rows, repeats=1)
    parser.add_argument("--seconds", type=float, default=60, help="of training in the goodput row")
    parser.add_argument("--ft-python", help="an interpreter that has nvidia-resiliency-ext")
    options = parser.parse_args()
    for row in options.rows:
        rows[row](options)
        print()


if __name__ == "__main__":
    main()
