"""Finds the real trainers. Each test skips unless NAME_CHECKOUT is set; NAME_PYTHON is its interpreter."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


@dataclass
class Trainer:
    checkout: Path
    python: str

    def keys(self, recipe):
        """They have no GPU here."""
        return [f"+recipe={recipe}", f"python={self.python}", "recipe.needs.gpus=0", "recipe.needs.disk=null"]


@pytest.fixture
def upstream():
    def find(name):
        if not (checkout := os.environ.get(f"{name}_CHECKOUT")):
            pytest.skip(f"{name}_CHECKOUT is not set")
        return Trainer(Path(checkout).resolve(), os.environ.get(f"{name}_PYTHON", sys.executable))

    return find


@pytest.fixture
def pictures():
    def draw(folder, count=8, size=64):
        """Noise with a bright square from a quarter to three quarters of each side."""
        folder.mkdir(parents=True)
        random = np.random.default_rng(0)
        paths = [folder / f"{index}.jpg" for index in range(count)]
        for path in paths:
            pixels = random.integers(0, 128, (size, size, 3), dtype=np.uint8)
            pixels[size // 4 : -size // 4, size // 4 : -size // 4] += random.integers(
                64, 128, 3, dtype=np.uint8
            )
            Image.fromarray(pixels).save(path)
        return paths

    return draw
