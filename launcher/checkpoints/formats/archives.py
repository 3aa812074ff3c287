"""Formats in which a truncated file can be detected: zip archives (`torch.save`, `.npz`) and safetensors."""

from __future__ import annotations

import json
import os
import zipfile

_MOST_HEADER = 100_000_000  # safetensors' own limit


def is_whole(path: str) -> bool | None:
    if os.path.islink(path):
        return True
    with open(path, "rb") as file:
        start = file.read(9)
        if start.startswith(b"PK\x03\x04"):
            return zipfile.is_zipfile(file)
        length = int.from_bytes(start[:8], "little")
        # A text may have a brace there too, but its first bytes never spell so small a length.
        if start[8:] != b"{" or length > _MOST_HEADER:
            return None
        try:
            header = json.loads(b"{" + file.read(length - 1))
            ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
            return bool(os.path.getsize(path) >= 8 + length + max(ends, default=0))
        except (ValueError, LookupError, TypeError):
            return False
