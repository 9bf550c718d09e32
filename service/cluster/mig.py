"""Makes embedded Ray count each MIG slice as a GPU. By itself, Ray counts cards."""

import contextlib
from collections.abc import MutableMapping
from typing import Any

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def expose_slices(env: MutableMapping[str, str], nvml: Any) -> int | None:
    """Name the slices in `env`, in place of their cards, and return how many GPUs that makes.

    Without any slice it returns None, which leaves the counting to Ray.
    """
    given = [name.strip() for name in env.get(_VISIBLE, "").split(",") if name.strip()]
    cards = _cards(nvml)
    names = []
    for name in given if _VISIBLE in env else cards:
        found = [
            devices
            for at, (uuid, devices) in enumerate(cards.items())
            if name == str(at) or (name.startswith("GPU-") and uuid.startswith(name))
        ]
        names += found[0] if found else [name]
    has_slices = any(name.startswith("MIG-") for name in names)
    if not has_slices:
        return None
    env[_VISIBLE] = ",".join(dict.fromkeys(names))
    return len(set(names))


def _cards(nvml: Any) -> dict[str, list[str]]:
    """Map each card's UUID to those of its slices or, outside MIG mode, to itself."""
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return {}
    try:
        handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        return {nvml.nvmlDeviceGetUUID(card): _devices_of(card, nvml) for card in handles}
    except nvml.NVMLError:
        return {}
    finally:
        nvml.nvmlShutdown()


def _devices_of(card: Any, nvml: Any) -> list[str]:
    try:
        is_sliced = nvml.nvmlDeviceGetMigMode(card)[0] == nvml.NVML_DEVICE_MIG_ENABLE
    except nvml.NVMLError:  # Most cards have no such mode.
        is_sliced = False
    if not is_sliced:
        return [nvml.nvmlDeviceGetUUID(card)]
    slices = []
    for at in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with contextlib.suppress(nvml.NVMLError):  # No slice has this index, or it is not ours.
            slices.append(
                nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, at))
            )
    return slices
