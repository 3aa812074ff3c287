"""Checks on a run, from the trainer's own records and not from the launcher's."""

import json

OTHER_WEIGHTS = "the weights differ from an undisturbed run's"


def digest(out):
    try:
        return json.loads((out / "result.json").read_text())["digest"]
    except (OSError, ValueError):
        return None


def latest_save(history):
    """The step of the checkpoint that the trainer last wrote or started from."""
    lines = [line.split() for line in history.read_text().splitlines()]
    return next((int(line[1]) for line in reversed(lines) if line[0] in ("saved", "start")), 0)


def lost_checkpoints(history, save_every):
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
            cost = {"filled": 0, "truncated": 3 * save_every, "nan": 6 * save_every}[word]
            allowance += saved if cost and spares_dropped else cost
