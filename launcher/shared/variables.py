"""The environment variables and the signal through which the supervisor reaches the probe."""

import signal

ATTEMPT_VARIABLE = "LAUNCHER_ATTEMPT"
NODE_VARIABLE = "LAUNCHER_NODE"
BEATS_VARIABLE = "LAUNCHER_BEATS"  # a folder for heartbeats that is local to the node
JOB_VARIABLE = "LAUNCHER_JOB_ID"
TASKS_VARIABLE = "LAUNCHER_TASKS"  # set where each task of srun is a rank
HISTORY_VARIABLE = "LAUNCHER_HISTORY"  # the first attempt of this experiment, and the first of this launch
WANDB_VARIABLE = "LAUNCHER_WANDB_RUN_ID"  # equals WANDB_RUN_ID as long as that is the launcher's
CHECK_VARIABLE = "LAUNCHER_CHECK"  # the scratch folder of `launch check`; set only during one
# Ignored by default, so it is safe to send to a process that the probe never reached.
STACK_SIGNAL = signal.SIGURG
