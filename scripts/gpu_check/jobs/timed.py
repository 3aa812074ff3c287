"""A trainer that never waits for its device. It times its steps, and counts the waits forced on it."""

import statistics
import time

from common import classifier, device, nn, report, torch

ROUNDS, ROUND_STEPS, COUNTED_STEPS = 14, 10, 60

torch.manual_seed(0)
device.prepare()
model = classifier()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
x = torch.randn(32, 64, device=device.TYPE)
y = x[:, :10].argmax(1)


def train() -> None:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()


seconds = []
for _ in range(ROUNDS):
    start = time.perf_counter()
    for _ in range(ROUND_STEPS):
        train()
    device.synchronize()
    seconds.append((time.perf_counter() - start) / ROUND_STEPS)

waits = 0
for _ in range(COUNTED_STEPS):
    has_waited = device.occupy()
    train()
    waits += has_waited()

report(model, milliseconds=1000 * statistics.median(seconds), waits=waits, counted=COUNTED_STEPS)
