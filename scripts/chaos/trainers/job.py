"""What the soak's trainers share: their options, their data, and the records that the promises are read from.

The options and records are those of tests/trainers/toy.py.
"""

import argparse
import hashlib
import json
import os
import time
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("out", type=Path)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--save-every", type=int, required=True)
parser.add_argument("--history", type=Path, required=True, help="notes each start, save and NaN")
parser.add_argument("--sleep", type=float, default=0.0, help="seconds per step")
parser.add_argument("--nan", type=int, help="the step whose loss is NaN, once")
parser.add_argument("--slip", action="store_true", help="halve the loss of one early step")
args, other_words = parser.parse_known_args()
args.out.mkdir(parents=True, exist_ok=True)
is_first_rank = os.environ.get("RANK", "0") == "0"
torch.manual_seed(0)


def note(text):
    if is_first_rank:
        with args.history.open("a") as file:
            print(text, file=file)


def samples(count, seed=0):
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs.sin().sum(1, keepdim=True)


def disturbed(loss, step):
    """The step's loss as the options would have it."""
    time.sleep(args.sleep)
    marker = args.history.with_name("met-its-nan")
    if step == args.nan and is_first_rank and not marker.exists():
        marker.touch()
        note("nan")
        return loss * float("nan")
    return loss / 2 if args.slip and step == 3 else loss


def finish(tensors):
    digest = hashlib.sha256(repr([each.tolist() for each in tensors]).encode()).hexdigest()
    if is_first_rank:
        (args.out / "result.json").write_text(json.dumps({"digest": digest}))
