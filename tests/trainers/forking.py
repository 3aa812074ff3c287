"""Imports torch once, then forks a rank for each script that arrives on standard input.

A request is a line of JSON with `env`, `cwd` and `script`; the answer is a line with the exit status.
The scripts use the helpers below. The first weight counts the steps, so a file shows its own age.
"""

import json
import os
import signal
import sys
import traceback

from _launcher.probe import install

install.prepare()

import torch  # noqa: E402

torch.set_num_threads(1)
torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)  # the first one imports much of torch


def helpers():
    model = torch.nn.Linear(4, 1)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=1e-30)

    def step():
        return int(model.weight[0, 0].item())

    def train(steps=1):
        for _ in range(steps):
            optimizer.zero_grad()
            (-model(torch.ones(4))).sum().backward()
            optimizer.step()

    def state(poisoned=False):
        weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        if poisoned:
            weights["weight"][0, 1] = float("nan")
        return {"model": weights, "optimizer": optimizer.state_dict(), "step": step()}

    def resume(source):
        saved = torch.load(source)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    class Fatal:
        """Kills the process in the middle of the save that it is part of."""

        __reduce__ = die

    return {**locals(), "os": os, "torch": torch, "rank": int(os.environ["RANK"])}


def rank_main(request):
    os.dup2(2, 1)
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    install.activate()
    try:
        exec(request["script"], helpers())
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)


for line in sys.stdin:
    if os.fork() == 0:
        rank_main(json.loads(line))
    status = os.wait()[1]
    print(-os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status), flush=True)
