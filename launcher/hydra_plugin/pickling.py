"""Pickles what passes between the submitting process and a job."""

import io
import sys
from typing import Any

import cloudpickle


class _SharedMainPickler(cloudpickle.Pickler):
    """Refers to the script's own classes by name, where cloudpickle would copy them.

    A member of a copied enum would differ from the script's own, and `cfg.mode == Mode.FAST` would be false.
    """

    def reducer_override(self, obj: Any) -> Any:
        is_named = isinstance(obj, type) and obj.__module__ == "__main__"
        if is_named and getattr(sys.modules["__main__"], obj.__qualname__, None) is obj:
            return NotImplemented
        return super().reducer_override(obj)


def dumps(value: Any, shares_main: bool) -> bytes:
    """`shares_main` says whether the process that loads the value runs the same script as this one."""
    buffer = io.BytesIO()
    (_SharedMainPickler if shares_main else cloudpickle.Pickler)(buffer).dump(value)
    return buffer.getvalue()
