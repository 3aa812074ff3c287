"""What a supervisor does in a job: lead, or follow."""

import os
import signal
import sys
import threading
from contextlib import closing, suppress

from launcher.errors import UsageError
from launcher.ledger.file import read_run
from launcher.plan import Plan, load_plan
from launcher.report.terminal import say
from launcher.slurm import allocation
from launcher.slurm.client import SlurmError, ask
from launcher.slurm.request import EXIT_FILE
from launcher.slurm.site import SlurmSite, meeting
from launcher.supervisor.bell import Bell
from launcher.supervisor.crew.follower import follow
from launcher.supervisor.loop import supervise
from launcher.supervisor.station import Station


def play(run_dir: str, bell: Bell) -> int:
    try:
        plan = load_plan(run_dir)
        node, host = allocation.number("SLURM_NODEID"), os.environ["SLURMD_NODENAME"]
        with suppress(OSError):  # the trainer's start will report it
            os.chdir(plan.cwd)
        if node > 0:
            return _follow(plan, node, host, bell)
        hosts = [host]
        if plan.nodes > 1:
            hosts = ask("scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()
        return _lead(plan, SlurmSite(plan, hosts, bell))
    except (UsageError, SlurmError, ConnectionError) as error:
        say(str(error))
        return 2


def _lead(plan: Plan, site: SlurmSite) -> int:
    if plan.executor != "slurm":
        threading.Thread(target=_stop_with_launch, daemon=True).start()
    if ended := read_run(plan.folder).ended:
        say(f"Nothing is left for job {site.job_id} to do: the run ended as {ended.state}.")
        code = ended.exit_code
        site.close(code)
    else:
        code = supervise(plan, site)
    with suppress(OSError):
        (plan.folder.slurm / EXIT_FILE).write_text(str(code))
    return code


def _stop_with_launch() -> None:
    """In the user's own allocation, `launch` holds our input open for as long as it wants the run."""
    with suppress(OSError):
        os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _follow(plan: Plan, node: int, host: str, bell: Bell) -> int:
    with (
        closing(meeting(plan).join(node, bell.signals)) as link,
        closing(Station(plan, node, host, bell, _echo)) as station,
    ):
        if follow(link, station, bell):
            return 0
    say(f"{host} has lost the leader and stops.")
    return 1


def _echo(rank: int | None, kind: str, data: bytes) -> None:
    stream = sys.stdout if kind == "out" else sys.stderr
    with suppress(OSError):
        stream.buffer.write(data)
        stream.buffer.flush()
