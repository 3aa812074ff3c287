"""Tells whether a file is a checkpoint that this run wrote, and so holds nothing that it did not pickle."""

from __future__ import annotations

from .catalog import Catalog

REFUSAL = "Weights only load failed"  # how `torch.load` begins its error


def is_own_checkpoint(catalog: Catalog, path: str) -> bool:
    """Whether the file at the real path `path` is part of one of the run's saves, and still as it was.

    A file that the script has only written, such as a download, is not.
    """
    version = catalog.at(path)
    if version is None:
        return False
    return bool(version.holds) if version.serialized is None else version.serialized
