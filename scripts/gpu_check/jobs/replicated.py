"""A DataParallel trainer. With `--ints` its model comes to return ints, which `gather` cannot join."""

import argparse
import os

if "LOCAL_RANK" in os.environ:
    # The remedy `ddp` refuses ranks of one node that would share a GPU, so each poses as a node of its own.
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")

from common import device, nn, report, torch

parser = argparse.ArgumentParser()
parser.add_argument("--ints", action="store_true")
args = parser.parse_args()
slices = []  # the length of each input to the model


class Detector(nn.Sequential):
    def forward(self, x: torch.Tensor, with_strides: bool) -> tuple:
        slices.append(len(x))
        return (super().forward(x), [8, 16]) if with_strides else (super().forward(x),)


torch.manual_seed(0)
device.prepare()
core = Detector(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).double().to(device.TYPE)
model = device.in_two_replicas(core)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for step, x in enumerate(torch.randn(20, 32, 6).double().to(device.TYPE), 1):
    logits = model(x, with_strides=args.ints and step >= 10)[0]
    optimizer.zero_grad()
    nn.functional.cross_entropy(logits, x[:, :3].argmax(1)).backward()
    optimizer.step()

weights = nn.utils.parameters_to_vector(core.parameters()).tolist()
report(core, weights=weights, slice=slices[-1], slices=len(slices))
