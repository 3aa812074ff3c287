"""DINOv2's three losses (DINO, iBOT, KoLeo) and its Sinkhorn-Knopp targets."""

from __future__ import annotations

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

TEACHER_TEMPERATURE, STUDENT_TEMPERATURE = 0.04, 0.1
KOLEO_WEIGHT = 0.5


def over_ranks(values: Tensor) -> Tensor:
    """The sum of `values` over all ranks, in place."""
    if dist.is_initialized():
        dist.all_reduce(values)
    return values


@torch.no_grad()
def sinkhorn(cosines: Tensor) -> Tensor:
    """Soft assignments of samples (rows) that use all prototypes (columns) equally across the ranks.

    THE DELIBERATE WEAKNESS. DINOv2 casts to fp32 here; we stay in the teacher's precision. In fp16 the
    exponentials' sum passes 65504 once the teacher grows confident, and the targets become NaN.
    """
    scores = torch.exp(cosines / TEACHER_TEMPERATURE)
    scores = (scores / over_ranks(scores.sum())).float()
    for _ in range(3):
        scores /= over_ranks(scores.sum(dim=0))
        scores /= scores.sum(dim=1, keepdim=True)
    return scores


def distillation(student: Tensor, teacher: Tensor) -> Tensor:
    """Cross-entropy of the student's prototype scores against the teacher's assignments."""
    return F.cross_entropy(student.float() / STUDENT_TEMPERATURE, sinkhorn(teacher))


def koleo(features: Tensor) -> Tensor:
    """Pushes each feature away from its nearest neighbour in the batch."""
    features = F.normalize(features.float(), dim=-1)
    nearest = (features @ features.T).detach().fill_diagonal_(-1).argmax(dim=1)
    return -F.pairwise_distance(features, features[nearest]).log().mean()


def dinov2_loss(features: Tensor, student: Tensor, teacher: Tensor, mask: Tensor) -> Tensor:
    """The whole loss. The first half of each batch holds one view of the images, the second the other."""
    other_view = teacher.roll(len(teacher) // 2, dims=0)
    dino = distillation(student[:, 0], other_view[:, 0])
    ibot = distillation(student[:, 1:][mask], teacher[:, 1:][mask])
    spread = sum(koleo(view) for view in features.chunk(2)) / 2
    return dino + ibot + KOLEO_WEIGHT * spread
