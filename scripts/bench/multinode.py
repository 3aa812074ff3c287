"""How long the leader takes to decide, and in how much memory, when every rank of a large job fails at once.

The leader is the real supervisor, alone in its process. The followers are threads of a second process: the
real follower over real connections, with a stand-in for the machine that reports a ready-made failure.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from launcher.diagnosis.result import Diagnosis, Line, Tier
from launcher.report.live_reporter import LiveReporter
from launcher.run.ledger import Ledger, read_run
from launcher.run.plan import Plan
from launcher.run.records import Decided, Opened
from launcher.shared.events import decode_all
from launcher.supervisor.loop import supervise
from launcher.supervisor.multinode import remote_node
from launcher.supervisor.multinode.discovery import Discovery
from launcher.supervisor.multinode.follower import follow
from launcher.supervisor.node.interface import NodeState, Outcome, RankState
from launcher.supervisor.scheduler import Scheduler
from launcher.supervisor.wakeup import Wakeup

RANKS = 8
FRAMES = [
    f'  File "/project/model/layer{depth}.py", line 100, in forward\n    x = block(x)' for depth in range(40)
]


class Machine:
    """Its ranks train until `failure` is set. One node has a bug; all the others see their peer vanish."""

    def __init__(self, node, guilty, failure):
        self.host, self.guilty, self.failure = f"node{node}", guilty, failure
        self.ranks = range(node * RANKS, (node + 1) * RANKS)
        self.started = threading.Event()

    def start(self, spec):
        self.started.set()

    def poll(self):
        failed = self.failure.is_set()
        ranks = [RankState(rank, step=100, ticks=100) for rank in self.ranks]
        return NodeState(exit_code=1 if failed else None, failing=failed, ranks=ranks)

    def end(self):
        pass

    def outcome(self):
        cls, error = (
            ("user_error", "KeyError: 'label'") if self.guilty else ("network", "Connection closed by peer")
        )
        now, events = time.time(), []
        for rank in self.ranks:
            common = {"time": now, "rank": rank, "pid": rank}
            failure = {
                "type": "RuntimeError",
                "message": error,
                "traceback": "\n".join(FRAMES),
                "fatal": True,
            }
            events += decode_all([{"kind": "start", **common}, {"kind": "exception", **common, **failure}])
        evidence = [Line(text, number) for number, text in enumerate([*FRAMES[-10:], error])]
        tier = Tier.CAUSE if self.guilty else Tier.ECHO
        diagnosis = Diagnosis(cls, error, self.ranks[0], self.host, evidence=evidence, time=now, tier=tier)
        return Outcome(1, diagnosis, events, step=100, first_step_time=now)


def discovery(folder):
    return Discovery(folder / "secret.json", silence=60)


def simulate(folder, count):
    failure = threading.Event()
    followers = [(node, Machine(node, node == count, failure), Wakeup()) for node in range(1, count + 1)]

    def serve(node, machine, wakeup):
        follow(discovery(folder).join(node, []), machine, wakeup)

    for member in followers:
        threading.Thread(target=serve, args=member).start()
    for _, machine, _ in followers:
        machine.started.wait()
    time.sleep(1)
    print(time.time(), flush=True)
    failure.set()
    for _, _, wakeup in followers:
        wakeup.set()


class Loopback(Scheduler):
    def __init__(self, folder, count):
        super().__init__()
        self.folder, self.hosts = folder, [f"node{node}" for node in range(1, count + 1)]

    def followers(self, wakeup):
        links = discovery(self.folder).host(self.master_addr, len(self.hosts), [], interface=self.master_addr)
        self.nodes = remote_node.connect_all(self.hosts, links, wakeup)
        return self.nodes

    def close(self, exit_code):
        remote_node.dismiss(self.nodes)


def lead(folder, count):
    # The leader's own command does not fail, so the figure includes its wait for further failures.
    plan = Plan(
        "multinode", str(folder), str(folder), ["sleep", "600"], sys.executable, nodes=count + 1, warm=False
    )
    plan.policy.ladders["user_error"] = []
    Ledger(plan.folder).write(Opened(plan.name, []))
    with again("simulate", folder, count) as followers:
        supervise(plan, Loopback(folder, count), LiveReporter)
        failed = float(followers.stdout.read())
    run = read_run(plan.folder)
    diagnosis = run.attempts[0].diagnosis
    assert (diagnosis.cls, diagnosis.host) == ("user_error", f"node{count}"), diagnosis
    decided = next(record.time for record in run.records if isinstance(record, Decided))
    print(json.dumps([decided - failed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000]))


def again(role, folder, count):
    argv = [sys.executable, __file__, f"--followers={count}", "--role", role, str(folder)]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE if role == "lead" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--followers", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--role", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.role:
        {"lead": lead, "simulate": simulate}[args.role[0]](Path(args.role[1]), args.followers)
        return
    results = []
    for _ in range(args.repeats):
        with tempfile.TemporaryDirectory() as folder, again("lead", folder, args.followers) as leader:
            figures, narration = leader.communicate()
        if leader.returncode:
            sys.exit(narration.decode())
        results.append(json.loads(figures))
    seconds, megabytes = zip(*results, strict=True)
    print(f"{args.followers} followers of {RANKS} ranks, {args.repeats} runs")
    print(f"failure to decision: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")
    print(f"leader's peak memory: {max(megabytes):.0f} MB")


if __name__ == "__main__":
    main()
