"""All that the jobs ask of a GPU. `on_cpu.py` has a stand-in for each name."""

from collections.abc import Callable

import torch
from torch import nn

TYPE, BACKEND = "cuda", "nccl"
BLOCKS = 12  # of the model
MEGABYTE = 2**20
ReLU = nn.ReLU


def prepare(megabytes: float | None = None) -> None:
    """A cap makes the allocator itself run out of memory, and leaves the rest of the GPU to others."""
    torch.cuda.set_device(0)
    if megabytes:
        torch.cuda.set_per_process_memory_fraction(megabytes * MEGABYTE / torch.cuda.mem_get_info()[1])


def peak_megabytes() -> float:
    return torch.cuda.max_memory_allocated() / MEGABYTE


def fragment() -> None:
    """Needs 780 MB of fixed segments, but at most 460 MB of expandable ones, which give a hole back."""

    def allocate(megabytes: int) -> torch.Tensor:
        return torch.empty(megabytes * MEGABYTE, dtype=torch.uint8, device=TYPE)

    allocate(400)  # the allocator keeps this segment, and cuts the next two from it
    pieces = [allocate(360), allocate(40)]
    del pieces[0]
    pieces.append(allocate(380))


def has_expandable_segments() -> bool:
    return any(segment.get("is_expandable") for segment in torch.cuda.memory_snapshot())


def fail_in_a_kernel() -> None:
    torch._assert_async(torch.zeros(1, device=TYPE))  # the failing kernel


def synchronize() -> None:
    torch.cuda.synchronize()


def occupy(cycles: int = 10**8) -> Callable[[], bool]:
    """Queue far more work than a step takes to queue. The result tells whether the host has waited for it."""
    torch.cuda._sleep(cycles)
    done = torch.cuda.Event()
    done.record()
    return done.query


def in_two_replicas(model: nn.Module) -> nn.DataParallel:
    return nn.DataParallel(model, device_ids=[0, 0])
