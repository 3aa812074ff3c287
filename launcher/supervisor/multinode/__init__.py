"""Runs on several nodes. The first node's supervisor leads, and those of the others are its followers."""
