"""The file in which the supervisor tells an attempt's processes how to hand the script its checkpoint.

It exists only in an attempt that tries a guess. A script's parser may need it before the probe is active, so
this module must stay cheap to import.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FILE_NAME = "resume-guess.json"
# The values of `via` for a library's own method. The others are argparse, click and hydra.
METHODS = {"lightning": "Trainer.fit", "transformers": "Trainer.train"}


def read(attempt_folder: str) -> dict[str, Any]:
    """The orders, or nothing if there are none. Their keys are:

    - `via`, `program` and `name`: which parser or method of which script has which option;
    - `value`: what it is given, or None for a switch;
    - `is_path`: the value is the checkpoint, so the script must resume from that very step;
    - `is_confirmed`: it has worked in an earlier attempt;
    - `call`, `other_calls`: for a method, the call that is to get it, and those that are not.
    """
    path = os.path.join(attempt_folder, FILE_NAME)
    if not (attempt_folder and os.path.exists(path)):
        return {}
    import json

    with open(path, "rb") as file:
        return json.load(file)
