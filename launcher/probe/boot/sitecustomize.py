"""Starts the probe in every Python process that has this folder on its path.

That may be any version of Python, so this file uses only syntax that all of them can parse.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run_the_sites_own():
    # type: () -> None
    """Python imports one `sitecustomize`, and ours hides any other."""
    path, ours = sys.path[:], sys.modules.pop("sitecustomize")
    others = [
        folder for folder in path if not os.path.abspath(folder).endswith(os.path.join("probe", "boot"))
    ]
    sys.path[:] = others
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        sys.path[:] = path if sys.path == others else [_HERE] + sys.path


if __name__ == "sitecustomize":
    if sys.version_info[:2] >= (3, 8):  # noqa: UP036
        __import__("_launcher_start").start()
    _run_the_sites_own()
