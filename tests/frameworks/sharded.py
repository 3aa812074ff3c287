"""What the FSDP2 and DeepSpeed jobs share. Once, their loss climbs from step 45 and is NaN at 58."""

import os
import signal

import torch

STEPS = 70
RANK = int(os.environ["RANK"])
_diverging = []


def say(text):
    if RANK == 0:
        print(text)


def once(name):
    marker = f"struck-{name}-{RANK}"
    return not os.path.exists(marker) and not open(marker, "w").close()


def kill_if(is_due, name):
    if is_due and RANK == 1 and once(name):
        os.kill(os.getpid(), signal.SIGKILL)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))


def batch(step):
    return torch.randn(8, 8, generator=torch.Generator().manual_seed(2 * step + RANK))


def loss(outputs, step):
    if step == 45 and once("climb"):
        _diverging.append(True)
    factor = 1 if not _diverging else 3 ** (step - 44) if step < 58 else float("nan")
    return (outputs.float() - 30).square().mean() * factor
