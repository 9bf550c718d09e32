"""The built-in data sets. One worker of a node reads each, for all of them."""

import functools
import gzip
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset

from rungway.trainers.common.errors import LoadError
from rungway.trainers.data.cache import DataCache
from rungway.trainers.recipes.supervised.sources import Decoder
from rungway.trainers.recipes.supervised.text import passages, read_text
from rungway.wire import Params

DEBIAN_FASHION_MNIST = "/usr/share/datasets/fashion-mnist"

Split = tuple[Subset[Any], Subset[Any]]

DECODERS: dict[str, tuple[Decoder, Decoder]] = {
    "text": (torch.Tensor.long, torch.Tensor.long),
    "image-folder": (lambda pixels: pixels / 255, lambda labels: labels),
}


def read_built_in(name: str, path: str | None, cache: DataCache) -> Callable[[int, Params], Any]:
    """Read a data set now. The result splits it, given the data seed and a trial's parameters."""

    def shared(read: Callable[[], Any]) -> Any:
        return cache.fetch(lambda _: read(), (name, path), {}, 0)

    if name == "text":
        text = shared(lambda: read_text(Path(str(path))))
        cut_up = functools.lru_cache(4, typed=True)(functools.partial(passages, text))
        return lambda _, params: cut_up(params.get("context", 64))
    if name == "image-folder":
        # Only this data set needs Pillow.
        from rungway.trainers.recipes.supervised.images import ImageFolder

        folder = ImageFolder(Path(str(path)).resolve())
        return lambda seed, params: cache.fetch(
            lambda own: folder.split(seed, own.get("image_size", 64)),
            (name, path),
            params,
            seed,
            reuse=True,
        )
    if name == "digits":
        split = _splitter(TensorDataset(*shared(_digits)), held_out=1 / 5)
    else:
        # The test images stay untouched, for a final score that the search has not tuned on.
        tensors = shared(lambda: _fashion_mnist(Path(path or DEBIAN_FASHION_MNIST)))
        split = _splitter(TensorDataset(*tensors), held_out=1 / 6)
    return lambda seed, _: split(seed)


def _splitter(whole: TensorDataset, held_out: float) -> Callable[[int], Split]:
    @functools.lru_cache(maxsize=1)
    def split(seed: int) -> Split:
        order = torch.randperm(len(whole), generator=torch.Generator().manual_seed(seed)).tolist()
        count = max(1, round(len(whole) * held_out))
        return Subset(whole, order[count:]), Subset(whole, order[:count])

    return split


def _digits() -> tuple[torch.Tensor, torch.Tensor]:
    from sklearn.datasets import load_digits  # Slow to import.

    digits = load_digits()
    return torch.tensor(digits.images / 16).float().unsqueeze(1), torch.tensor(digits.target).long()


def _fashion_mnist(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    images = _read_idx(folder, "train-images-idx3-ubyte")
    labels = _read_idx(folder, "train-labels-idx1-ubyte")
    return images.unsqueeze(1).float().div_(255), labels.long()


def _read_idx(folder: Path, name: str) -> torch.Tensor:
    if (folder / f"{name}.gz").is_file():
        content = gzip.decompress((folder / f"{name}.gz").read_bytes())
    elif (folder / name).is_file():
        content = (folder / name).read_bytes()
    else:
        raise LoadError(
            f"{name}.gz is not in {folder}: install Debian's dataset-fashion-mnist on the "
            "workers, or name the folder that holds it in trial.recipe.data_dir"
        )
    if not content.startswith(b"\0\0\x08"):
        raise LoadError(f"{folder / name} is not an IDX file of bytes")
    shape = struct.unpack_from(f">{content[3]}I", content, 4)
    values = torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=4 + 4 * len(shape))
    return values.reshape(shape)
