"""The buffers that a rank keeps for itself, under DDP with `broadcast_buffers=False`.

A checkpoint has only rank 0's model, which otherwise stands for all ranks.
"""

from typing import Any


def own_buffers(wrapped: Any, rank: int) -> dict[str, Any]:
    """Return the persistent buffers of a wrapped model, if this rank's differ from rank 0's."""
    if rank == 0 or getattr(wrapped, "broadcast_buffers", True):
        return {}
    saved = wrapped.module.state_dict()
    return {name: buffer for name, buffer in wrapped.module.named_buffers() if name in saved}


def restore_buffers(wrapped: Any, buffers: dict[str, Any]) -> None:
    for name, buffer in buffers.items():
        wrapped.module.get_buffer(name).copy_(buffer)
