"""Times recovery from a crash: the launcher, warm and cold, beside other ways to restart a job.

The contenders take turns within one run. The job is job.py on two ranks: a two-layer MLP, or a small GPT-2
from transformers. The last rank notes the time and kills itself with SIGKILL, or raises. The clock stops
when rank 0 has loaded the checkpoint and taken a step. Under `launch` the first crash comes after 200 steps
(20 for transformers).

A fresh torchrun is a loop that starts it again at once. `--max-restarts` and `ft_launcher` get the c10d
rendezvous and TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1; without both, restarted ranks may fail to connect.
`ft_launcher` polls its ranks every 0.1 s, as torchrun does, and is left out without --ft-python. The SLURM
row starts the test cluster, which needs root: real slurmd daemons that share this machine's cores, with one
rank each.

In the goodput row the toy job takes 3,000 steps and saves at every 25th. A step sleeps for what is left of
20 ms, as a host waits for its GPU. The crashes are evenly spread, each halfway between two saves, and times
are from start to exit.
"""

import sys
import time
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from statistics import median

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
    timed,
)

NAMES = {
    "warm": "`launch`",
    "cold": "`launch warm=false`",
    "fresh": "a fresh torchrun",
    "max-restarts": "`torchrun --max-restarts`",
    "ft": "`ft_launcher`",
}
PEERS = ("fresh", "max-restarts", "ft")
# Each row's title, and its contenders unless others are asked for.
ROWS = {
    "toy": ("toy job", list(NAMES)),
    "transformers": ("transformers job", ["warm", "fresh"]),
    "slurm": ("toy job, two SLURM nodes", ["warm", "fresh"]),
    "goodput": ("toy job", ["warm", "max-restarts", "ft"]),
}
TRIES = 50
PACE, SAVE_EVERY = 0.02, 25
# What `srun` runs on each node; its arguments are the port and then the job.
ON_EACH_NODE = (
    'port=$1; shift; first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1); '
    'exec "$0" -m torch.distributed.run --nnodes=2 --node-rank="$SLURM_NODEID" '
    '--master-addr="$first" --master-port="$port" "$@"'
)


def command(contender, folder, job, options, on_slurm):
    if contender in ("warm", "cold"):
        where = ["executor=slurm", "nodes=2", "nproc=1", "wait=true"] if on_slurm else ["nproc=2"]
        return [*LAUNCH, f"run_dir={folder}/run", f"warm={contender == 'warm'}", *where, "--", *job]
    if on_slurm:
        srun = ["srun", "--nodes=2", "--ntasks-per-node=1", "--kill-on-bad-exit=1"]
        return [*srun, "sh", "-c", ON_EACH_NODE, sys.executable, free_port(), *job]
    if contender == "fresh":
        return [*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}", *job]
    # The static rendezvous ignores the variable that `run` sets, and its restarted ranks may never meet.
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{free_port()}"]
    ft_launcher = [options.ft_python, "-m", "nvidia_resiliency_ext.fault_tolerance.launcher"]
    quick = ["--monitor-interval=0.1", "--ft-enable-nic-monitor=false"]
    peer = [*ft_launcher, *quick] if contender == "ft" else TORCHRUN
    return [*peer, "--nproc-per-node=2", *rendezvous, f"--max-restarts={TRIES}", *job]


def run(contender, arguments, options, slurm_env=None):
    """Seconds from start to exit, and from each crash to the next first step."""
    env = dict(slurm_env or {})
    if contender in ("max-restarts", "ft"):
        env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # without it, restarted ranks cannot connect
    with scratch() as folder:
        job, timeline = [JOB, folder, f"--fault={options.fault}", *arguments], folder / "timeline"
        began = time.monotonic()
        for _ in range(TRIES if contender == "fresh" else 1):
            known = timeline.read_text() if timeline.exists() else ""
            timed(command(contender, folder, job, options, slurm_env is not None), folder, env)
            marks = timeline.read_text() if timeline.exists() else ""
            if "done" in marks or marks == known:
                break
        seconds = time.monotonic() - began
        if "done" not in marks:
            give_up(NAMES[contender], folder)
    events = [line.split() for line in marks.splitlines()]
    pairs = zip(events, events[1:], strict=False)
    return seconds, [float(after[1]) - float(before[1]) for before, after in pairs if before[0] == "crash"]


