"""A fork server that has imported the launcher, and read its bundled files: `forking_launch.py SOCKET`."""

import sys
from importlib import import_module

from fork_server import serve

from launcher.config.search_path import bundled_folder
from launcher.config.verbs import VERBS
from launcher.diagnosis import catalogue
from launcher.report import page


def reopen_stderr():
    """The inherited object remembers whether the server's own stderr could seek."""
    sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115


for name in ("config.compose", "cli.main", "cli.run", *(f"cli.{verb}" for verb in VERBS)):
    import_module(f"launcher.{name}")
for name in ("launch", "policy/default", "executor/local"):
    bundled_folder().content(name)
catalogue.load()
page.template("run.html")
serve(sys.argv[1], reopen_stderr)
