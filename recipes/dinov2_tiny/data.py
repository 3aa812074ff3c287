"""The images, the random views that training sees, and k-NN accuracy on held-out images."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
FOLDER_SIZE = 32
MIN_IMAGES, MAX_IMAGES = 20, 20_000  # they are all held in memory
NEIGHBOURS = 10


@dataclass(frozen=True)
class Images:
    """Square images in [0, 1]. The labels only score the result, and every fifth image is held out."""

    pixels: Tensor
    labels: Tensor

    @property
    def held_out(self) -> Tensor:
        return torch.arange(len(self.pixels)) % 5 == 0


def digits() -> Images:
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    return Images(torch.tensor(pixels).float().view(-1, 1, 8, 8) / 16, torch.tensor(labels))


def folder(root: Path) -> Images:
    """The images at any depth under `root`, evenly thinned to MAX_IMAGES. Each folder is a class."""
    from PIL import Image, ImageOps

    paths = sorted(path for path in root.rglob("[!.]*") if path.suffix.lower() in SUFFIXES)
    pixels: list[np.ndarray] = []
    labels: list[int] = []
    classes: dict[Path, int] = {}
    for path in paths[:: 1 + len(paths) // MAX_IMAGES]:
        try:
            with Image.open(path) as image:
                pixels.append(np.asarray(ImageOps.fit(image.convert("RGB"), (FOLDER_SIZE, FOLDER_SIZE))))
        except OSError:
            print(f"skipping {path}: not a readable image", file=sys.stderr)
        else:
            labels.append(classes.setdefault(path.parent, len(classes)))
    if len(pixels) < MIN_IMAGES:
        raise ValueError(f"{root} holds {len(pixels)} readable images; at least {MIN_IMAGES} are needed")
    stacked = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2)
    return Images(stacked / 255, torch.tensor(labels))


def two_views(pixels: Tensor, batch: int) -> Tensor:
    """`batch` random images, twice over, each copy slightly rotated, shifted and noisy."""
    chosen = pixels[torch.randint(len(pixels), (batch,)).repeat(2)]
    angle = torch.empty(len(chosen)).uniform_(-0.15, 0.15)
    right, down = torch.empty(2, len(chosen)).uniform_(-0.08, 0.08)
    affine = torch.stack([angle.cos(), -angle.sin(), right, angle.sin(), angle.cos(), down], dim=1)
    grid = F.affine_grid(affine.view(-1, 2, 3), chosen.shape, align_corners=False)
    return F.grid_sample(chosen, grid, align_corners=False) + 0.1 * torch.randn_like(chosen)


def patch_mask(views: int, patches: int) -> Tensor:
    """Hides a random quarter of the patches in every second view."""
    mask = torch.rand(views, patches).argsort(dim=1) < patches // 4
    mask[1::2] = False
    return mask


@torch.no_grad()
def knn_accuracy(backbone: nn.Module, images: Images, device: torch.device) -> float:
    """The percentage of held-out images whose nearest training images vote for the right class."""
    features = torch.cat([backbone(part.to(device))[:, 0].cpu() for part in images.pixels.split(1024)])
    features, test = F.normalize(features, dim=-1), images.held_out
    nearest = (features[test] @ features[~test].T).topk(NEIGHBOURS).indices
    votes = images.labels[~test][nearest].mode().values
    return 100 * (votes == images.labels[test]).float().mean().item()
