"""The environment variables and the signal through which the supervisor reaches the probe."""

import signal

ATTEMPT_VARIABLE = "LAUNCHER_ATTEMPT"
NODE_VARIABLE = "LAUNCHER_NODE"
BEATS_VARIABLE = "LAUNCHER_BEATS"  # a folder for heartbeats that is local to the node
JOB_VARIABLE = "LAUNCHER_JOB_ID"
TASKS_VARIABLE = "LAUNCHER_TASKS"  # set where each task of srun is a rank
# Ignored by default, so it is safe to send to a process that the probe never reached.
STACK_SIGNAL = signal.SIGURG
