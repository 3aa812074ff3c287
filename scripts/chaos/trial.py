"""One run under attack, resumed until it finishes."""

import subprocess
import sys
import time
import traceback
from typing import NamedTuple

from chaos import promises
from chaos.faults import FAULTS
from chaos.moments import AFTER_A_FAILURE, IN_TRAINING, MOMENTS, await_moment, has_failed, some_steps
from cluster import Job
from harness import STARTUP, Launch

from launcher.shared.paths import RunFolder

SETTINGS = [
    *("hang.timeout=4", "hang.startup=10"),
    # Faults come faster than the run gets on, which the default budgets would rightly give up over.
    *("limits.attempts=1000", "policy.failures=40", "policy.max_backoff=1"),
    *(f"policy.ladders.{name}=[{{times:20}}]" for name in ("killed", "hang")),
    "policy.ladders.disk_full=[{action:wait_for_space,times:20}]",
    # The trainer's NaN passes by itself, so a plain rollback must end with the undisturbed weights.
    "policy.ladders.nan_loss=[{action:rollback,times:3}]",
]


class Strike(NamedTuple):
    fault: str
    moment: str


def arguments(kind, launch, steps, saves=True):
    every = kind.save_every if saves else 2 * steps
    history = launch.cwd / "history"
    return [*kind.command, launch.out, f"--steps={steps}", f"--save-every={every}", f"--history={history}"]


def with_faster_imports(launch):
    launch.env["PYTHONPATH"] = ":".join(filter(None, [str(STARTUP), launch.env.get("PYTHONPATH")]))
    return launch


def undisturbed(kind, folder, steps):
    """The digest of the weights that the trainer ends with when it runs without the launcher."""
    bare = with_faster_imports(Launch(folder))
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={kind.ranks}"]
    argv = [sys.executable, *(torchrun if kind.ranks > 1 else []), *arguments(kind, bare, steps)]
    errors = subprocess.run(argv, cwd=folder, env=bare.env, capture_output=True, text=True).stderr
    return promises.digest(bare.out) or sys.exit(f"{errors}The undisturbed {kind.name} run did not finish.")


