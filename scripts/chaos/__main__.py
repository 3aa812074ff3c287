"""Strikes real runs at random moments, and checks the launcher's promises after each.

The trainers are a DDP loop, a single process that never saves, Lightning, transformers' Trainer and FSDP2.
Faults come during start-up, training, saves, restarts, autosaves and fast-forwards. Each struck run also
meets a NaN, so that they fall into rollbacks too. The faults are SIGKILL and SIGSTOP of a rank, the agent,
the fork server or the supervisor; a truncated checkpoint or autosave; a full disk under checkpoints and
ledger; a torn ledger; and, on the test cluster, preemption and the loss of a node. The full disk and the
cluster need root. A healthy run must take one attempt. The tests run a short form.
"""

import argparse
import itertools
import random
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from chaos import promises, tally
from chaos.kinds import KINDS
from chaos.trial import ClusterTrial, Trial, undisturbed
from cluster import started_cluster

parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS), help="they take turns")
parser.add_argument("--runs", type=int, default=40, help="local runs with faults")
parser.add_argument("--total", type=int, help="in place of --runs: as many as it takes for this many faults")
parser.add_argument("--faults", type=int, default=5, help="in each of them, at most")
parser.add_argument("--steps", type=int, default=300, help="of each run; a fault takes up about 15")
parser.add_argument("--healthy", type=int, default=50, help="local runs without")
parser.add_argument("--controls", action="store_true", help="show that each kind's wrong update is caught")
parser.add_argument("--cluster-runs", type=int, default=0, help="two-node runs, preempted and losing a node")
parser.add_argument("--parallel", type=int, default=3)
parser.add_argument("--seed", type=int, default=0, help="fixes the draws, but not the timing")
args = parser.parse_args()
if args.steps < 150 or args.steps % 50:
    parser.error("--steps must be a multiple of 50, the longest epoch, and at least 150")
if args.parallel < 1 or (args.total and args.faults < 1):
    parser.error("--parallel must be at least 1, and so must --faults for a --total")

root = Path(tempfile.mkdtemp(prefix="soak-"))
started = {kind: itertools.count(1) for kind in KINDS}


def new(trial_class, kind, name, *extra):
    name = f"{name}-{kind}"
    return trial_class(KINDS[kind], args.steps, root / name, random.Random(f"{args.seed}-{name}"), *extra)


def report(trial):
    struck = ", ".join(" @".join(strike) for strike in trial.struck)
    print(trial.launch.cwd.name, struck, "->", "; ".join(trial.broken) or "ok", flush=True)
    if not (trial.broken or trial.gave_up):
        shutil.rmtree(trial.launch.cwd)
    return trial


def perform(trial_class, kind, name, faults, *extra):
    trial = new(trial_class, kind, name, *extra)
    # Every fourth struck run of a kind does without the trainer's saves, and has only its autosaves.
    if faults and next(started[kind]) % 4 == 0:
        trial.saves = False
    trial.perform(faults, references[kind].result())
    return report(trial)


def control(kind):
    """A run with one early update wrong, whose weights the judge must find fault with."""
    trial = new(Trial, kind, "control")
    trial.perform(0, references[kind].result(), [KINDS[kind].slip])
    if promises.OTHER_WEIGHTS in trial.broken:
        trial.broken.remove(promises.OTHER_WEIGHTS)
    else:
        trial.broken.append("its wrong update was not caught")
    return [report(trial)]


def single(kind, name, faults):
    return [perform(Trial, kind, name, faults)]


def until_the_total(quota):
    done = []
    for number, kind, faults in iter(quota.take, None):
        done.append(trial := perform(Trial, kind, f"struck-{number}", faults))
        if trial.struck or not trial.broken:  # or a trainer that cannot start would be tried for ever
            quota.give_back(kind, faults - len(trial.struck))
    return done


def on_the_cluster():
    with started_cluster() as cluster:
        return [perform(ClusterTrial, "ddp", f"cluster-{n}", 2, cluster) for n in range(args.cluster_runs)]


def turns(count):
    return enumerate(itertools.islice(itertools.cycle(args.kinds), count))


used = args.kinds if args.total else args.kinds[: max(args.runs, args.healthy)]
with ThreadPoolExecutor(args.parallel) as pool:
    references = {
        kind: pool.submit(undisturbed, KINDS[kind], root / f"reference-{kind}", args.steps)
        for kind in dict.fromkeys(used + ["ddp"] * args.cluster_runs)
    }
    jobs = [pool.submit(on_the_cluster)] if args.cluster_runs else []
    if args.total:
        quota = tally.Quota(args.kinds, args.total, args.faults)
        jobs += [pool.submit(until_the_total, quota) for _ in range(args.parallel)]
    else:
        jobs += [pool.submit(single, kind, f"struck-{n}", args.faults) for n, kind in turns(args.runs)]
    jobs += [pool.submit(single, kind, f"healthy-{n}", 0) for n, kind in turns(args.healthy)]
    jobs += [pool.submit(control, kind) for kind in used if args.controls]
    trials = [trial for job in jobs for trial in job.result()]

print(f"\n{args.healthy} healthy runs, and {len(used) * args.controls} controls")
print(*tally.summary(trials), sep="\n")
if any(trial.broken or trial.gave_up for trial in trials):
    print(f"the folders of those runs are in {root}")
else:
    shutil.rmtree(root)
sys.exit(any(trial.broken for trial in trials))
