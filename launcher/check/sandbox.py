"""Runs a function in a child process that cannot change the user's files, and removes what it leaves."""

import ctypes
import os
import select
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Generic, Literal, NoReturn, TypeVar

from launcher.check import landlock, mirroring, mounts
from launcher.check.observations import Confinement
from launcher.run.plan import Plan
from launcher.shared.rehearsal import GUARDS_VARIABLE
from launcher.shared.variables import CHECK_VARIABLE
from launcher.supervisor.scheduler import Scheduler
from launcher.supervisor.wakeup import Wakeup
from launcher.util.errors import UsageError
from launcher.util.terminal import say

Method = Literal["namespaces", "landlock", "none"]
METHODS: tuple[Method, ...] = ("namespaces", "landlock")
LAST_WAIT = 20.0  # seconds that the child has to end, once it is overdue or has been told to
_DIE_WITH_PARENT = 1  # for prctl
Result = TypeVar("Result")
Tell = Callable[[str], None]
Work = Callable[[Plan, Confinement, Tell], Result]

UNCONFINED = (
    "This machine cannot keep a script from changing your files ({}), so nothing was run. With --unconfined "
    "the script runs in a copy of its folder, and Python refuses its writes elsewhere. But a program that it "
    "starts, or a native library such as h5py, could then change your real files."
)


class Interrupted(Exception):
    def __init__(self, number: int) -> None:
        self.number = number


class _Refused(Exception):
    """The kernel does not allow a method of confinement."""


@contextmanager
def scratch_folder() -> Iterator[str]:
    # Unlike rmtree, this removes an overlay's work folders, which nobody may enter.
    with tempfile.TemporaryDirectory(prefix="launch-check-", ignore_cleanup_errors=True) as folder:
        yield os.path.realpath(folder)


def _empty(folder: str) -> None:
    with suppress(OSError), tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as doomed:
        for name in set(os.listdir(folder)) - {os.path.basename(doomed)}:
            with suppress(OSError):
                os.rename(os.path.join(folder, name), os.path.join(doomed, name))


@dataclass
class Sandbox(Generic[Result]):
    """Each `run` starts from the user's files as they are, under the best method that the kernel allows."""

    scratch: str
    wakeup: Wakeup
    deadline: float  # by `time.monotonic`
    network: bool = False
    may_be_unconfined: bool = False

    def run(self, plan: Plan, work: Work[Result]) -> Result:
        refusals = []
        unconfined: list[Method] = ["none"] if self.may_be_unconfined else []
        for method in (*(METHODS if sys.platform == "linux" else ()), *unconfined):
            try:
                return self._fork(method, plan, work)
            except _Refused as refusal:
                refusals.append(str(refusal))
            finally:
                _empty(self.scratch)
        raise UsageError(UNCONFINED.format("; ".join(refusals) or "it is not Linux"))

    def _fork(self, method: Method, plan: Plan, work: Work[Result]) -> Result:
        if self.wakeup.signals:
            raise Interrupted(self.wakeup.signals[0])
        ours, theirs = Pipe(duplex=False)
        if not (child := os.fork()):
            ours.close()
            self._be_child(method, plan, work, theirs)
        theirs.close()
        try:
            return self._listen(child, ours)
        finally:
            os.kill(child, signal.SIGKILL)  # its reapers then end whatever it had started
            os.waitpid(child, 0)
            ours.close()

    def _listen(self, child: int, messages: Connection) -> Result:
        until, is_told = self.deadline + LAST_WAIT, False
        while time.monotonic() < until:
            if self.wakeup.signals and not is_told:
                os.kill(child, signal.SIGTERM)
                until, is_told = time.monotonic() + LAST_WAIT, True
            if not select.select([messages], [], [], 0.1)[0]:
                continue
            try:
                message = messages.recv()
            except EOFError:
                break
            if isinstance(message, str):
                say(message)
            elif self.wakeup.signals:
                break
            elif isinstance(message, Exception):
                raise message
            else:
                return message
        if self.wakeup.signals:
            raise Interrupted(self.wakeup.signals[0])
        raise UsageError("The check's own process died or stood still, so there is no result.")

    def _be_child(self, method: Method, plan: Plan, work: Work[Result], messages: Connection) -> NoReturn:
        def send(message: object) -> None:
            with suppress(OSError):
                messages.send(message)

        parent = os.getppid()
        try:
            for number in Scheduler.signals:  # until there is a supervisor, nothing needs an orderly end
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, signal.default_int_handler)
            with open(os.devnull, "wb") as nowhere:
                for descriptor in (1, 2):
                    os.dup2(nowhere.fileno(), descriptor)
            plan, confinement = self._confine(method, plan)
            if sys.platform == "linux":
                ctypes.CDLL(None).prctl(_DIE_WITH_PARENT, ctypes.c_ulong(signal.SIGTERM))
            send(work(plan, confinement, send))
        except (UsageError, _Refused) as error:
            send(error)
        except Exception:
            send(RuntimeError(f"The check itself failed:\n{traceback.format_exc()}"))
        finally:
            if os.getppid() != parent:  # it was killed, and cannot tidy up
                _empty(self.scratch)
            os._exit(0)

    def _confine(self, method: Method, plan: Plan) -> tuple[Plan, Confinement]:
        os.makedirs(plan.run_dir)
        paths = [*mirroring.named_paths(plan), os.path.expanduser("~/.cache")]
        # This also has an automounter mount them, which it cannot do in our namespace.
        folders = [os.path.realpath(mirroring.nearest_folder(path)) for path in paths]
        writable = [each for each in folders if each != "/" and os.access(each, os.W_OK)]
        has_overlays, network = False, "open" if self.network else "guarded"
        try:
            if method == "namespaces":
                mounts.enter()
                mounts.protect(self.scratch, folders)
                has_overlays = all(os.access(each, os.W_OK) for each in writable)
            elif method == "landlock":
                landlock.restrict(self.scratch)
        except OSError as error:
            raise _Refused(error.strerror) from error
        if method == "namespaces" and not self.network:
            with suppress(OSError):  # many clusters allow user namespaces, but not this kind
                mounts.leave_network()
                network = "closed"
        self._set_environment(guards=["files"] * (not has_overlays) + ["network"] * (network == "guarded"))
        confinement = Confinement(method, has_overlays, network)
        return plan if has_overlays else mirroring.move(plan, self.scratch), confinement

    def _set_environment(self, guards: list[str]) -> None:
        own = {name: os.path.join(self.scratch, name) for name in ("tmp", "state", "slurm.conf")}
        os.mkdir(own["tmp"])
        Path(own["slurm.conf"]).touch()  # with which no command of SLURM's can submit, requeue or cancel
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            del os.environ[name]
        os.environ.update(
            SLURM_CONF=own["slurm.conf"],
            TMPDIR=own["tmp"],
            XDG_STATE_HOME=own["state"],
            **{CHECK_VARIABLE: self.scratch, GUARDS_VARIABLE: " ".join(guards)},
        )
        tempfile.tempdir = None
        if "files" in guards:
            os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
        if not self.network:  # or it tries for minutes before it turns to its cache
            os.environ["HF_HUB_OFFLINE"] = "1"
