"""Which parameters matter, by Optuna's PED-ANOVA, among results at one step."""

import warnings

import sqlalchemy as sa
from typing_extensions import TypedDict

from rungway.service.store.ranking import ranked_trials
from rungway.service.store.tables import trials
from rungway.spec.experiment import Spec

_FEWEST, _ENOUGH, _MOST = 5, 100, 2000


class Importance(TypedDict):
    step: int
    trials: int
    shares: dict[str, float]


def importance(connection: sa.Connection, id: str, spec: Spec, step: int | None) -> Importance:
    step = step or _well_tried_step(connection, id)
    ranked = connection.execute(ranked_trials(id, step=step)).all()
    rows = ranked[:: len(ranked) // _MOST + 1]
    found = Importance(step=step, trials=len(rows), shares={})
    if len(rows) < _FEWEST or rows[0].score == rows[-1].score:
        return found
    import optuna

    from rungway.interop.exporting.distributions import distributions_of, labelled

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
            # In a small search, Optuna's tenth is so few results that noise looks decisive.
            good = min(max(30 / len(rows), 0.1), 0.4)
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=good)
            shares = optuna.importance.get_param_importances(
                study, evaluator=evaluator, params=varied
            )
        found["shares"] = {name: float(share) for name, share in shares.items()}
    return found


def _well_tried_step(connection: sa.Connection, id: str) -> int:
    """The furthest step that enough trials got to, or else that nearly all did."""
    query = sa.select(trials.c.step).where(trials.c.experiment == id, trials.c.score.is_not(None))
    steps: list[int] = list(
        connection.execute(query.order_by(trials.c.step.desc()).limit(2 * _ENOUGH)).scalars()
    )
    place = min(max(len(steps) * 9 // 10, 1), _ENOUGH)
    return steps[place - 1] if steps else 1
