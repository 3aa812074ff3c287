"""Trains a ResNet-18 on random images, and dies once near its end. Usage: resnet.py PIXELS BATCH STEPS FILE

It appends the time of each step to FILE, which must lie where dry steps may write: under /dev/shm.
"""

import os
import signal
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

pixels, batch, steps = map(int, sys.argv[1:4])


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first = convolution(inputs, outputs, 3, outputs // inputs)
        self.second = convolution(outputs, outputs, 3)
        self.skip = nn.Identity() if inputs == outputs else convolution(inputs, outputs, 1, 2)

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


class Images(Dataset):
    def __len__(self):
        return batch * steps

    def __getitem__(self, index):
        return torch.randn(3, pixels, pixels), index % 1000


widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
stem = convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
model = nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
for step, (images, labels) in enumerate(DataLoader(Images(), batch, shuffle=True), 1):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    print(step, loss.item())
    with open(sys.argv[4], "a") as file:
        print(os.getpid(), time.monotonic(), file=file)
    if step == steps - 1 and not os.path.exists("struck") and not open("struck", "w").close():
        os.kill(os.getpid(), signal.SIGKILL)
