"""What the jobs share: the device, the model, and the file in which a job says what it saw.

Several ranks can share one GPU: NCCL takes them for separate hosts, and connects them over loopback.
"""

import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any

WAS_PRELOADED = "torch" in sys.modules
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
os.environ.update(
    NCCL_HOSTID=f"host-{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket", CUBLAS_WORKSPACE_CONFIG=":4096:8"
)

import torch  # noqa: E402
from torch import nn  # noqa: E402

# Never by asking torch: a job that has lost its GPU must fail, and not pass on the CPU.
if os.environ.get("GPU_CHECK_DEVICE") == "cpu":
    import on_cpu as device
else:
    import on_gpu as device


def classifier() -> nn.Module:
    blocks = [
        nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), device.ReLU(), nn.Dropout(0.1))
        for _ in range(device.BLOCKS)
    ]
    return nn.Sequential(*blocks, nn.Linear(64, 10)).to(device.TYPE)


def report(model: nn.Module, **seen: Any) -> None:
    weights = [getattr(each, "_local_tensor", each).detach().cpu().flatten() for each in model.parameters()]
    values = torch.cat(weights)
    assert values.isfinite().all(), "the job ends with weights that are not finite"
    seen |= {"digest": hashlib.sha256(repr(values.tolist()).encode()).hexdigest(), "preloaded": WAS_PRELOADED}
    if RANK == 0:
        Path("seen.json").write_text(json.dumps(seen))
