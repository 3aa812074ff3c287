"""A client for SLURM's commands and environment variables. It knows nothing about runs."""
