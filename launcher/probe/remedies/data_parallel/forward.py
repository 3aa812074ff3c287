"""DataParallel's forward pass over DDP.

Every rank runs the whole script on the whole batch. Only the model's forward pass is divided: each rank runs
its slice and all receive all outputs. So losses, metrics and uneven batches come out as under DataParallel,
which they would not if the loaders were sharded.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from typing import Any, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .group import RankGroup
from .pytrees import fingerprint, tree_leaves, tree_map, value_of

BUCKET_BYTES = 2**28


def install(data_parallel: Any, ranks: RankGroup) -> None:
    # Kept outside the module, so that copying or saving it takes nothing of ours along.
    forwards: weakref.WeakKeyDictionary[Any, DistributedForward] = weakref.WeakKeyDictionary()

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        for name in ("scatter", "gather"):  # without a GPU DataParallel never calls them
            if getattr(type(self), name) is not getattr(data_parallel, name) and torch.cuda.is_available():
                ranks.give_up(f"{type(self).__name__} has its own {name}()")
        if self not in forwards or forwards[self].replica.module is not self.module:
            forwards[self] = DistributedForward(self.module, getattr(self, "dim", 0), ranks)
        outputs = forwards[self](args, kwargs)
        if self.device_ids and self.output_device != self.device_ids[0]:
            target = "cpu" if self.output_device == -1 else self.output_device
            outputs = tree_map(lambda leaf: leaf.to(target) if isinstance(leaf, Tensor) else leaf, outputs)
        ranks.probe.applied("ddp")
        return outputs

    data_parallel.forward = forward


class DistributedForward:
    """Replaces the forward pass of one DataParallel module."""

    calls = itertools.count()

    def __init__(self, module: nn.Module, dim: int, ranks: RankGroup) -> None:
        self.ranks, self.dim = ranks, dim
        self.replica = Replica(module)
        self.ddp: Any = None
        self.trained: list[Tensor] = []
        self.built_for: list[Any] = []
        self.armed = False  # whether DDP will average the gradients of the next backward pass

    def __call__(self, args: Any, kwargs: Any) -> Any:
        inputs = (args, kwargs)
        self.ranks.agree("a forward pass", "batches", fingerprint(inputs))
        module = self.replica.module
        state = next(itertools.chain(module.parameters(), module.buffers()), None)
        device = torch.device("cpu") if state is None else state.device
        part = BatchSlice(self, device, inputs)
        with self._own_randomness(device):
            outputs = part.rebuild(self._runner(device)(part))
        buffers = [buffer.data for buffer in module.buffers()]  # .data: the autograd graph may hold them
        if buffers:  # as under DataParallel, the first replica's running statistics are the ones that last
            dist._broadcast_coalesced(self.ranks.group(device), buffers, BUCKET_BYTES)
        return outputs

    def arm(self) -> None:
        """Prepare DDP for another backward pass. It expects one per forward, but a script may make more."""
        if self.trained and not self.armed:
            with torch.enable_grad():
                self.ddp.reducer.prepare_for_backward([weight.view_as(weight) for weight in self.trained])
            self.armed = True

    def _runner(self, device: torch.device) -> Any:
        if not torch.is_grad_enabled():
            return self.replica
        trained = [weight for weight in self.replica.module.parameters() if weight.requires_grad]
        key = [(id(weight), weight.device, weight.dtype) for weight in trained]
        if key != self.built_for:  # DDP would not notice a layer that was unfrozen, replaced or moved
            self.trained, self.built_for, self.ddp = trained, key, None
            if trained:
                # With `find_unused_parameters` an unused gradient stays None. DDP warns if it finds no unused
                # parameter, so it is given one.
                self.replica.decoy = nn.Parameter(trained[0].new_zeros(1))
                self.ddp = nn.parallel.DistributedDataParallel(
                    self.replica,
                    process_group=self.ranks.group(device),
                    find_unused_parameters=True,
                )
                self.ddp.broadcast_buffers = False  # our own broadcast does not break an earlier backward
                self._disarm_after_backward(trained[0])
        self.armed = True
        return self.ddp or self.replica

    def _disarm_after_backward(self, weight: Tensor) -> None:
        me = weakref.ref(self)

        @torch.utils.hooks.unserializable_hook
        def disarm(_: Tensor | None) -> None:
            owner = me()
            if owner is not None:
                owner.armed = False

        weight.register_hook(disarm)

    @contextlib.contextmanager
    def _own_randomness(self, device: torch.device) -> Iterator[None]:
        """Gives each rank its own dropout masks, while the script's generators stay equal on all ranks."""
        seed = hash((torch.initial_seed(), self.ranks.probe.step, next(self.calls), self.ranks.rank)) % 2**63
        gpus = [device.index] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            for generator in [torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)]:
                generator.manual_seed(seed)
            yield


