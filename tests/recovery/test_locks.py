from harness import PYTHON

SCRIPT = """
import gc, os, threading, torch
from _launcher.probe.install import probe

weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for _ in range(2):
    weight.sum().backward()
    optimizer.step()

def chores():
    probe.fact("accumulates")
    probe.write_losses()

recorder = next(thing for thing in gc.get_objects() if type(thing).__name__ == "Recorder")
with recorder.working("a save"):
    thread = threading.Thread(target=chores, daemon=True)
    thread.start()
    thread.join(30)
    if thread.is_alive():
        os._exit(3)
"""


def test_the_probes_own_writes_do_not_wait_for_a_save(launch):
    """A save waits for them in turn, so that would be a deadlock."""
    (launch.cwd / "train.py").write_text(SCRIPT)
    launch.train("policy=observe", "warm=false", command=[PYTHON, "train.py"], check=0)
