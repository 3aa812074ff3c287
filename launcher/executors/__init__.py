"""Where a supervisor runs."""
