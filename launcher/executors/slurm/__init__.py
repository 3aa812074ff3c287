"""The SLURM executor: submits a run as a job, and runs its supervisors inside the allocation."""
