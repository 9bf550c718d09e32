"""Refusing the options of Ray Tune that Rungway does not carry out."""

from collections.abc import Mapping


def refuse(owner: str, given: Mapping[str, object], **usual: object) -> None:
    """Raise for the first option that is neither None nor at its `usual` value."""
    for name, value in given.items():
        if value is not None and value != usual.get(name):
            raise NotImplementedError(f"Rungway does not support {owner}'s {name}={value!r:.60}")