@contextmanager
def slurm_env():
    sys.path.insert(0, str(HERE.parents[1] / "tests"))
    from cluster import started_cluster

    with started_cluster() as cluster:
        yield cluster.env


def restarts(row, contenders, options):
    """The first crash comes late enough for a fork server to be ready, as it is in a job of any length."""
    pace, save_every, lead = (0.5, 2, 20) if row == "transformers" else (PACE, SAVE_EVERY, 200)
    times = defaultdict(list)
    with slurm_env() if row == "slurm" else nullcontext() as env:
        for contender in in_turns(contenders, options.repeats):
            first = (lead if contender == "warm" else save_every) + 1
            crashes = [first + save_every * number for number in range(options.crashes)]
            arguments = [f"--steps={crashes[-1] + 1}", f"--pace={pace}", f"--save-every={save_every}"]
            arguments += [
                f"--model={'transformers' if row == 'transformers' else 'toy'}",
                "--crashes",
                *crashes,
            ]
            times[contender] += run(contender, arguments, options, env)[1]
    medians = {contender: median(seconds) for contender, seconds in times.items()}
    best = min((medians[peer] for peer in PEERS if peer in medians), default=None)
    for contender, seconds in medians.items():
        spread = f"{min(times[contender]):.2f}–{max(times[contender]):.2f}"
        ratios = [f"{seconds / base:.3f}" if base else "" for base in (medians.get("fresh"), best)]
        print_row(ROWS[row][0], NAMES[contender], f"{seconds:.3f}", spread, *ratios)


def goodput(contenders, options):
    steps = round(options.seconds / PACE)
    # Evenly spread, and each halfway between two saves, so that it loses the average amount of work.
    places = (steps * number // 11 for number in range(1, 11))
    crashes = [place - place % SAVE_EVERY + SAVE_EVERY // 2 for place in places]
    times = defaultdict(list)
    for contender in in_turns([None, *contenders], options.repeats):
        arguments = [f"--steps={steps}", "--crashes", *(crashes if contender else [])]
        times[contender].append(run(contender or "fresh", arguments, options)[0])
    print_row(
        f"{options.seconds:g} s of training, 10 crashes", "Seconds", "Undisturbed ÷ actual", header=True
    )
    for contender, seconds in times.items():
        name = NAMES.get(contender, "torchrun, undisturbed")
        print_row(name, f"{median(seconds):.1f}", f"{median(times[None]) / median(seconds):.3f}")


def main():
    parser = parser_for(__doc__, ROWS, repeats=1)
    parser.add_argument("--contenders", nargs="+", choices=list(NAMES), help="in place of each row's own")
    parser.add_argument("--crashes", type=int, default=5, help="in each run that times restarts")
    parser.add_argument("--fault", choices=["kill", "raise"], default="kill", help="how a rank crashes")
    parser.add_argument("--seconds", type=float, default=60, help="of training in the goodput row")
    parser.add_argument("--ft-python", help="an interpreter that has nvidia-resiliency-ext")
    options = parser.parse_args()

    def contenders(row):
        absent = {"max-restarts", "ft"} if row == "slurm" else set() if options.ft_python else {"ft"}
        return [name for name in options.contenders or ROWS[row][1] if name not in absent]

    if timed_rows := [row for row in options.rows if row != "goodput"]:
        titles = ("Crash to first step", "Restarted by", "Median, s", "Range", "÷ fresh", "÷ best peer")
        print_row(*titles, header=True)
        for row in timed_rows:
            restarts(row, contenders(row), options)
        print()
    if "goodput" in options.rows:
        goodput(contenders("goodput"), options)


if __name__ == "__main__":
    main()
