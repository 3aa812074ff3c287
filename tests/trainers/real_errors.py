"""Makes torch fail in many ways, and writes each traceback to FOLDER/CLASS-NAME.log."""

import io
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, how):
        return how(self, torch.ones(1, 2, requires_grad=True)).sum()


def train(*passes, **options):
    model = DistributedDataParallel(Heads(), **options)
    for how in passes:
        model(how).backward()


def one(model, x):
    return model.a(x)


def both(model, x):
    return model.b(model.a(x))


def twice(model, x):
    return checkpoint(model.a, checkpoint(model.a, model.b(x), use_reentrant=True), use_reentrant=True)


def load_part(share, **options):
    buffer = io.BytesIO()
    torch.save({"weights": torch.ones(500)}, buffer, **options)
    path = Path(sys.argv[1]) / "part.pt"
    path.write_bytes(buffer.getvalue()[: int(share * buffer.tell())])
    torch.load(path)


def gather_an_int():
    nn.DataParallel(Heads()).gather([[3], [3]], "cpu")


def anomaly():
    with torch.autograd.set_detect_anomaly(True):
        (torch.zeros(1, requires_grad=True).sqrt() * 0).sum().backward()


def clip():
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.tensor([float("nan")])
    nn.utils.clip_grad_norm_([weight], 1, error_if_nonfinite=True)


def taken_port():
    first = dist.TCPStore("127.0.0.1", 0, 1, True)
    dist.TCPStore("127.0.0.1", first.port, 1, True)


def full_cache(graph, inputs):
    Path("/dev/full").write_text("code")


FAULTS = {
    "index_out_of_range-label": lambda: nn.functional.cross_entropy(torch.ones(1, 2), torch.tensor([5])),
    "index_out_of_range-token": lambda: nn.Embedding(2, 2)(torch.tensor([5])),
    "index_out_of_range-gather": lambda: torch.ones(2).gather(0, torch.tensor([5])),
    "user_error-shape": lambda: nn.Linear(2, 2)(torch.ones(3)),
    "user_error-broadcast": lambda: torch.ones(2) + torch.ones(3),
    "user_error-view": lambda: torch.ones(2).view(3),
    "user_error-cat": lambda: torch.cat([torch.ones(2, 2), torch.ones(3, 3)]),
    "user_error-channels": lambda: nn.Conv2d(3, 1, 1)(torch.ones(1, 1, 2, 2)),
    "user_error-dimensions": lambda: nn.Conv2d(3, 1, 1)(torch.ones(2)),
    "user_error-permute": lambda: torch.ones(2).permute(1, 0),
    "user_error-norm": lambda: nn.LayerNorm(3)(torch.ones(2)),
    "user_error-item": lambda: torch.ones(2).item(),
    "user_error-dtype": lambda: nn.Linear(2, 2)(torch.ones(1, 2).double()),
    "user_error-convolution": lambda: nn.Conv2d(1, 1, 1)(torch.ones(1, 1, 2, 2).double()),
    "user_error-target": lambda: nn.functional.cross_entropy(torch.ones(1, 2), torch.ones(1)),
    "user_error-indices": lambda: nn.Embedding(2, 2)(torch.ones(1)),
    "user_error-mean": lambda: torch.arange(2).mean(),
    "user_error-no_grad": lambda: torch.ones(1).backward(),
    "user_error-scalar": lambda: torch.ones(2, requires_grad=True).backward(),
    "user_error-numpy": lambda: torch.ones(2, requires_grad=True).numpy(),
    "user_error-keys": lambda: nn.Linear(2, 2).load_state_dict({}),
    "user_error-device": lambda: torch.device("gpu"),
    "user_error-folder": lambda: torch.save({}, Path(sys.argv[1]) / "absent" / "last.pt"),
    "user_error-mask": lambda: torch.ones(2).masked_fill(torch.ones(2), 0),
    "user_error-dot": lambda: torch.ones(2).dot(torch.ones(3)),
    "user_error-one_hot": lambda: nn.functional.one_hot(torch.ones(2)),
    "user_error-traced": lambda: torch.compile(lambda x: x.view(3), backend="eager")(torch.ones(2)),
    "disk_full-compiler": lambda: torch.compile(lambda x: x + 1, backend=full_cache)(torch.ones(2)),
    "host_oom-allocator": lambda: torch.empty(2**60, dtype=torch.uint8),
    "checkpoint_corrupt-empty": lambda: load_part(0),
    "checkpoint_corrupt-zip": lambda: load_part(0.5),
    "checkpoint_corrupt-legacy": lambda: load_part(0.5, _use_new_zipfile_serialization=False),
    "disk_full-save": lambda: torch.save(torch.ones(10**5), "/dev/full"),
    "data_error-worker": lambda: list(DataLoader([torch.ones(1), torch.ones(2)], 2, num_workers=1)),
    "data_parallel-gather": gather_an_int,
    "nan_loss-anomaly": anomaly,
    "nan_loss-clip": clip,
    "nan_loss-normal": lambda: torch.distributions.Normal(
        torch.tensor(float("nan")), 1.0, validate_args=True
    ),
    "rendezvous-port": taken_port,
    "ddp_unused_parameters-head": lambda: train(one, one),
    "ddp_marked_twice-checkpoint": lambda: train(twice),
    "ddp_graph_changed-static": lambda: train(one, one, both, both, static_graph=True),
}

if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for name, fault in FAULTS.items():
        text = "nothing was raised"
        try:
            fault()
        except Exception:
            text = traceback.format_exc()
        (Path(sys.argv[1]) / f"{name}.log").write_text(text)
    os._exit(0)
