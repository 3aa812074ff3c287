"""The value that a job's function returned, which is kept in the folder of the attempt that finished.

Numbers are also stored as JSON. The report reads those, and so does a sweeper on a login node, which could
not load a CUDA tensor.
"""

import json
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from launcher.hydra_plugin import pickling
from launcher.shared.fileio import write_atomically
from launcher.shared.paths import AttemptFolder


def store(value: Any, folder: AttemptFolder, shares_main: bool) -> None:
    """Never raises: the training has finished, and must not be repeated for the sake of its return value."""
    with suppress(Exception):
        write_atomically(folder.returned_numbers, json.dumps(_numbers(value)).encode())
    try:
        write_atomically(folder.returned, pickling.dumps(value, shares_main))
    except Exception as error:
        print(f"[launch] Warning: the job's return value cannot be stored: {error}", file=sys.stderr)


def _numbers(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _number(item) for key, item in value.items()}
    return list(map(_number, value)) if isinstance(value, list | tuple) else _number(value)


def _number(value: Any) -> float:
    """Raises unless `value` is a number, or a tensor or an array of one."""
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, int | float):
        raise TypeError(number)
    return number


def load(folder: AttemptFolder) -> Any:
    """None if nothing was stored, as when the function ended with `sys.exit(0)`."""
    try:
        return pickle.loads(folder.returned.read_bytes())
    except Exception as error:
        with suppress(FileNotFoundError):
            return json.loads(folder.returned_numbers.read_bytes())
        if isinstance(error, FileNotFoundError):
            return None
        raise
