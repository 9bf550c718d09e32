"""Estimates how much each parameter matters, with Optuna's PED-ANOVA."""

import warnings

import sqlalchemy as sa
from typing_extensions import TypedDict

from rungway.service.store.ranking import ranked_trials
from rungway.service.store.tables import trials
from rungway.spec.experiment import Spec

_MIN_RESULTS = 5
_ENOUGH_RESULTS = 100
_MAX_RESULTS = 2000


class Importance(TypedDict):
    step: int
    trials: int
    shares: dict[str, float]


def estimate_importance(
    connection: sa.Connection, id: str, spec: Spec, step: int | None
) -> Importance:
    """Estimate importances from the results at one step. Too few results give no shares."""
    step = step or _default_step(connection, id)
    ranked = connection.execute(ranked_trials(id, step=step)).all()
    rows = ranked[:: len(ranked) // _MAX_RESULTS + 1]
    found = Importance(step=step, trials=len(rows), shares={})
    if len(rows) < _MIN_RESULTS or rows[0].score == rows[-1].score:
        return found
    import optuna

    from rungway.search.samplers.optuna_distributions import distributions_of, labelled

    space = distributions_of(spec, [row.params for row in rows])
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study()
    study.add_trials(
        optuna.trial.create_trial(
            value=row.score,
            params=labelled(row.params),
            distributions={name: space[name] for name in row.params},
        )
        for row in rows
    )
    if varied := [name for name, distribution in space.items() if not distribution.single()]:
        with warnings.catch_warnings(action="ignore"):
            # In a small search, Optuna's default of the best tenth would let noise decide.
            quantile = min(max(30 / len(rows), 0.1), 0.4)
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=quantile)
            shares = optuna.importance.get_param_importances(
                study, evaluator=evaluator, params=varied
            )
        found["shares"] = {name: float(share) for name, share in shares.items()}
    return found


def _default_step(connection: sa.Connection, id: str) -> int:
    """Return the highest step that enough trials reached, or in a small search nearly all."""
    query = sa.select(trials.c.step).where(trials.c.experiment == id, trials.c.score.is_not(None))
    steps: list[int] = list(
        connection.execute(
            query.order_by(trials.c.step.desc()).limit(2 * _ENOUGH_RESULTS)
        ).scalars()
    )
    count = min(max(len(steps) * 9 // 10, 1), _ENOUGH_RESULTS)
    return steps[count - 1] if steps else 1
