"""The first code to run on each node of a job, by way of `launcher.slurm.task`."""

import signal
import sys

from launcher.supervisor.wakeup import Wakeup

# Handled before the rest is imported: that takes seconds on a cold shared disk, and a signal would be fatal.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def main(run_dir: str) -> int:
    wakeup = Wakeup()
    wakeup.listen(*_SIGNALS)
    from launcher.executors.slurm import roles

    return roles.run_on_node(run_dir, wakeup)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
