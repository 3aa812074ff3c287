"""Decides whether an attempt failed (`verdict`), and what to do after a failure (`decide`).

Each class of failure has a ladder: a list of responses, called rungs, that are tried in order. Everything
here is a pure function of the run's recorded history.
"""
