"""Single-process work for the overhead benchmark. Usage: chores.py steps|saves|prints|idles AMOUNT

Each chore times itself, and leaves its figures in ./figures.json.
"""

import json
import os
import resource
import sys
import time
from pathlib import Path
from statistics import median


def trainer(model):
    import torch

    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.ones(1, 32)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def steps(count):
    """CPU seconds that a step takes, when one begins every 20 ms. The probe samples by the clock."""
    import torch

    step = trainer(torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(8))))
    for _ in range(50):
        step()
    began = time.process_time()
    for _ in range(int(count)):
        time.sleep(0.02 - time.monotonic() % 0.02)
        step()
    return {"seconds": (time.process_time() - began) / count}


def saves(gigabytes):
    import torch

    head = torch.nn.Linear(32, 1)
    trainer(head)()
    weights = {f"layer{number}.weight": torch.rand(int(gigabytes * 1e9 / 4 / 50)) for number in range(50)}
    before, seconds = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
    for step in range(3):
        began = time.monotonic()
        torch.save({"model": {**head.state_dict(), **weights}, "step": step}, "last.pt")
        with open("last.pt", "rb") as file:
            os.fsync(file.fileno())
        seconds.append(time.monotonic() - began)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return {"seconds": median(seconds), "growth": growth * 1024}


def prints(seconds):
    """How long it takes to print what 20 MB/s would in that time, at no more than that rate."""
    line, began = "x" * 199 + "\n", time.monotonic()
    for tick in range(int(seconds * 100)):
        for _ in range(1000):
            sys.stdout.write(line)
        time.sleep(max(0, began + (tick + 1) / 100 - time.monotonic()))
    return {"seconds": time.monotonic() - began}


def idles(seconds):
    """A step a second. The file ./idling is there once the start is well past."""
    import torch

    step = trainer(torch.nn.Linear(32, 1))
    for second in range(int(seconds) + 2):
        step()
        if second == 2:
            Path("idling").touch()
        time.sleep(1)
    Path("idling").unlink()
    time.sleep(0.5)
    return {}


if __name__ == "__main__":
    chore = {"steps": steps, "saves": saves, "prints": prints, "idles": idles}[sys.argv[1]]
    Path("figures.json").write_text(json.dumps(chore(float(sys.argv[2]))))
