"""Small DataParallel scripts, each run alone and on several ranks. Usage: cases.py FOLDER

All are forks of this one process, so torch is imported once. FOLDER/results.json has what each returned.
"""

import atexit
import copy
import dataclasses
import functools
import gc
import glob
import json
import os
import random
import shutil
import sys
import traceback
import types
from pathlib import Path

import numpy
import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn

from launcher.probe import remedies
from launcher.probe.core import Probe
from launcher.shared.events import Event, ProbeSettings
from launcher.shared.paths import AttemptFolder

CASES = {}
rank = 0


def case(world=2):
    return lambda function: CASES.setdefault(function.__name__, (function, world)) and function


class Call(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleDict(layers or {"a": nn.Linear(4, 4)})

    def forward(self, *args, **kwargs):
        return self.function(self.layers, *args, **kwargs)


def mlp():
    return nn.DataParallel(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)))


def fit(modules, backward, sizes=(6, 5, 4)):
    weights = [weight for module in modules for weight in module.parameters()]
    optimizer = torch.optim.SGD(weights, lr=0.05, weight_decay=0.1, momentum=0.5)
    for size in sizes:
        optimizer.zero_grad(set_to_none=True)
        backward(torch.randn(size, 4))
        optimizer.step()
    return torch.cat([weight.detach().flatten() for weight in weights]).tolist()


@case(world=3)
def same_with_batches_smaller_than_the_world():
    model = mlp()
    return fit([model], lambda x: model(x).square().mean().backward(), sizes=(1, 2, 4, 7))


@case()
def same_with_two_forward_passes_and_one_backward():
    model = nn.DataParallel(Call(lambda m, x, head: m[head](x), a=nn.Linear(4, 4), b=nn.Linear(4, 4)))
    return fit([model], lambda x: (model(x, "a") @ model(x, head="b").T).logsumexp(1).sum().backward())


@case()
def same_with_backward_passes_one_after_the_other():
    model = mlp()

    def backward(x):
        first, second = model(x), model(-x)
        first.square().sum().backward(retain_graph=True)
        second.sin().sum().backward()
        first.mean().backward()

    return fit([model], backward)


@case()
def same_with_layers_before_and_after_the_model():
    before, model, after = nn.Linear(4, 4), mlp(), mlp()
    return fit([before, model, after], lambda x: after(model(before(x))).square().sum().backward())


@case()
def same_with_parameters_that_only_the_loss_or_nothing_uses():
    layers = {name: nn.Linear(4, 4) for name in "abcd"}
    model = nn.DataParallel(Call(lambda m, x: (m["a"](x), m["b"](x), x.argmax(1)), **layers))
    return fit([model], lambda x: layers["c"](model(x)[0]).square().sum().backward())


@case()
def same_when_a_layer_is_unfrozen_later():
    model = mlp()
    model.module[0].requires_grad_(False)

    def backward(x):
        model(x).square().sum().backward()
        model.requires_grad_(True)

    return fit([model], backward)


@dataclasses.dataclass(frozen=True)
class Output:
    scores: dict
    anchors: list


@case()
def same_with_nested_arguments_and_a_batch_in_dimension_one():
    model = nn.DataParallel(Call(lambda m, batch: Output({"y": m["a"](batch["x"][0])}, [3, None])))
    model.dim = 1

    def backward(x):
        output = model({"x": [torch.stack([x, -x])], "name": "train"})
        assert output.anchors == [3, None]
        output.scores["y"].cumsum(1).square().mean().backward()

    return fit([model], backward)


@case()
def dropout():
    model, x = nn.DataParallel(nn.Dropout()), torch.ones(2, 64)
    return {"masks": model(x).tolist() + model(x).tolist(), "next": torch.rand(()).item()}


@case()
def unseeded():
    model = nn.DataParallel(nn.Identity())
    return model(torch.tensor([random.random(), numpy.random.rand(), torch.rand(()).item()])).tolist()


@case()
def batch_norm():
    model, x = nn.DataParallel(nn.BatchNorm1d(1, momentum=1)), torch.tensor([[1.0], [3.0], [10.0], [30.0]])
    (model(x) * model(x)).sum().backward()
    return model.module.running_mean.item()


@case()
def appearance():
    model = mlp()
    model(torch.ones(2, 4)).sum().backward()
    torch.save(copy.deepcopy(model), "whole.pt")
    return [list(model.state_dict()), dist.is_initialized(), os.environ.get("RANK")]


