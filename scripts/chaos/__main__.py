"""Strikes real runs at random moments, and checks the launcher's promises after each.

Faults come during start-up, training, saves, restarts, autosaves and fast-forwards. Each struck run also
meets a NaN, so that they fall into rollbacks too, and half of the trainers never save. The faults are SIGKILL
and SIGSTOP of a rank, the agent, the fork server or the supervisor; a truncated checkpoint; a full disk under
checkpoints and ledger; a torn ledger; and, on the test cluster, preemption and the loss of a node. The full
disk and the cluster need root. A healthy run must take one attempt. The tests run a short form.
"""

import argparse
import random
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from chaos.trial import ClusterTrial, Trial, undisturbed
from cluster import started_cluster

parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
parser.add_argument("--runs", type=int, default=40, help="local runs with faults")
parser.add_argument("--faults", type=int, default=5, help="in each of them, at most")
parser.add_argument("--healthy", type=int, default=50, help="local runs without")
parser.add_argument("--cluster-runs", type=int, default=0, help="two-node runs, preempted and losing a node")
parser.add_argument("--parallel", type=int, default=3)
parser.add_argument("--seed", type=int, default=0, help="fixes faults and moments, but not the timing")
args = parser.parse_args()

root = Path(tempfile.mkdtemp(prefix="soak-"))
reference = undisturbed(root / "reference")


def perform(kind, name, faults, *extra):
    trial = kind(root / name, random.Random(f"{args.seed}-{name}"), *extra)
    trial.perform(faults, reference)
    print(name, ", ".join(trial.struck), "->", "; ".join(trial.broken) or "ok", flush=True)
    if not (trial.broken or trial.gave_up):
        shutil.rmtree(trial.launch.cwd)
    return trial


def on_the_cluster():
    with ExitStack() as stack:
        cluster = stack.enter_context(started_cluster()) if args.cluster_runs else None
        return [perform(ClusterTrial, f"cluster-{n}", 2, cluster) for n in range(args.cluster_runs)]


with ThreadPoolExecutor(args.parallel) as pool:
    remote = pool.submit(on_the_cluster)
    struck = [pool.submit(perform, Trial, f"struck-{n}", args.faults) for n in range(args.runs)]
    healthy = [pool.submit(perform, Trial, f"healthy-{n}", 0) for n in range(args.healthy)]
    trials = [future.result() for future in struck + healthy] + remote.result()

faults = Counter(fault.partition(" @")[0] for trial in trials for fault in trial.struck)
moments = Counter(fault.partition(" @")[2] for trial in trials for fault in trial.struck)
broken = [trial for trial in trials if trial.broken]
print(f"\n{faults.total()} faults over {sum(bool(trial.struck) for trial in trials)} runs: {dict(faults)}")
print(f"moments: {dict(moments)}")
landings = [landed for trial in trials for landed in trial.landings]
print(f"{len(landings)} landings, {sum(not each.difference for each in landings)} of them exact")
print(f"refused: {dict(Counter(reason for trial in trials for reason in trial.refusals))}")
print(f"{args.healthy} healthy runs; {sum(trial.gave_up for trial in trials)} gave up and were resumed")
print(f"{len(broken)} runs broke a promise")
if broken or any(trial.gave_up for trial in trials):
    print(f"the folders of those runs are in {root}")
else:
    shutil.rmtree(root)
sys.exit(bool(broken))