class Replica(nn.Module):
    """The module that DDP wraps. It gives the user's module a signature that DDP has no trouble with."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, part: BatchSlice) -> tuple[Tensor, ...]:
        args, kwargs = part.inputs()
        return part.gather(self.module(*args, **kwargs))


class BatchSlice:
    """This rank's slice of the batch in one forward pass."""

    def __init__(self, owner: DistributedForward, device: torch.device, whole: Any) -> None:
        self.owner, self.ranks, self.dim = owner, owner.ranks, owner.dim
        self.device, self.whole = device, whole
        self.group = self.ranks.group(device)
        chunks = [len(self.chunks(leaf)) for leaf in tree_leaves(whole) if _divisible(leaf)]
        self.working = min(chunks, default=self.ranks.world)
        # A rank that a small batch leaves idle repeats the first slice, and its gradients count for nothing.
        self.idle = self.ranks.rank >= self.working
        self.index = 0 if self.idle else self.ranks.rank
        self.outputs: Any = None

    def chunks(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.chunk(self.ranks.world, self.dim)

    def inputs(self) -> Any:
        whole, self.whole = self.whole, None  # the autograd graph holds on to us
        return tree_map(lambda x: Scatter.apply(self, x.to(self.device)) if _divisible(x) else x, whole)

    def gather(self, outputs: Any) -> tuple[Tensor, ...]:
        """The tensors among `outputs`, joined over the ranks. All else must be equal on all of them."""
        tensors, outline = [], []
        for leaf in tree_leaves(outputs):
            if isinstance(leaf, Tensor):
                tensors.append(torch.atleast_1d(leaf).to(self.device))
                across = [n for axis, n in enumerate(leaf.shape) if axis != self.dim % leaf.dim()]
                outline.append(f"{leaf.dtype} {across} {leaf.requires_grad}")
            else:
                unseen = f"the model returns a {type(leaf).__name__}, which cannot be joined over the ranks"
                outline.append(value_of(leaf) or self.ranks.give_up(unseen))
        reports = self.ranks.exchange("the model's outputs", (outline, [tuple(t.shape) for t in tensors]))
        if any(other != outline for other, _ in reports):
            self.ranks.give_up("the model's outputs differ between the ranks in more than their batch")
        self.outputs = tree_map(lambda leaf: Tensor if isinstance(leaf, Tensor) else leaf, outputs)
        shapes = list(zip(*(shapes for _, shapes in reports[: self.working])))
        return Gather.apply(self, shapes, *tensors, *self.owner.trained) if tensors else ()

    def rebuild(self, tensors: tuple[Tensor, ...]) -> Any:
        joined = iter(tensors)
        return tree_map(lambda leaf: next(joined) if leaf is Tensor else leaf, self.outputs)


def _divisible(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 0


class Scatter(torch.autograd.Function):
    """This rank's slice of an input. Layers in front of the model get the gradient of all slices."""

    @staticmethod
    def forward(ctx: Any, part: BatchSlice, whole: Tensor) -> Tensor:
        ctx.part, ctx.shape = part, whole.shape
        return part.chunks(whole)[part.index].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        part, whole = ctx.part, gradient.new_zeros(ctx.shape)
        part.chunks(whole)[part.index].copy_(gradient / part.ranks.world)
        dist.all_reduce(whole, group=part.group)
        return None, whole


class Gather(torch.autograd.Function):
    """All ranks' outputs, joined.

    It also takes the trained parameters and gives them no gradient. That way DDP waits for each of them,
    and does not write off as unused one that only the loss, or an earlier forward pass, has used.
    """

    @staticmethod
    def forward(ctx: Any, part: BatchSlice, shapes: list[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.part, ctx.shapes, ctx.parameters = part, shapes, len(tensors) - len(shapes)
        ctx.set_materialize_grads(False)  # an output that the loss ignores must not yield zero gradients
        joined = []
        for mine, of_ranks in zip(tensors, shapes):
            pieces = [mine.new_empty(shape) for shape in of_ranks]
            pieces[part.index].copy_(mine)
            for rank, piece in enumerate(pieces):
                dist.broadcast(piece, rank, group=part.group)
            joined.append(torch.cat(pieces, part.dim))
        ctx.mark_non_differentiable(*(all_ for all_, mine in zip(joined, tensors) if not mine.requires_grad))
        return tuple(joined)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        part = ctx.part
        if torch.is_grad_enabled() or not torch.autograd._is_checkpoint_valid():
            part.ranks.give_up("the script uses autograd.grad or create_graph, which DDP does not support")
        part.ranks.agree("a backward pass", "targets or losses", fingerprint(gradients))
        part.owner.arm()
        # DDP takes the mean over the ranks, where DataParallel takes the sum.
        factor = 0 if part.idle else part.ranks.world
        mine = [
            None
            if whole is None
            else factor * whole.split([s[part.dim] for s in shapes], part.dim)[part.index]
            for whole, shapes in zip(gradients, ctx.shapes)
        ]
        return (None, None, *mine, *[None] * ctx.parameters)
