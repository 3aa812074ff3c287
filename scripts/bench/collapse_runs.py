#!/usr/bin/env python3
"""Trains small models, with and without a fault, and writes their curves for collapse.py to replay.

Each run is one JSON file: the loss of every step, and a held-out error and loss fifty times in the run.
A fault does not decide the label, since many models get over theirs.

Seeds 0 to 29 give 3,000 runs of 150 to 4,000 steps, with nine kinds of fault or with none. Runs of one seed
and model share their start, so they are not independent.
"""

import argparse
import copy
import json
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

DIGITS = load_digits()
IMAGES, LABELS = torch.tensor(DIGITS.data).float() / 16, torch.tensor(DIGITS.target)
TRAIN = 1500


class Problem(NamedTuple):
    model: nn.Module
    draw: Callable  # (size, held out) -> inputs, targets
    loss: Callable
    error: Callable
    rates: dict[str, float]


def mlp(*sizes: int) -> nn.Sequential:
    layers = [
        layer for pair in zip(sizes, sizes[1:], strict=False) for layer in (nn.Linear(*pair), nn.ReLU())
    ]
    return nn.Sequential(*layers[:-1])


def digits(size: int, held_out: bool = False):
    rows = torch.arange(TRAIN, len(IMAGES)) if held_out else torch.randint(TRAIN, (size,))
    return IMAGES[rows], LABELS[rows]


def wrong(output, target):
    return (output.argmax(1) != target).float().mean()


def classifier() -> Problem:
    return Problem(mlp(64, 48, 48, 10), digits, F.cross_entropy, wrong, {"sgd": 0.03, "adam": 3e-3})


def convnet() -> Problem:
    front = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()]
    model = nn.Sequential(*front, *mlp(128, 32, 10))
    return Problem(
        model, digits, nn.CrossEntropyLoss(label_smoothing=0.1), wrong, {"sgd": 0.03, "adam": 3e-3}
    )


def teacher(scale: float, noise: float) -> Callable:
    weights = torch.randn(8, 2) / 2

    def draw(size, held_out=False):
        inputs = torch.randn(size, 8)
        return inputs, scale * ((inputs @ weights).tanh() + noise * torch.randn(size, 2))

    return draw


def regression() -> Problem:
    draw = teacher(1, random.choice([0, 0.1, 0.3]))
    return Problem(mlp(8, 32, 32, 2), draw, F.mse_loss, F.mse_loss, {"sgd": 0.02, "adam": 3e-3})


def likelihood() -> Problem:
    """A Gaussian's log-likelihood, which goes below zero."""

    def loss(output, target):
        return F.gaussian_nll_loss(output[:, :2], target, F.softplus(output[:, 2:]) + 1e-3)

    def error(output, target):
        return F.mse_loss(output[:, :2], target)

    return Problem(mlp(8, 32, 32, 4), teacher(1, 0.1), loss, error, {"adam": 3e-3})


def autoencoder() -> Problem:
    def draw(size, held_out=False):
        return (digits(size, held_out)[0],) * 2

    def loss(output, target):
        return F.binary_cross_entropy_with_logits(output, target, reduction="sum") / len(target)

    def error(output, target):
        # Against the mean image, which any model learns at once.
        return (F.mse_loss(output.sigmoid(), target) / target.var(0).mean()).clamp(max=1)

    return Problem(mlp(64, 48, 16, 48, 64), draw, loss, error, {"sgd": 0.005, "adam": 5e-3})


class Sequence(nn.Module):
    def __init__(self, attention: bool):
        super().__init__()
        self.tokens, self.places = nn.Embedding(12, 16), nn.Parameter(torch.randn(6, 16))
        self.mix = nn.Linear(16, 48) if attention else nn.RNN(16, 16, batch_first=True)
        self.head = mlp(16, 32, 12)

    def forward(self, tokens):
        state = self.tokens(tokens) + self.places
        if isinstance(self.mix, nn.RNN):
            state = self.mix(state)[0]
        else:
            parts = self.mix(F.layer_norm(state, (16,))).chunk(3, -1)
            state = state + F.scaled_dot_product_attention(*parts, is_causal=True)
        return self.head(state).transpose(1, 2)


def echo(size: int, held_out: bool = False):
    """Each token's target is the one before it, but for a tenth that are noise."""
    tokens = torch.randint(12, (size, 6))
    noise = torch.rand(size, 6) < 0.1
    return tokens, torch.where(noise, torch.randint(12, (size, 6)), F.pad(tokens, (1, -1)))


def transformer() -> Problem:
    return Problem(Sequence(attention=True), echo, F.cross_entropy, wrong, {"adam": 1e-2})


def recurrent() -> Problem:
    return Problem(Sequence(attention=False), echo, F.cross_entropy, wrong, {"sgd": 0.1, "adam": 1e-2})


