"""Warm restarts: a server that has imported the trainer's libraries forks its agent and its ranks."""
