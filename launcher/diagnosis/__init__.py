"""Finds the root cause of a failure in logs and probe events, and returns it as a `Diagnosis`.

`log_files` is the entry point for plain logs, and `live` for an attempt that we ran. A log goes through:

1. `text` decodes it, and `excerpt` keeps the passages that can matter.
2. `transcript` turns those into findings: tracebacks, and lines that match the `catalogue`'s signatures.
3. `last_run` drops the findings of earlier runs, and the errors that the program survived.
4. `root_cause` ranks the rest and picks one.
"""
