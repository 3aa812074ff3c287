"""Helpers that know nothing about training: errors, units, YAML, disks, the terminal."""
