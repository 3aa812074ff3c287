"""The fork server's main script. The probe's `sitecustomize` has made `_launcher` importable."""

import os
import sys
from importlib import import_module

if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]
    program = import_module("_launcher.warm.server").main(*sys.argv[1:])
    # A fork runs its program from here, so that it ends through the interpreter's own exit.
    program()
