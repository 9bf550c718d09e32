"""Warns of GPUs that a spec would hold and pay for, and never use."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rungway.spec.experiment import Spec


def gpu_warnings(spec: "Spec") -> Iterator[str]:
    key = "space.gpus" if "gpus" in spec.apply else "resources.gpus"
    asked = [spec.resources.with_applied({"gpus": value}) for value in _applied(spec, "gpus")]
    asked = asked or [spec.resources]
    most = max(each.gpus for each in asked)
    kinds = _applied(spec, "accelerator") or [spec.resources.accelerator]
    if most and all(str(kind).lower() == "cpu" for kind in kinds):
        yield f"{key} has no effect, as the accelerator is cpu; remove one of them"
    elif most > 1 and spec.trial.recipe:
        yield _one_gpu_a_rank(spec, key, most)
    if "gpus" in spec.parameters and "gpus" not in spec.apply and not spec.trial.is_built_in:
        yield "space.gpus does not change what a trial holds; add `apply: [gpus]`"


def _applied(spec: "Spec", name: str) -> list[object]:
    """Return the values that `apply` can give to a key of `resources`."""
    if name not in spec.apply or (parameter := spec.parameters.get(name)) is None:
        return []
    values = [parameter.at(at) for at in range(parameter.size or 0)]
    # A trial without this parameter gets the key's own value.
    own = getattr(spec.resources, name)
    return [*values, own] if parameter.when else values


def _one_gpu_a_rank(spec: "Spec", key: str, gpus: float) -> str:
    ranks = spec.resources.world_sizes[-1] * int(gpus)
    if not ((kind := spec.trial.recipe_kind) and kind.takes_layouts):
        fix = "Use `gpus: 1` at most; more `ranks` add actors"
    elif "gpus" in spec.apply:
        fix = "Search `ranks` instead, with `gpus: 1`"
    else:
        fix = f"To train on all, write `resources: {{ranks: {ranks}, gpus: 1}}`"
    return (
        f"{key} gives each rank {gpus:g} GPUs, but a recipe trains on one for each rank, so the "
        f"others are held and billed unused. {fix}"
    )