class Trial:
    def __init__(self, kind, steps, folder, random):
        self.kind, self.steps, self.launch, self.random = kind, steps, self.user(folder), random
        self.history = folder / "history"
        self.history.touch()
        self.disk = self.supervisor = None
        self.saves = bool(kind.checkpoint)
        self.struck, self.broken, self.gave_up = [], [], 0
        self.landings, self.refusals = [], []
        self._ledger_size = self._run = None

    def user(self, folder):
        return with_faster_imports(Launch(folder))

    @property
    def folder(self):
        return RunFolder(self.launch.run_dir)

    def run(self):
        """Read anew only when the ledger has grown, as it is polled."""
        size = self.folder.ledger.stat().st_size if self.folder.ledger.exists() else 0
        if size != self._ledger_size:
            self._ledger_size, self._run = size, self.launch.run()
        return self._run

    def attempt(self):
        return self.folder.attempt(len(self.run().attempts))

    def is_between_attempts(self):
        run = self.run()
        return bool(run.last and run.last.finished and run.last.diagnosis and not run.ended)

    def is_after(self, attempt):
        return self.is_between_attempts() or self.attempt().path != attempt.path

    def log(self, word):
        with self.history.open("a") as file:
            print(word, file=file)

    def until(self, condition, seconds=90, interval=0.02):
        deadline = time.monotonic() + seconds
        while not condition() and self.supervisor.poll() is None and time.monotonic() < deadline:
            time.sleep(interval)

    def perform(self, faults, reference, flags=()):
        try:
            with self.launch:
                self.mount(faults)
                self.start(faults, flags)
                self.strike(faults)
                self.finish()
            self.judge(faults, reference)
        except (subprocess.TimeoutExpired, RuntimeError) as error:
            self.broken.append(f"it did not end: {error}")
        except Exception:  # the other runs' results are still wanted
            self.broken.append(f"the soak itself failed:\n{traceback.format_exc()}")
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

    def start(self, faults, flags, overrides=None, sleep=0.04):
        overrides = [*(overrides or [f"nproc={self.kind.ranks}"]), *self.kind.overrides]
        python = [] if self.kind.ranks > 1 else [sys.executable]
        if faults:
            flags = [*flags, f"--sleep={sleep}", self.kind.nan.format(step=self.random.randint(20, 120))]
            every = self.random.choice([3, 7]) if self.saves else 10
            overrides += [f"autosave.every={every}", *SETTINGS]
        command = [*python, *arguments(self.kind, self.launch, self.steps, self.saves), *flags]
        self.supervisor = self.launch.start(*overrides, command=command)
        self.until(lambda: self.run().started)

    def strike(self, faults):
        ahead = ["start-up"]  # the moments that the latest failure has yet to lead through
        while len(self.struck) < faults and self.is_going():
            if not ahead:
                moments = [name for name in IN_TRAINING if name != "save" or self.saves]
                moment = self.random.choices(moments, [IN_TRAINING[name] for name in moments])[0]
            elif self.random.random() > AFTER_A_FAILURE[moment := ahead.pop(0)]:
                continue
            attempt = self.strike_at(moment)
            if attempt and moment != "restart":
                ahead = list(AFTER_A_FAILURE) if has_failed(self, attempt) else []

    def strike_at(self, moment):
        """Returns the attempt that a fault has struck, if one has."""
        MOMENTS[moment].approach(self)
        for name in self.draw_faults():
            if self.supervisor.poll() is None and (blow := FAULTS[name].aim(self)):
                attempt = self.attempt()
                if not (await_moment(self, MOMENTS[moment]) and self.supervisor.poll() is None and blow()):
                    return None
                self.struck.append(Strike(name, moment))
                with (self.launch.cwd / "strikes").open("a") as file:
                    print(f"{time.time():.3f} attempt {attempt.path.name}: {name} @{moment}", file=file)
                return attempt
        return None

    def draw_faults(self):
        """A few, as the first may have no victim."""
        lacking = {"agent": self.kind.ranks == 1, "checkpoint": not self.saves, "disk": not self.disk}
        names = [name for name in FAULTS if not lacking.get(name.split()[-1])]
        return self.random.choices(names, [FAULTS[name].weight for name in names], k=2)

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
        launches = self.run().launch
        self.supervisor = self.launch.start("resume", self.launch.run_dir)
        self.until(lambda: self.run().launch > launches and self.has_taken_over(), interval=0.004)
        return True

    def has_taken_over(self):
        """Whether a new supervisor has closed the attempt that the old one left open."""
        run = self.run()
        return run.started and (not run.last or run.last.finished or run.last.launch == run.launch)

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
            self.broken.append(promises.OTHER_WEIGHTS)
        self.broken += promises.lost_checkpoints(self.history, self.kind.save_every)
        if self.saves and promises.latest_save(self.history) != self.steps:
            self.broken.append("its history does not end with the last step's checkpoint")
        self.landings = [landed for attempt in run.attempts for landed in attempt.landed.values()]
        self.refusals = [attempt.diagnosis.summary for attempt in run.attempts if attempt.is_refused]
        if self.launch.run_dir.joinpath("autosaves").exists():
            self.broken.append("its autosaves have outlasted it")
        if not faults and (len(run.attempts) > 1 or run.remedies):
            self.broken.append(f"a healthy run was interfered with: {self.launch.classes()}")
        if "launcher/cli/main.py" in self.launch.log.read_text(errors="replace"):
            self.broken.append("the launcher itself raised")


class ClusterTrial(Trial):
    def __init__(self, kind, steps, folder, random, cluster):
        self.cluster = cluster
        super().__init__(kind, steps, folder, random)

    def user(self, folder):
        return Job(folder, self.cluster)

    def mount(self, faults):
        """The nodes would not see a disk that is mounted after they have booted."""

    def start(self, faults, flags):
        super().start(faults, flags, overrides=("nodes=2", "nproc=1", "wait=true", "grace=3"), sleep=0.1)

    def strike(self, faults):
        for fault in self.random.sample([self.preemption, self.node_loss], faults):
            self.until(lambda: self.launch.run().state == "running")
            some_steps(self)
            before = self.launch.run().started
            if self.launch.run().state == "running":
                fault(before)
                self.struck.append(Strike(fault.__name__.replace("_", " "), "training"))

    def preemption(self, before):
        self.cluster("sbatch", "-p", "high", "-N3", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 1")
        self.until(lambda: self.launch.run().started != before, seconds=240, interval=0.5)

    def node_loss(self, before):
        host = self.random.choice(before.hosts)
        self.cluster.manage("kill-node", host)
        self.until(lambda: self.launch.run().started != before, seconds=240, interval=0.5)
        self.cluster.manage("revive-node", host)
