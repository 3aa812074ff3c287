"""Checks on a run, from the trainer's own records and not from the launcher's."""

import json

SAVE_EVERY = 5


def digest(out):
    try:
        return json.loads((out / "result.json").read_text())["digest"]
    except (OSError, ValueError):
        return None


def lost_checkpoints(history):
    """Each start must be from the latest save, less what the faults since then may cost."""
    saved = allowance = 0
    saves_since_fault = 0
    spares_dropped = False
    for line in history.read_text().splitlines():
        word, _, number = line.partition(" ")
        if word == "saved":
            saved, saves_since_fault = int(number), saves_since_fault + 1
            if saves_since_fault > 2:  # the faults are behind it
                allowance, spares_dropped = 0, False
        elif word == "start":
            if int(number) < saved - allowance:
                yield f"a checkpoint was lost: it started from step {number} after saving step {saved}"
            saved = int(number)
        else:
            saves_since_fault = 0
            spares_dropped |= word == "filled"
            # The file before the damaged one, or before the spike, may have been thinned out.
            cost = {"filled": 0, "truncated": 3 * SAVE_EVERY, "nan": 6 * SAVE_EVERY}[word]
            allowance += saved if cost and spares_dropped else cost
