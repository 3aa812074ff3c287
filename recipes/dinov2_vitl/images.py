"""A folder of unlabelled images as a data set. Upstream knows only ImageNet."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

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
