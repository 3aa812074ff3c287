"""One call of a block: drops the tensors that autograd saves in it, and makes them again when they are due.

They are dropped only once the call has returned. So a call that proves unrepeatable simply keeps them.
"""

from __future__ import annotations

import contextvars
import sys
import weakref
from contextlib import ExitStack
from typing import Any, Callable, NoReturn

from .snapshot import Snapshot, Unrepeatable, tensors_in
from .surroundings import Settings

_SAMPLES = 256


class _Saved:
    """What autograd holds in place of a tensor."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


class Call:
    """`refuse` must end the process: it is called when a backward pass cannot get the right activations.

    `sharded` says that FSDP refills the weights between the two passes, so that their versions mean nothing.
    """

    def __init__(
        self, block: Any, args: Any, kwargs: Any, sharded: bool, refuse: Callable[[str], NoReturn]
    ) -> None:
        self._torch = sys.modules["torch"]
        self._block, self._sharded, self._refuse = block, sharded, refuse
        self._snapshot = Snapshot(block, args, kwargs)
        self._devices = {tensor.device.type for tensor in self._snapshot.originals}
        if not self._devices <= {"cpu", "cuda"}:
            raise Unrepeatable("the random state of this kind of device cannot be rewound")
        self.has_gradients = any(tensor.requires_grad for tensor in self._snapshot.originals)
        self._settings, self._context = Settings(self._devices), contextvars.copy_context()
        self._saved: list[weakref.ref[_Saved]] = []
        self._forms: list[Any] = []
        self._samples: list[Any] | None = None
        self._sums: list[Any] = []
        self._is_trial = self._is_checked = self._is_dropped = False

    def run(self, forward: Any, args: Any, kwargs: Any, is_trial: bool, is_checked: bool) -> Any:
        """A trial is repeated at once. If it `is_checked`, its recomputation is compared with it too."""
        self._forward, self._is_trial = forward, is_trial
        self._is_checked = is_checked or self._devices == {"cpu"}
        self._sums = self._shared_sums()
        with self._torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            return forward(*args, **kwargs)

    def drop(self, output: Any) -> bool:
        """Drop the saved tensors, if there are any. Raises `Unrepeatable` if they must stay."""
        is_trial = self._is_trial
        saved = [each for each in (ref() for ref in self._saved) if each]
        outputs = tensors_in(output)
        has_gain = not is_trial or _storages(each.tensor for each in saved) - _storages(
            [*self._snapshot.originals, *outputs]
        )
        self._snapshot.seal()
        if not saved:
            return False
        if not has_gain:
            raise Unrepeatable("its blocks keep no activations, or are checkpointed already")
        if not self._snapshot.is_intact or not _are_equal(self._sums, self._shared_sums()):
            raise Unrepeatable("its blocks change their weights or a large buffer in the forward pass")
        if is_trial and not _are_equal(outputs, self._replay(keep=False)[1]):
            raise Unrepeatable("its blocks give another result when they are called again")
        self._samples = list(map(_sample, outputs)) if self._is_checked else None
        for each in saved:
            each.tensor = None
        self._is_dropped = True
        return True

    def abandon(self) -> None:
        """Let go of the live tensors, which would form a cycle through the graph."""
        self._snapshot.seal()

    def _pack(self, tensor: Any) -> _Saved:
        saved = _Saved(tensor.detach())
        self._saved.append(weakref.ref(saved))
        self._forms.append(_form(tensor))
        return saved

    def _unpack(self, saved: _Saved) -> Any:
        if saved.tensor is None:
            self._refill()
        tensor = saved.tensor
        if self._is_dropped:
            saved.tensor = None
        return tensor

    def _refill(self) -> None:
        try:
            if not (self._sharded or self._snapshot.is_intact):
                raise Unrepeatable("a block's weights change between its forward and its backward pass")
            tensors, outputs = self._replay(keep=True)
            if self._samples is not None and not self._agree(self._samples, list(map(_sample, outputs))):
                raise Unrepeatable("a block gave another result in the backward pass")
        except Unrepeatable as error:
            self._refuse(str(error))
        for ref, tensor in zip(self._saved, tensors):
            if saved := ref():
                saved.tensor = tensor

    def _replay(self, keep: bool) -> tuple[list[Any], list[Any]]:
        """Call the block again. Returns the tensors that autograd would save, and the outputs."""
        tensors, forms = [], []

        def pack(tensor: Any) -> Any:
            forms.append(_form(tensor))
            tensors.append(tensor.detach() if keep else None)
            return tensors[-1]

        try:
            with ExitStack() as stack:
                self._settings.enter(stack)
                args, kwargs = self._snapshot.enter(stack)
                stack.enter_context(self._torch.autograd.graph.saved_tensors_hooks(pack, lambda each: each))
                output = self._context.copy().run(self._forward, *args, **kwargs)
        except Exception as error:
            if "out of memory" in str(error):
                raise
            raise Unrepeatable(f"a block raised {type(error).__name__} when it was called again") from error
        if forms != self._forms:
            raise Unrepeatable("a block took another path when it was called again")
        return tensors, [each.detach() for each in tensors_in(output)]

    def _agree(self, first: list[Any], second: list[Any]) -> bool:
        """A device's kernels may round differently from call to call."""
        return _are_equal(first, second) or (
            self._devices != {"cpu"}
            and all(
                (old.double() - new.double()).norm() <= 0.01 * old.double().norm()
                for old, new in zip(first, second)
            )
        )

    def _shared_sums(self) -> list[Any]:
        """A change through `.data` does not show in a version. After the trial, only buffers are summed."""
        shared = [tensor for tensor, _ in self._snapshot.shared if self._is_trial or self._is_checked]
        weight = self._torch.nn.Parameter
        plain = (each.detach() for each in shared if self._is_trial or not isinstance(each, weight))
        return [each for tensor in plain if _is_dense(tensor) for each in (tensor.sum(), _sample(tensor))]


def _form(tensor: Any) -> Any:
    return tensor.dtype, None if tensor.is_nested else tensor.shape


def _is_dense(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested


def _storages(tensors: Any) -> set[int]:
    plain = (tensor.detach() for tensor in tensors)
    return {each.untyped_storage().data_ptr() if _is_dense(each) else -1 for each in plain if each.numel()}


def _sample(tensor: Any) -> Any:
    flat = tensor.detach().reshape(-1)
    return flat[:: len(flat) // _SAMPLES | 1].clone()


def _are_equal(first: list[Any], second: list[Any]) -> bool:
    torch = sys.modules["torch"]
    return len(first) == len(second) and all(
        old.shape == new.shape and (torch.equal(old, new) or torch.equal(old.nan_to_num(), new.nan_to_num()))
        for old, new in zip(first, second)
    )
