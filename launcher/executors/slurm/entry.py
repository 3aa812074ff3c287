"""What srun starts on each node: `python -m launcher.slurm.task RUN_DIR`. The first node leads."""

import signal
import sys

from launcher.supervisor.wakeup import Wakeup

# The rest is imported once we listen: that takes seconds on a cold shared disk, and a signal would be fatal.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def main(run_dir: str) -> int:
    wakeup = Wakeup()
    wakeup.listen(*_SIGNALS)
    from launcher.executors.slurm import roles

    return roles.play(run_dir, wakeup)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
