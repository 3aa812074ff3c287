"""Renders a plan and the remedies in force as a trainer's arguments and environment.

This runs at every restart, so it must not import Hydra.
"""

from launcher.command.description import banner, describe, opening
from launcher.command.invocation import Invocation, for_probe, render, resume_words
from launcher.command.probe_copy import copy_probe, package
from launcher.command.shell import is_in_setup, wrap_in_shell

__all__ = [
    "Invocation",
    "banner",
    "copy_probe",
    "describe",
    "wrap_in_shell",
    "for_probe",
    "is_in_setup",
    "opening",
    "package",
    "render",
    "resume_words",
]
