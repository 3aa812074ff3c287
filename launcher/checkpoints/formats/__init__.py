"""What a library knows better about its own checkpoints. No format needs a file here to be rolled back."""

from __future__ import annotations

from . import archives, dcp, deepspeed, huggingface


def is_whole(path: str) -> bool | None:
    """None unless the file itself shows it. Nothing pickled is run, nor even read."""
    return True if dcp.is_marker(path) else archives.is_whole(path)


def resume_folders(paths: list[str]) -> list[str]:
    """Of the files of one save, the folders that a library takes as a whole. The outermost comes first."""
    found = {library.folder(path) for path in paths for library in (huggingface, deepspeed, dcp)}
    return sorted(filter(None, found), key=lambda folder: (len(folder), folder))
