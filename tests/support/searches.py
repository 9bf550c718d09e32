"""Searches of every kind, which a view of results must get right."""

import math

UNIT = {"type": "float", "low": 0, "high": 1}
_POPULATION = {"population": 6, "interval": 3, "mutate": ["x", "y"]}
SCHEDULERS = {
    **{name: {"scheduler": name} for name in ("asha", "hyperband", "bohb", "full")},
    **{name: {"scheduler": {"name": name} | _POPULATION, "limits": {}} for name in ("pbt", "pb2")},
}
_TWO = {"objectives": {"loss": "min", "y": "max"}}
GOALS = {
    "plain": {"mode": "max"},
    "constrained": {"constraints": {"y": {"max": 0.6}}},
    "unmet": {"constraints": {"y": {"max": -1}}},
    "repeats": {"repeats": 3},
    "front": _TWO | {"constraints": {"odd": {"max": 1}}},
    "front of means": _TWO | {"repeats": 2},
}


def fits(scheduler, goal):
    """A population takes neither repeats nor several objectives."""
    return scheduler not in ("pbt", "pb2") or not GOALS[goal].keys() & {"repeats", "objectives"}


def search(service, scheduler, goal):
    """Runs one. Some trials diverge, `odd` can be NaN, and `rare` comes only every third step."""
    reports = []

    def curve(params, step):
        reports.append(step)
        x, y = params["x"], params["y"]
        loss = x + y / 2 + 1 / step + len(reports) % 7 / 100
        found = {"loss": loss if x < 0.9 else math.nan, "y": y, "odd": math.nan if y < 0.2 else 0}
        return found | ({"rare": step} if step % 3 == 0 else {})

    changes = {"space": {"x": UNIT, "y": UNIT}, "limits": {"trials": 24}, "seed": 3}
    changes |= SCHEDULERS[scheduler] | GOALS[goal]
    return service.finished(curve, **changes | ({"sampler": None} if scheduler == "bohb" else {}))
