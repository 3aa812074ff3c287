"""Knowledge of particular checkpoint formats, one file for each library.

Any format can be rolled back without a file here. A file only adds what its library knows better. To add
one, write `NAME.py` here and add NAME to `_NAMES`. It defines any of these functions:

- `is_whole(path) -> bool | None`: whether the file was written to its end. None for a file of another
  format, or if the file does not show it. It must never unpickle anything.
- `folder(path) -> str | None`: the folder that the library resumes from, if `path` is the file by which its
  checkpoints are recognised, and otherwise None. It goes by the name alone, as the file may be gone.
- `is_part(path) -> bool`: whether the library writes such a file into each checkpoint's folder, with no state
  in it by which the probe would know it.
"""

from __future__ import annotations

from importlib import import_module

_NAMES = ("dcp", "deepspeed", "huggingface", "archives")  # the most general last
_FORMATS = [import_module(f".{name}", __name__) for name in _NAMES]


def is_whole(path: str) -> bool | None:
    """Whether a file was written to its end, by the first format that can tell. None if none can."""
    answers = (each.is_whole(path) for each in _FORMATS if hasattr(each, "is_whole"))
    return next((answer for answer in answers if answer is not None), None)


def is_part(path: str) -> bool:
    return any(each.is_part(path) for each in _FORMATS if hasattr(each, "is_part"))


def resume_folders(paths: list[str]) -> list[str]:
    """The folders that a library would resume from, given the files of one save. The outermost is first."""
    found = {each.folder(path) for each in _FORMATS if hasattr(each, "folder") for path in paths}
    return sorted(filter(None, found), key=lambda folder: (len(folder), folder))