class Record:
    def __init__(self, steps: int, evaluate: Callable):
        self.every, self.evaluate = max(5, steps // 50), evaluate
        self.losses, self.checks = [], []
        self.check()

    def check(self) -> None:
        with torch.no_grad(), torch.random.fork_rng():
            torch.manual_seed(0)
            self.checks.append((len(self.losses), *map(float, self.evaluate())))

    def add(self, loss) -> None:
        self.losses.append(float(loss))
        if len(self.losses) % self.every == 0:
            self.check()


def update(optimizer, loss) -> float:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


@torch.no_grad()
def strike(kind: str, model: nn.Module, optimizer) -> None:
    """The faults that happen once."""
    linear = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    if kind == "dying ReLUs":
        linear[-2].bias -= 1e3
    elif kind == "corrupted weights":
        weight = random.choice(linear).weight
        weight += torch.randn_like(weight) * (torch.rand_like(weight) < 0.2) * 10 ** random.uniform(1, 3)
    elif kind == "Adam blow-up":  # the second moments are lost, and the new ones lag behind the gradients
        optimizer.param_groups[0]["betas"] = (0.99, 1 - 1e-6 if random.random() < 0.3 else 0.1)
        for state in optimizer.state.values():
            state["exp_avg_sq"].zero_()
    elif kind == "attention collapse":  # the logits grow until the softmax passes no gradient
        model.mix.weight[:32] += 30 * torch.randn(32, 16)
    elif kind == "weight decay":
        group = optimizer.param_groups[0]
        group["weight_decay"] = 10 ** random.uniform(-2, -1) / group["lr"]


def rate(kind: str, step: int, steps: int, at: int, size: float) -> float:
    """The factor on the learning rate."""
    if kind == "rate peak":
        return size if at <= step < at + 30 else 1
    if kind == "rate ramp":
        return size ** max(0, min(1, 4 * (step - at) / steps))
    if kind == "rate too high":
        return 10 * size
    if kind == "cosine restarts":
        return 1.5 * (1 + math.cos(math.pi * (4 * step / steps % 1)))
    return 1


def supervised(make: Callable, kind: str, steps: int) -> dict:
    model, draw, loss, error, rates = make()
    name = "adam" if kind == "Adam blow-up" else random.choice(list(rates))
    if name == "adam":
        optimizer = torch.optim.AdamW(model.parameters(), rates[name], weight_decay=0, fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), rates[name], momentum=0.9)
    batch = random.choice([2, 4]) if kind == "tiny batches" else random.choice([16, 32, 64])
    base = rates[name] / (4 if kind == "tiny batches" else 1)
    at, size = int(steps * random.uniform(0.35, 0.7)), 10 ** random.uniform(1.3, 2.5)
    held_out = draw(256, True)

    def evaluate():
        output = model.eval()(held_out[0])
        model.train()
        return error(output, held_out[1]), loss(output, held_out[1])

    record = Record(steps, evaluate)
    for step in range(steps):
        if step == at:
            strike(kind, model, optimizer)
        optimizer.param_groups[0]["lr"] = base * rate(kind, step, steps, at, size)
        inputs, targets = draw(batch)
        if kind == "shuffled targets" and step >= at or kind == "bad batches" and at <= step < at + 10:
            targets = draw(batch)[1]
        if kind == "curriculum" and inputs.is_floating_point():  # three stages, each with noisier inputs
            inputs = inputs + 0.15 * (3 * step // steps) * torch.randn_like(inputs)
        record.add(update(optimizer, loss(model(inputs), targets)))
    damage = at if kind in FAULTS and kind != "rate too high" else None
    return {"losses": record.losses, "checks": record.checks, "fault": damage}


def gan(steps: int) -> Record:
    maker, judge = mlp(8, 48, 64), mlp(64, 48, 1)
    pace = random.choice([3e-4, 1e-3, 2e-3])
    optimizers = [
        torch.optim.Adam(net.parameters(), pace, (0.5, 0.999), fused=True) for net in (maker, judge)
    ]
    optimizers[1].param_groups[0]["lr"] *= random.choice([1, 4])  # a judge that wins makes the sum climb
    cost = random.choice([F.softplus, F.softplus, lambda logit: (1 + logit) ** 2 / 2])

    def distance():
        fake = maker(torch.randn(256, 8)).sigmoid()
        return ((fake.mean(0) - IMAGES.mean(0)).norm() + (fake.std(0) - IMAGES.std(0)).norm(),) * 2

    record = Record(steps, distance)
    for _ in range(steps):
        fake = maker(torch.randn(32, 8)).sigmoid()
        judged = update(optimizers[1], (cost(-judge(digits(32)[0])) + cost(judge(fake.detach()))).mean())
        record.add(judged + update(optimizers[0], cost(-judge(fake)).mean()))
    return record


def annealed(steps: int) -> Record:
    encoder, decoder = mlp(64, 48, 16), mlp(8, 48, 64)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3, fused=True)
    period = steps / random.choice([1, 4])

    def bound(images, weight):
        mean, spread = encoder(images).chunk(2, 1)
        output = decoder(mean + torch.randn_like(mean) * (spread / 2).exp())
        divergence = (mean**2 + spread.exp() - 1 - spread).sum() / 2
        fit = F.binary_cross_entropy_with_logits(output, images, reduction="sum")
        return (fit + weight * divergence) / len(images)

    record = Record(steps, lambda: (bound(IMAGES[TRAIN:], 1),) * 2)
    for step in range(steps):
        record.add(update(optimizer, bound(digits(32)[0], min(1, 2 * (step / period % 1)))))
    return record


