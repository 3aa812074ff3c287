"""Spares the tests' interpreters most of their garbage collection, a quarter of the cost of importing torch.

`conftest.py` puts this folder on PYTHONPATH. The tests of how a process starts and ends go without it.
"""

import atexit
import gc
import sys

_scripts = []


@atexit.register
def _skip_the_last_collections():
    # Python empties a module that is still referred to, so the script's objects are finalised all the same.
    _scripts.append(sys.modules.get("__main__"))
    gc.freeze()


gc.set_threshold(200_000)
