"""A folder of images, with a folder in it for each class."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from rungway.trainers.common.errors import LoadError

_HELD_OUT = 0.2
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
_VALIDATION = ("val", "valid", "validation")

_Labelled = list[tuple[Path, int]]


@dataclass(frozen=True)
class Images:
    files: _Labelled
    classes: list[str]
    size: int
    cacheable = True

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.files[index]
        try:
            with Image.open(path) as stored:
                image = ImageOps.exif_transpose(stored)
                if image.mode.startswith("I;16"):  # Converting would clip it, not scale it.
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                square = ImageOps.fit(image.convert("RGB"), (self.size, self.size))
        except (OSError, Image.DecompressionBombError) as error:
            raise ValueError(f"cannot read the image {path}: {error}") from None
        return torch.from_numpy(np.array(square)).permute(2, 0, 1), label


def _visible(paths: Iterator[Path], below: Path) -> list[Path]:
    def is_hidden(path: Path) -> bool:
        return any(part.startswith((".", "__MACOSX")) for part in path.relative_to(below).parts)

    return sorted(path for path in paths if not is_hidden(path))


def _by_class(folder: Path) -> dict[str, list[Path]]:
    found = {
        each.name: [f for f in _visible(each.rglob("*"), each) if f.suffix.lower() in _SUFFIXES]
        for each in _visible(folder.iterdir(), folder)
        if each.is_dir()
    }
    return {name: files for name, files in found.items() if files}


class ImageFolder:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise LoadError(f"trial.recipe.data_dir: {folder} is not a folder")
        parts = {each.name.lower(): each for each in folder.iterdir() if each.is_dir()}
        training = _by_class(parts.get("train", folder))
        held_out = next((parts[name] for name in _VALIDATION if name in parts), None)
        validation = _by_class(held_out) if held_out and "train" in parts else {}
        if len(training) < 2:
            raise LoadError(
                f"{parts.get('train', folder)} must hold a folder of images for each of two or "
                f"more classes, such as cats/1.jpg; it has {len(training)}"
            )
        if unknown := validation.keys() - training.keys():
            raise LoadError(f"{held_out} has the class {min(unknown)!r}, which train lacks")
        self._classes = list(training)
        self._training, self._validation = (
            [(file, self._classes.index(name)) for name, files in part.items() for file in files]
            for part in (training, validation)
        )

    def split(self, seed: int, size: int) -> tuple[Images, Images]:
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"image_size must be a whole number of 1 or more, not {size!r}")
        training, validation = self._training, self._validation
        if not validation:
            shuffled = random.Random(seed).sample(training, len(training))
            count = max(1, round(len(shuffled) * _HELD_OUT))
            training, validation = shuffled[count:], shuffled[:count]
        return Images(training, self._classes, size), Images(validation, self._classes, size)
