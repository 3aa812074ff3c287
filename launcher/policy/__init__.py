"""From the history of a run and a `Diagnosis` to a `Decision`. Pure."""
