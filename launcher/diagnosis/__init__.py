"""From text and probe events to a `Diagnosis`."""
