"""What srun starts on each node: `python -m launcher.slurm.task RUN_DIR`.

Queued batch scripts of every release name this module, so it cannot move. The code is the executor's, which
this package must not import.
"""

import runpy

if __name__ == "__main__":
    runpy.run_module("launcher.executors.slurm.entry", run_name="__main__")
