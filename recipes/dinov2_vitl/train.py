"""Starts the unedited DINOv2 checkout on PYTHONPATH, and adds from outside what it lacks.

That is: a folder of unlabelled images as the data set, a factor on whichever learning rate is configured,
an error for a misspelt override, and stochastic depth in other precisions than fp16.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import Any

import torch
from dinov2.layers import block
from dinov2.train import train as upstream
from dinov2.utils.config import get_cfg_from_args
from omegaconf import OmegaConf
from PIL import Image
from torch import Tensor

FOLDER = "ImageFolder"
SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


class Images(torch.utils.data.Dataset):
    """Every image under `root`, in an order on which all ranks agree."""

    def __init__(self, root: str, transform: Callable[[Image.Image], Any]) -> None:
        self.transform = transform
        self.paths = sorted(
            os.path.join(folder, name)
            for folder, _, names in os.walk(root, followlinks=True)
            for name in names
            if name.lower().endswith(SUFFIXES) and not name.startswith(".")
        )
        if not self.paths:
            raise ValueError(f"There are no images ({', '.join(SUFFIXES)}) under {root}")

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, tuple[()]]:
        try:
            with Image.open(self.paths[index]) as file:
                image = file.convert("RGB")
        except OSError as error:
            raise RuntimeError(f"can not read image for sample {index}: {self.paths[index]}") from error
        return self.transform(image), ()


def scaled_index_add(into: Tensor, index: Tensor, source: Tensor, scaling: Tensor, alpha: float) -> Tensor:
    return into.index_add(0, index, source * scaling, alpha=alpha)


def index_select_cat(sources: list[Tensor], indices: list[Tensor]) -> Tensor:
    return torch.cat([source[index].flatten() for source, index in zip(sources, indices, strict=True)])


def configure(args: argparse.Namespace) -> Any:
    """The config that upstream will use. By itself it would silently ignore a key that it does not know."""
    base = get_cfg_from_args(argparse.Namespace(**vars(args) | {"opts": []}))
    OmegaConf.set_struct(base, True)
    return OmegaConf.merge(base, OmegaConf.from_cli(args.opts))


def main() -> None:
    parser = upstream.get_args_parser()
    parser.add_argument("--data", required=True, help="a folder of images, or ImageNet's root")
    parser.add_argument(
        "--extra", default="", help="ImageNet's indexes; without them --data is a plain folder"
    )
    parser.add_argument("--lr-scale", type=float, default=1.0)
    args = parser.parse_args()

    dataset = f"ImageNet:split=TRAIN:root={args.data}:extra={args.extra}" if args.extra else FOLDER
    args.opts.insert(0, f"train.dataset_path={dataset}")
    config = configure(args)
    args.opts.append(f"optim.base_lr={config.optim.base_lr * args.lr_scale:.12e}")
    if config.train.dataset_path == FOLDER:
        upstream.make_dataset = lambda *, transform, **_: Images(args.data, transform)
    if config.compute_precision.student.backbone.mixed_precision.param_dtype != "fp16":
        # The xformers that DINOv2 pins has these two kernels for fp16 only. The other way around them,
        # student.drop_path_rate=0, would change the regularisation.
        block.scaled_index_add, block.index_select_cat = scaled_index_add, index_select_cat
    upstream.main(args)


if __name__ == "__main__":
    main()
