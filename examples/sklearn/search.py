"""Tunes gradient boosting from a plain script: `python examples/sklearn/search.py`."""

from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import rungway

x, y = load_breast_cancer(return_X_y=True)
x, x_test, y, y_test = train_test_split(x, y, test_size=0.2, random_state=0)
x_train, x_val, y_train, y_val = train_test_split(x, y, test_size=0.25, random_state=0)


def train(trial):
    model = GradientBoostingClassifier(**trial.params, warm_start=True)
    trial.track(model=model)
    for step in trial.steps():
        model.set_params(n_estimators=10 * step).fit(x_train, y_train)
        trial.report(val_loss=log_loss(y_val, model.predict_proba(x_val)))


spec = {
    "name": "boosting",
    "metric": "val_loss",
    "max_steps": 9,
    "space": {
        "learning_rate": {"type": "float", "low": 0.01, "high": 1, "log": True},
        "max_depth": {"type": "int", "low": 1, "high": 5},
        "subsample": {"type": "float", "low": 0.3, "high": 1},
    },
    "limits": {"trials": 27},
}
result = rungway.run(spec, train)
print(result.to_pandas().head())
print(f"Test accuracy: {result.state('model').score(x_test, y_test):.3f}")
