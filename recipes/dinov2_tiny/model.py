"""A very small vision transformer with DINO's projection head."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GRID = 4  # patches along each side of an image
PATCHES = GRID**2
WIDTH, DEPTH, HEADS = 32, 2, 4
HIDDEN, BOTTLENECK, PROTOTYPES = 32, 192, 64


class Block(nn.Module):
    """Pre-norm self-attention and MLP."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.out(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class Backbone(nn.Module):
    """Images to tokens, the class token first. Patches under `mask` are hidden from the network."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.patch = size // GRID
        self.embed = nn.Linear(channels * self.patch**2, WIDTH)
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, WIDTH))
        self.mask_token = nn.Parameter(torch.zeros(WIDTH))
        self.positions = nn.Parameter(0.15 * torch.randn(1, 1 + PATCHES, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)), nn.LayerNorm(WIDTH))

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        tokens = self.embed(F.unfold(images, self.patch, stride=self.patch).transpose(1, 2))
        if mask is not None:
            tokens = torch.where(mask[..., None], self.mask_token, tokens)
        tokens = torch.cat([self.class_token.expand(len(tokens), -1, -1), tokens], dim=1)
        return self.blocks(tokens + self.positions)


class Network(nn.Module):
    """The student or the teacher: returns the class features, and every token's cosine to each prototype."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.backbone = Backbone(channels, size)
        self.head = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, BOTTLENECK))
        self.prototypes = nn.Parameter(torch.randn(PROTOTYPES, BOTTLENECK) / BOTTLENECK**0.5)

    def forward(self, images: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        tokens = self.backbone(images, mask)
        cosines = F.linear(F.normalize(self.head(tokens), dim=-1), F.normalize(self.prototypes, dim=-1))
        return tokens[:, 0], cosines

    @torch.no_grad()
    def follow(self, student: Network, momentum: float) -> None:
        """One step of the teacher's moving average."""
        for mine, theirs in zip(self.parameters(), student.parameters(), strict=True):
            mine.lerp_(theirs, 1 - momentum)
