"""Importing a study from Optuna's storage, as an experiment that has finished."""

import hashlib
from pathlib import Path

import optuna
import sqlalchemy as sa
from optuna.storages.journal import JournalFileBackend

from rungway import wire
from rungway.client import Client
from rungway.common import size_limits
from rungway.interop.studies import goals_of, upload
from rungway.spec.errors import Fault, SpecError


def open_study(source: str, name: str | None) -> optuna.Study:
    """Open a database's URL, an SQLite file or a journal, without changing it."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        storage = _storage(source)
        names = optuna.get_all_study_names(storage)
    except (sa.exc.SQLAlchemyError, RuntimeError, ImportError, ValueError, KeyError) as error:
        cause = str(getattr(error, "orig", None) or error).splitlines()[0][:300]
        raise SpecError(Fault("spec", f"cannot be read as Optuna's storage: {cause}")) from None
    if name not in names and (name or len(names) != 1):
        listed = ", ".join(names[:20]) or "none"
        raise SpecError(Fault("spec", f"has these studies: {listed}; name one with --study"))
    return optuna.load_study(study_name=name or names[0], storage=storage)


def _storage(source: str) -> optuna.storages.BaseStorage:
    path = Path(source.removeprefix("sqlite:///"))
    if "://" in source and not source.startswith("sqlite:///"):
        return optuna.storages.RDBStorage(source, skip_table_creation=True)
    with path.open("rb") as file:  # Optuna would create a file that is missing.
        if file.read(1) == b"{":
            return optuna.storages.JournalStorage(JournalFileBackend(str(path)))
    url = sa.URL.create("sqlite", database=str(path)).render_as_string()
    return optuna.storages.RDBStorage(url, skip_table_creation=True)


def import_study(client: Client, study: optuna.Study) -> wire.Experiment:
    """Store the study's trials. A study that was imported before gets only its new ones."""
    trials = study.get_trials(deepcopy=False)
    if not trials:
        raise SpecError(Fault("spec", f"has no trials in the study {study.study_name}"))
    spec = goals_of(study, any(trial.constraints for trial in trials))
    spec |= {"name": study.study_name[:200], "trial": "external", "max_steps": size_limits.STEPS}
    spec |= {"space": {}, "limits": {"trials": 1}, "duplicates": True}
    key = hashlib.sha256(repr([spec, trials[0].datetime_start]).encode()).hexdigest()
    created = client.create(spec, key=key, paused=True)
    upload(client, id := created["id"], study, created["trials"])
    if (
        client.amend(id, limits={"trials": max(len(trials), created["trials"])})["state"]
        == "paused"
    ):
        client.resume(id)
    return client.experiment(id)