def balance(state, action):
    """One move of a pole that falls over unless it is pushed back: the next state, and whether it stands."""
    speed = state[:, 1] + 0.3 * state[:, 0] + 0.2 * (2 * action - 1)
    state = torch.stack([state[:, 0] + 0.3 * speed, speed], 1)
    return state, state[:, 0].abs() < 1


def play(policy, count: int, sample: bool = False):
    state, standing, moves = 0.1 * torch.randn(count, 2), torch.ones(count), []
    for _ in range(15):
        logits = policy(state)
        action = (logits - torch.empty_like(logits).exponential_().log() if sample else logits).argmax(1)
        after, stands = balance(state, action)
        moves.append((state, action, standing))
        state, standing = after.clamp(-2, 2), standing * stands
    return [torch.stack(column) for column in zip(*moves, strict=True)]


def policy_gradient(steps: int) -> Record:
    policy, baseline = mlp(2, 16, 2), random.choice([0, 1])
    optimizer = torch.optim.Adam(policy.parameters(), random.choice([1e-3, 3e-3]), fused=True)
    record = Record(steps, lambda: (1 - play(policy, 64, sample=True)[2].mean(),) * 2)
    for _ in range(steps):
        with torch.no_grad():
            states, actions, standing = play(policy, 8, sample=True)
        returns = standing.flip(0).cumsum(0).flip(0)
        surprise = F.cross_entropy(policy(states).transpose(1, 2), actions, reduction="none")
        advantage = returns - baseline * returns.mean(1, keepdim=True)
        record.add(update(optimizer, (surprise * advantage * standing).sum(0).mean()))
    return record


def dqn(steps: int) -> Record:
    values, every = mlp(2, 32, 32, 2), random.choice([20, 100])
    cost = random.choice([F.mse_loss, F.smooth_l1_loss])
    optimizer = torch.optim.Adam(values.parameters(), 2e-3, fused=True)
    record = Record(steps, lambda: (1 - play(values, 64)[2].mean(),) * 2)
    for step in range(steps):
        if step % every == 0:
            frozen = copy.deepcopy(values).requires_grad_(False)
        state, action = 2 * torch.rand(32, 2) - 1, torch.randint(2, (32,))
        after, stands = balance(state, action)
        target = 1 + 0.99 * stands * frozen(after).amax(1)
        record.add(update(optimizer, cost(values(state).gather(1, action[:, None])[:, 0], target)))
    return record


def memorised(steps: int) -> Record:
    """Adam on one batch: the loss falls to almost nothing, and wanders there by orders of magnitude."""
    model, (inputs, targets) = mlp(8, 32, 2), teacher(1, 0)(16)
    optimizer = torch.optim.Adam(model.parameters(), random.choice([3e-3, 1e-2]), fused=True)
    record = Record(steps, lambda: (F.mse_loss(model(inputs), targets),) * 2)
    for _ in range(steps):
        record.add(update(optimizer, F.mse_loss(model(inputs), targets)))
    return record


PROBLEMS = [classifier, convnet, regression, likelihood, autoencoder, transformer, recurrent]
BENIGN = ["plain", "tiny batches", "cosine restarts", "bad batches", "curriculum"]
FAULTS = ["rate peak", "rate ramp", "rate too high", "dying ReLUs", "corrupted weights", "Adam blow-up"]
FAULTS += ["weight decay", "shuffled targets", "attention collapse"]
UNUSUAL = {
    "GAN": gan,
    "KL annealing": annealed,
    "policy gradient": policy_gradient,
    "DQN": dqn,
    "near zero": memorised,
}


def runs(seed: int):
    def begin(name: str) -> int:
        """The runs of a problem share their seed, so each faulty one has healthy twins."""
        random.seed(f"{name} {seed}")
        torch.manual_seed(random.getrandbits(32))
        return random.choice([150, 400, 800, 800, 2000])

    for make in PROBLEMS:
        for kind in BENIGN + FAULTS:
            steps = begin(make.__name__)
            if kind == "attention collapse" and make is not transformer:
                continue
            if kind == "curriculum" and make in (transformer, recurrent):
                continue
            yield {"problem": make.__name__, "kind": kind, **supervised(make, kind, steps)}
    for kind, train in UNUSUAL.items():
        for twin in range(2):
            record = train(begin(f"{kind} {twin}") * (1 if train is policy_gradient else 2))
            yield {
                "problem": None,
                "kind": kind,
                "losses": record.losses,
                "checks": record.checks,
                "fault": None,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("seeds", type=int, nargs="+")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for seed in arguments.seeds:
        for number, run in enumerate(runs(seed)):
            (arguments.folder / f"{seed}-{number}.json").write_text(json.dumps({"seed": seed, **run}))


if __name__ == "__main__":
    main()
