"""The verbs of `launch`."""
