"""The SLURM jobs that a run's command has submitted.

SLURM does not know who submitted a job. So the command finds a script in front of `sbatch` on its PATH,
which calls the real one and notes the id that it prints.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from launcher.shared.fileio import write_atomically
from launcher.shared.paths import RunFolder
from launcher.slurm import queue

_SBATCH = rb"""#!/bin/sh
# The real sbatch, with a note of the job's id for `launch stop`.
here=${0%/*}
real=$(PATH=${PATH##*"$here":}; command -v sbatch) || { echo "sbatch: command not found" >&2; exit 127; }
note() {
    while IFS= read -r line; do
        id=${line#Submitted batch job }
        case $id in
            "" | *[!0-9]*) ;;  # also a job on another cluster, whose id means something else here
            *) { true >"$here/../submitted/$id"; } 2>/dev/null ;;
        esac
        printf '%s\n' "$line"
    done
    printf %s "$line"
}
exec 3>&1
exit "$({ { "$real" "$@" 3>&- 4>&-; echo $? >&4; } | note >&3; } 4>&1)"
"""


def path_entry(folder: RunFolder) -> Path | None:
    """The folder to put first on the command's PATH. None where there is no SLURM."""
    entry = folder.slurm / "bin"
    return entry if os.pathsep not in str(entry) and shutil.which("sbatch") else None


def prepare(folder: RunFolder) -> None:
    if entry := path_entry(folder):
        for each in (folder.slurm, entry, folder.slurm / "submitted"):
            each.mkdir(mode=0o700, exist_ok=True)
        write_atomically(entry / "sbatch", _SBATCH, mode=0o700)


def cancel(folder: RunFolder) -> list[str]:
    """Cancel those that are still queued or running, and return their ids. Raises UsageError."""
    noted = {}
    with suppress(OSError):
        noted = {note.name: note.stat().st_mtime for note in (folder.slurm / "submitted").iterdir()}
    job_ids = queue.submitted_at(noted)
    if job_ids:
        queue.cancel(*job_ids)
    return job_ids
