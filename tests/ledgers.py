"""Run folders built from records, for tests of what reads them."""

from launcher.checkpoints.schema import Checkpoint
from launcher.diagnosis.result import Diagnosis, Line
from launcher.policy.rules import Decision
from launcher.run.ledger import Ledger
from launcher.run.records import Began, Decided, Ended, Finished, Opened, Started
from launcher.run.replay import Run
from launcher.shared.loss_curve import LOSS
from launcher.shared.paths import RunFolder

ARGUMENTS = ["run_dir=somewhere", "nproc=2", "--", "train.py", "--note", "a b"]


def fold(records):
    run = Run()
    for record in records:
        run.add(record)
    return run


def write(path, records, losses=None):
    """`losses` maps an attempt's number to its (step, loss) pairs."""
    folder = RunFolder(path)
    folder.path.mkdir(parents=True, exist_ok=True)
    ledger = Ledger(folder)
    for record in records:
        ledger.write(record)
    for number, pairs in (losses or {}).items():
        folder.attempt(number).path.mkdir(parents=True, exist_ok=True)
        folder.attempt(number).losses.write_bytes(b"".join(LOSS.pack(*pair) for pair in pairs))
    return folder


def saved(step):
    return Checkpoint(f"step-{step}", step, "/out/last.pt", time=1.0)


def opening(**fields):
    return [Opened("toy", ARGUMENTS, time=0, **fields), Started(["node1"], 1, 0.0, time=100)]


def recovered(text="FloatingPointError: loss is nan", **fields):
    """NaN at step 80, back to step 60 with half the learning rate, and on to step 100."""
    diagnosis = Diagnosis(
        "nan_loss", text, 1, "node1", "train.py:7: step()", evidence=[Line(text, 3, "a.err")]
    )
    cut = {"lr_scale": 0.5}
    return [
        *opening(**fields),
        Began(1, time=100),
        Finished(1, diagnosis, 80, 9.0, first_step_time=110, checkpoint=saved(70), watched=True, time=190),
        Decided(Decision("rollback", "the first rung", cut, before=60), time=190),
        Began(2, cut, saved(60), time=191),
        Finished(2, None, 100, 0.25, None, 195, saved(100), True, ["lr_scale"], watched=True, time=235),
        Ended("succeeded", "it finished", 0, time=235),
    ]


def failed(cls="user_error", text="KeyError: 'lr'", **fields):
    diagnosis = Diagnosis(cls, text, 1, "node1", "train.py:3: config['lr']", advice="Fix the line.")
    return [
        *opening(**fields),
        Began(1, time=100),
        Finished(1, diagnosis, time=105),
        Decided(Decision("stop", "a restart cannot help"), time=105),
        Ended("failed", "a restart cannot help", 1, time=105),
    ]
