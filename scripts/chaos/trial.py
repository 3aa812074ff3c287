"""One run under attack, resumed until it finishes."""

import subprocess
import sys
import time

from chaos import promises
from chaos.faults import FAULTS, MOMENTS, training
from cluster import Job
from harness import TOY, Launch

STEPS = 300
FLAGS = ["--steps", str(STEPS), "--save-every", str(promises.SAVE_EVERY), "--ballast", "250000"]
# The trainer's NaN passes by itself, so a plain rollback must end with the undisturbed weights.
SETTINGS = ["hang.timeout=6", "hang.startup=15", "policy.ladders.nan_loss=[{action:rollback,times:3}]"]


def undisturbed(folder):
    bare = Launch(folder)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, TOY, bare.out, *FLAGS], env=bare.env, capture_output=True)
    return promises.digest(bare.out) or sys.exit("The undisturbed run did not finish.")


class Trial:
    def __init__(self, folder, random):
        self.launch, self.random = self.user(folder), random
        self.history = folder / "history"
        self.disk = self.supervisor = None
        self.struck, self.broken, self.gave_up = [], [], 0
        self.landings, self.refusals = [], []

    def user(self, folder):
        return Launch(folder)

    def log(self, word):
        with self.history.open("a") as file:
            print(word, file=file)

    def until(self, condition, seconds=90, interval=0.02):
        deadline = time.monotonic() + seconds
        while not condition() and self.supervisor.poll() is None and time.monotonic() < deadline:
            time.sleep(interval)

    def perform(self, faults, reference):
        try:
            with self.launch:
                self.mount(faults)
                self.start(faults)
                self.strike(faults)
                self.finish()
            self.judge(faults, reference)
        except (subprocess.TimeoutExpired, RuntimeError) as error:
            self.broken.append(f"it did not end: {error}")
        finally:
            if self.disk:
                if self.broken or self.gave_up:
                    subprocess.run(["cp", "-a", self.disk, self.launch.cwd / "copy"])
                subprocess.run(["umount", "--lazy", self.disk], check=True)

    def mount(self, faults):
        """A disk small enough to fill, where we are allowed one."""
        disk = self.launch.cwd / "disk"
        disk.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk]
        if faults and subprocess.run(mount, capture_output=True).returncode == 0:
            self.disk, self.launch.run_dir, self.launch.out = disk, disk / "run", disk / "out"

    def start(self, faults, overrides=("nproc=2",), sleep=0.02):
        command = [TOY, self.launch.out, *FLAGS, "--history", self.history]
        if faults:
            command += ["--sleep", str(sleep), f"--fault=nan@{self.random.randint(20, 120)}:1"]
            # One trainer in two never saves, so that all it has is its autosaves.
            every, saves = self.random.choice([(3, []), (10, ["--save-every", str(STEPS + 1)])])
            command, overrides = command + saves, [*overrides, f"autosave.every={every}"]
        self.supervisor = self.launch.start(*overrides, *(SETTINGS if faults else []), command=command)
        self.until(lambda: self.launch.run().started)

    def strike(self, faults):
        while len(self.struck) < faults and self.is_going():
            name, moment = self.random.choice(sorted(FAULTS)), self.random.choice(MOMENTS)
            if moment(self) is not False and self.supervisor.poll() is None and FAULTS[name](self):
                self.struck.append(f"{name} @{moment.__name__}")

    def is_going(self):
        """Resumes the run if its supervisor has ended short of the finish."""
        code = self.supervisor.poll()
        if code is None:
            return True
        self.check_for_orphans()
        if code == 0 or self.launch.run().state == "succeeded":
            return False
        self.gave_up += code > 0
        if self.gave_up > 3:
            raise RuntimeError("it keeps giving up")
        self.supervisor = self.launch.start("resume", self.launch.run_dir)
        return True

    def finish(self):
        while self.is_going():
            self.supervisor.wait(300)

    def check_for_orphans(self):
        deadline = time.monotonic() + 10
        while (orphans := self.launch.processes()) and time.monotonic() < deadline:
            time.sleep(0.1)
        if orphans:
            self.broken.append(f"orphans: {orphans}")

    def judge(self, faults, reference):
        run = self.launch.run()
        if run.state != "succeeded" or promises.digest(self.launch.out) is None:
            self.broken.append(f"false success: it exited 0 as {run.state}, or without its result")
        elif promises.digest(self.launch.out) != reference:
            self.broken.append("the weights differ from an undisturbed run's")
        self.broken += promises.lost_checkpoints(self.history)
        self.landings = [landed for attempt in run.attempts for landed in attempt.landed.values()]
        self.refusals = [attempt.diagnosis.summary for attempt in run.attempts if attempt.is_refused]
        if self.launch.run_dir.joinpath("autosaves").exists():
            self.broken.append("its autosaves have outlasted it")
        if not faults and (len(run.attempts) > 1 or run.remedies):
            self.broken.append(f"a healthy run was interfered with: {self.launch.classes()}")
        if "launcher/cli/main.py" in self.launch.log.read_text(errors="replace"):
            self.broken.append("the launcher itself raised")


class ClusterTrial(Trial):
    def __init__(self, folder, random, cluster):
        self.cluster = cluster
        super().__init__(folder, random)

    def user(self, folder):
        return Job(folder, self.cluster)

    def mount(self, faults):
        """The nodes would not see a disk that is mounted after they have booted."""

    def start(self, faults):
        super().start(faults, overrides=("nodes=2", "nproc=1", "wait=true", "grace=3"), sleep=0.1)

    def strike(self, faults):
        for fault in self.random.sample([self.preemption, self.node_loss], faults):
            self.until(lambda: self.launch.run().state == "running")
            training(self)
            before = self.launch.run().started
            if self.launch.run().state == "running":
                fault(before)
                self.struck.append(f"{fault.__name__} @training")

    def preemption(self, before):
        self.cluster("sbatch", "-p", "high", "-N3", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 1")
        self.until(lambda: self.launch.run().started != before, seconds=240, interval=0.5)

    def node_loss(self, before):
        host = self.random.choice(before.hosts)
        self.cluster.manage("kill-node", host)
        self.until(lambda: self.launch.run().started != before, seconds=240, interval=0.5)
        self.cluster.manage("revive-node", host)