@case()
def files():
    """Rank 0 only waits, so whatever is on the disk afterwards is rank 1's doing."""
    seen = None
    if rank == 1:
        os.makedirs("out/deep")
        torch.save({"w": 1}, "out/best.tmp")
        os.replace("out/best.tmp", "out/best.pt")
        os.symlink("best.pt", "out/latest.pt")
        numpy.save("out/deep/array", [2])
        shutil.copy2("old/log.txt", "out/copy.txt")
        with open("old/log.txt", "a") as log:
            log.write(" and more")
        Path("old/new.txt").touch()
        seen = [
            torch.load("out/latest.pt")["w"],
            int(numpy.load("out/deep/array.npy")[0]),
            Path("old/log.txt").read_text(),
            sorted(glob.glob("o*/*.*")),
        ]
        os.rename("old/data.txt", "old/moved.txt")
        Path("old/data.txt").unlink()
        shutil.rmtree("old")
        print("rank 1 speaks")
    mlp()(torch.ones(2, 4))
    return seen


@case()
def trackers():
    """A stand-in for W&B's entry point, which is all that is patched."""
    import wandb

    return wandb.init(mode="online")


@case()
def rank_zero_ends_first():
    model = mlp()
    for _ in range(1 + rank):
        model(torch.ones(2, 4))


@case()
def refused_batches():
    mlp()(torch.arange(8.0).view(2, 4).roll(rank, 0))


@case()
def refused_targets():
    (mlp()(torch.ones(2, 4)) - rank).square().sum().backward()


@case()
def refused_outputs():
    nn.DataParallel(Call(lambda m, x: x.flatten().tolist()))(torch.arange(2.0))


@case()
def refused_object():
    nn.DataParallel(Call(lambda m, x: types.SimpleNamespace(x=x)))(torch.ones(2))


@case()
def refused_gradient_of_its_own():
    model = mlp()
    torch.autograd.grad(model(torch.ones(2, 4)).sum(), list(model.parameters()))


@case()
def refused_path():
    if rank == 0:
        mlp()(torch.ones(2, 4))


@case()
def refused_process_group():
    dist.init_process_group("gloo")


@dataclasses.dataclass
class Returned(Event):
    kind = "returned"
    value: object


def be_rank(function, folder, number, world):
    global rank
    rank = number
    atexit._clear()
    os.chdir(folder / "cwd")
    os.dup2(os.open(folder / f"{rank}.out", os.O_WRONLY | os.O_CREAT), 1)
    torch.manual_seed(rank)
    numpy.random.seed(rank)
    probe = Probe()
    probe.active = probe.claimed = True
    probe.rank, probe.folder = rank, AttemptFolder(folder / "attempt")
    probe.configure(ProbeSettings(number=1, run_dir=str(folder), keep=0, remedies={"ddp": True}))
    if world > 1:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world))
        where = {"init_method": f"file://{folder}/attempt/store", "rank": rank, "world_size": world}
        dist.init_process_group = functools.partial(dist.init_process_group, **where)
        remedies.install(torch, probe)
    probe.emit(Returned(function()))
    atexit._run_exitfuncs()


def run(function, folder, world):
    for name in ("attempt", "cwd/old"):
        (folder / name).mkdir(parents=True)
    for name in ("log", "data"):
        (folder / f"cwd/old/{name}.txt").write_text(name)
    children = []
    for number in range(world):
        children.append(os.fork())
        if children[-1] == 0:
            try:
                be_rank(function, folder, number, world)
            except BaseException:
                traceback.print_exc()
                os._exit(99)
            sys.stdout.flush()
            os._exit(0)
    results = [{"code": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])} for child in children]
    for path in folder.glob("attempt/*.events"):
        for event in map(json.loads, path.read_text().splitlines()):
            results[event["rank"]][event["kind"]] = event.get(
                "value", event.get("reason", event.get("remedy"))
            )
    return results


if __name__ == "__main__":
    root = Path(sys.argv[1])
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    (root / "wandb.py").write_text("def init(mode): return mode")
    sys.path.insert(0, str(root))
    gc.freeze()  # spares each fork the copying of pages
    results = {name: run(function, root / name, world) for name, (function, world) in CASES.items()}
    for name, (function, _) in CASES.items():
        if name.startswith("same"):
            results[f"{name} alone"] = run(function, root / f"{name} alone", 1)
    (root / "results.json").write_text(json.dumps(results))
