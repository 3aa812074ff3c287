"""How the work on checkpoints grows with the number of ranks, and a rollback's with the number of folders.

The supervisor and the probe are the real ones. The ranks are simulated: forks of one imported torch, which
run one after the other. An operation is an open, a stat, a listing, a link, a rename or a removal.

Each rank overwrites a shard and a counter. Operations are counted on the checkpoints and on kept/.
"""

import argparse
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from launcher.run.ledger import read_run
from launcher.shared.paths import PACKAGE, RunFolder

TRAINERS = Path(__file__).resolve().parents[2] / "tests" / "trainers"
COUNTING = """
import os, sys, time
times = []
def note(path):
    if any(part in str(path) for part in ("/kept", "out/", "/out")):
        times.append(time.time())
def counted(function):
    return lambda path, *args, **kwargs: note(path) or function(path, *args, **kwargs)
os.stat, os.lstat = counted(os.stat), counted(os.lstat)
sys.addaudithook(lambda event, args: event.startswith(("open", "os.")) and args and note(args[0]))
def report(name):
    with open(name, "a") as file:
        print(*times, file=file)
"""
SUPERVISOR = COUNTING + "from launcher.cli.main import main; main(sys.argv[1:]); report('supervisor')"
SHARDS = """
from job import *
job = Job()
for step in job.run(int(sys.argv[1]), every=1):
    torch.save(job.state(), f"out/last.rank_{rank}.pt")
    open(f"out/step.rank_{rank}", "w").write(str(step))
report("ranks")
"""
FOLDERS = """
from job import *
job, saves = Job(), int(sys.argv[1])
if os.listdir("out"):  # the restart takes a step, or the run would count as failed
    list(job.run(1, every=1))
    sys.exit()
for step in job.run(saves + 9, every=1):
    job.weight = 1 if step < saves // 2 else 5 + step / saves if step < saves else float("nan")
    if step <= saves:
        os.mkdir(f"out/checkpoint-{step}")
        torch.save(job.state(), f"out/checkpoint-{step}/model.pt")
"""


def run(script, saves, **env):
    """The run, and the times of the operations of its supervisor and of its ranks."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "out").mkdir()
        (folder / "train.py").write_text(COUNTING + script)
        command = [sys.executable, "-IS", TRAINERS / "forked.py", "train.py", str(saves)]
        keys = ["run_dir=run", "warm=false", "autosave.every=never"]  # a restart here takes only one step
        argv = [sys.executable, "-c", SUPERVISOR, *keys, "--", *command]
        subprocess.run(argv, cwd=folder, env={**os.environ, "HOME": name, **env}, capture_output=True)
        texts = [
            path.read_text() if path.exists() else "" for path in (folder / "supervisor", folder / "ranks")
        ]
        result = read_run(RunFolder(folder / "run"))
        assert result.state == "succeeded", result.ended
        return result, *([float(time) for time in text.split()] for text in texts)


def per_checkpoint(ranks):
    few, many = (sum(map(len, run(SHARDS, saves, RANKS=str(ranks))[1:])) for saves in (2, 12))
    return (many - few) / 10


def rollback(folders):
    result, times, _ = run(FOLDERS, folders)
    first, second = result.attempts
    start, end = first.diagnosis.time, second.began.time
    return len(second.began.moved), sum(start <= time <= end for time in times), end - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="*", default=[16, 160])
    parser.add_argument("--folders", type=int, nargs="*", default=[200, 2000])
    args = parser.parse_args()
    address = os.environ["FORKING_SERVER"] = secrets.token_hex(8)
    path = os.pathsep.join(map(str, [PACKAGE / "probe" / "boot", TRAINERS]))
    argv, env = [sys.executable, TRAINERS / "forking.py", address], {**os.environ, "PYTHONPATH": path}
    with subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        for ranks in args.ranks:
            count = per_checkpoint(ranks)
            print(f"{ranks} ranks: {count:,.0f} operations for each checkpoint")
        for folders in args.folders:
            moved, count, seconds = rollback(folders)
            print(f"{folders} folders: {moved} go aside, in {count:,} operations and {seconds:.2f} s")


if __name__ == "__main__":
    main()
