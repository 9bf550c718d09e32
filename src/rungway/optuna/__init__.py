"""Optuna, with studies whose trials run on Rungway: `from rungway import optuna`.

Every name that is not defined here is Optuna's own.
"""

import sys
from typing import Any

import optuna as _optuna

from rungway.optuna.study import Study, create_study, load_study

__all__ = ["Study", "create_study", "load_study"]

for _name in ("distributions", "exceptions", "pruners", "samplers", "storages", "trial"):
    sys.modules[f"{__name__}.{_name}"] = getattr(_optuna, _name)


def __getattr__(name: str) -> Any:
    return getattr(_optuna, name)
