"""A tree in the scratch folder that stands for `/`, on machines that allow no overlay mounts.

It begins as links to the real files and folders. `unlink_way` makes real folders of those on the way to a
path, so that what is written there stays in the mirror. The mirror only lets writes succeed: what keeps them
from the real files is the kernel's confinement, or `guards`.
"""

from __future__ import annotations

import os
import shutil
from contextlib import suppress


class Mirror:
    def __init__(self, root: str) -> None:
        self.root = root

    def of(self, real: str) -> str:
        return os.path.normpath(self.root + real)

    def unlink_way(self, path: str) -> None:
        """Replace each link to a folder, down to the mirror's `path` itself, by a folder of links."""
        if not os.path.lexists(self.root):
            os.symlink(os.sep, self.root)
        place = self.root
        for name in ("", *os.path.relpath(path, self.root).split(os.sep)):
            above, place = place, os.path.normpath(os.path.join(place, name))
            real = place[len(self.root) :]
            if real and not os.path.lexists(place) and not os.access(os.path.dirname(real), os.R_OK):
                with suppress(OSError):  # `above` could be entered, but not listed
                    os.lstat(real)
                    os.symlink(real, os.path.join(above, name))
            if not os.path.isdir(place):
                return
            if self.leads_out(place):
                self._expand(place)

    def leads_out(self, place: str) -> bool:
        return os.path.islink(place) and not os.path.realpath(place).startswith(self.root + os.sep)

    def _expand(self, link: str) -> None:
        real, folder = os.path.realpath(link), f"{link}.{os.getpid()}~"
        os.mkdir(folder)
        with suppress(PermissionError):
            for entry in os.scandir(real):
                # A link such as `last.pt -> step-5.pt` stays one between neighbours.
                target = os.readlink(entry.path) if entry.is_symlink() else entry.path
                os.symlink(entry.path if os.sep in target else target, os.path.join(folder, entry.name))
        os.unlink(link)
        os.rename(folder, link)

    def copy(self, link: str, keep_content: bool = True) -> None:
        """Replace a link to a real file by a file of the mirror's own."""
        own = f"{link}.{os.getpid()}~"
        if keep_content:
            shutil.copy2(link, own)
        else:
            open(own, "wb").close()
        os.replace(own, link)
