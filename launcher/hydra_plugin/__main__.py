"""The program of a job that was submitted without a script, as from a notebook."""

import sys

from launcher.hydra_plugin.job import run_function

if __name__ == "__main__":
    run_function(sys.argv[1:])
