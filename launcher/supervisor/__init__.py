"""The supervisor: the process that starts each attempt, watches it, and decides what happens next.

Start reading at `Supervisor.lead` in `loop.py`. `node/` runs the trainer on one machine, and `multinode/`
connects the supervisors of several.
"""
