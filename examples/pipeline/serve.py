"""An inference pipeline: decode JPEGs, resize and normalise them, and classify them in batches."""

import io
import statistics
import time
from functools import partial

import numpy as np
import torch
from PIL import Image

import rungway
from rungway.trainers.recipes.models import build_model

IMAGES, SIDE = 160, 64


def photograph(seed: int) -> bytes:
    patches = np.random.default_rng(seed).integers(0, 256, (30, 40, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(patches).resize((480, 360), Image.Resampling.BICUBIC).save(file, "JPEG")
    return file.getvalue()


FILES = [photograph(seed) for seed in range(16)]


def decode(file: bytes, draft: bool) -> Image.Image:
    image = Image.open(io.BytesIO(file))
    if draft:  # The decoder itself scales it down.
        image.draft("RGB", (SIDE, SIDE))
    return image.resize((SIDE, SIDE))


def prepare(files: list[bytes], draft: bool) -> tuple[torch.Tensor, float]:
    began = time.perf_counter()
    pixels = np.stack([decode(file, draft) for file in files])
    images = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.45) / 0.23
    return images, time.perf_counter() - began


@torch.inference_mode()
def main(trial: rungway.Trial) -> None:
    params = trial.params
    layout = torch.channels_last if params["channels_last"] else torch.contiguous_format
    model = build_model("resnet", {"depth": 8}, (3, SIDE, SIDE), 10).eval().to(memory_format=layout)
    model(torch.zeros(params["batch_size"], 3, SIDE, SIDE).to(memory_format=layout))  # to warm up
    batches = torch.utils.data.DataLoader(
        FILES * (IMAGES // len(FILES)),
        params["batch_size"],
        num_workers=params["loader_workers"],
        persistent_workers=params["loader_workers"] > 0,
        collate_fn=partial(prepare, draft=params["draft"]),
    )
    # Take the faster of two passes, because the first also starts the loader processes.
    seconds, latency = min(one_pass(model, batches, layout) for _ in range(2))
    trial.report(throughput=IMAGES / seconds, latency_ms=1000 * latency)


def one_pass(
    model: torch.nn.Module, batches: torch.utils.data.DataLoader, layout: torch.memory_format
) -> tuple[float, float]:
    """Time one pass. Return its seconds, and the median latency of a batch."""
    began, latencies = time.perf_counter(), []
    for images, preparing in batches:
        arrived = time.perf_counter()
        model(images.to(memory_format=layout)).argmax(1)
        latencies.append(preparing + time.perf_counter() - arrived)
    return time.perf_counter() - began, statistics.median(latencies)
