"""A trainer with a loader worker. It fails once, trains until stopped, and ends in the next allocation."""

import os
import signal
import sys
import time
from pathlib import Path

import torch


def leave(number, frame):
    Path("stopped").write_text(signal.Signals(number).name)
    sys.exit(0)


torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
batches = iter(torch.utils.data.DataLoader(torch.randn(20_000, 4), batch_size=2, num_workers=1))
signal.signal(signal.SIGTERM, leave)
for step, batch in enumerate(batches):
    optimizer.zero_grad()
    (model(batch) - 1).square().mean().backward()
    optimizer.step()
    if os.environ.get("SLURM_RESTART_COUNT"):
        if step > int(Path("reached").read_text()) + 5:
            break
        continue
    time.sleep(0.1)
    if step == 20 and not Path("failed").exists():
        Path("failed").touch()
        raise OSError(5, "Input/output error", "/data/shard-0007.tar")
    if step >= 30:
        Path("reached.new").write_text(str(step))
        os.replace("reached.new", "reached")
