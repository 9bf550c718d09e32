"""A table of customers with every kind of column, and a trial on it."""

import numpy as np
import pandas as pd
from local import Local

from rungway.trainers.recipes.tables.fitting import SplitTable, TableSettings


def customers(count=300, seed=0):
    """`churned` and `spend` both follow from the age, the plan and whether the income is known."""
    rng = np.random.default_rng(seed)
    age, plan = rng.integers(18, 80, count), rng.choice(["basic", "für Teams", "pro, max"], count)
    income = np.where(rng.random(count) < 0.3, np.nan, rng.uniform(1e3, 9e4, count).round(2))
    score = (age - 49) / 18 + 2 * (plan == "basic") - 2 * np.isnan(income)
    days = pd.to_datetime("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, count), "D")
    columns = {"age": age, "income": income, "plan": plan, "joined": days}
    columns |= {"is_member": rng.random(count) < 0.5, "spend": 50_000 + 9000 * score}
    return pd.DataFrame(columns | {"churned": np.where(score > 0, "yes", "no")})


def encoded(path, target="churned", ignore=("spend",), categorical=(), is_class=None):
    """Return what was fitted, and all rows as the model gets them."""
    table = SplitTable([str(path)], TableSettings(target, ignore, categorical, is_class), 0)
    fitted = table.fit()
    rows = [
        np.column_stack(
            [fitted.encoding.compact(c), fitted.encoding.encode_targets(c[target]), held]
        )
        for c, held in table.rows(fitted.types)
    ]
    return fitted, np.concatenate(rows)


def on_table(folder, path, params=None, cap=None, changes=None, **recipe):
    own = {"model": "mlp", "data": "table", "data_file": str(path), "target": "churned"}
    own["ignore"] = "churned" if recipe.get("target") == "spend" else "spend"
    params = {"lr": 0.02, "width": 16, "depth": 1, "batch_size": 32} | (params or {})
    changes = {"metric": "val_loss"} | (changes or {})
    return Local(folder, params=params, cache_bytes=cap, trial={"recipe": own | recipe}, **changes)


def own_model(params):
    import torch

    return torch.nn.Linear(params["input_size"], params["output_size"])


def mean_error(outputs, targets):
    return (outputs - targets).abs().mean()


def own_metrics(outputs, targets):
    return {"error": mean_error(outputs, targets), "mean": targets.mean()}
