"""Executors decide where a run's supervisor runs: on this machine, or in a SLURM job."""
