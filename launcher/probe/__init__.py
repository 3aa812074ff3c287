"""Runs inside the trainer: observes it, applies remedies and guards its checkpoints."""
