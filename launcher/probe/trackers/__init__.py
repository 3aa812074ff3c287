"""Keeps what a script logs in order across its restarts.

- `tables` notes the CSV files that it writes, for the report.
- `event_marks` notes the step at which each TensorBoard event was logged, and `one_curve` uses that to take
  out the events of abandoned steps.
- `wandb_runs` gives each call of `wandb.init` a run of its own.

Each is imported only once the script needs it.
"""
