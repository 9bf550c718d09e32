"""The routes of `rungway doctor`. The service runs one examination at a time."""

import threading

from fastapi import APIRouter

from rungway import wire
from rungway.common.storage import Storage
from rungway.service.api.parameters import Authenticated
from rungway.service.doctor.examination import Examination
from rungway.service.doctor.experiments import ExperimentRunner
from rungway.service.engine.engine import Engine
from rungway.service.errors import NotFound
from rungway.service.health import HealthMonitor
from rungway.service.store.views import Views


def routes(engine: Engine, views: Views, storage: Storage, monitor: HealthMonitor) -> APIRouter:
    router = APIRouter(prefix="/doctor", tags=["doctor"])
    starting = threading.Lock()
    latest: Examination | None = None

    @router.post("", status_code=202)
    def start_doctor(caller: Authenticated) -> wire.Diagnosis:
        """Start to test every node, unless that is under way already."""
        nonlocal latest
        with starting:
            if latest is None or latest.diagnosis()["state"] != "running":
                runner = ExperimentRunner(engine, views, monitor, caller.name)
                latest = Examination(runner, storage, monitor)
            return latest.diagnosis()

    @router.get("")
    def get_doctor() -> wire.Diagnosis:
        """Get the latest checks. More are to come while the `state` is `running`."""
        if latest is None:
            raise NotFound("no checks have run since this service started; run `rungway doctor`")
        return latest.diagnosis()

    @router.delete("", status_code=204)
    def cancel_doctor() -> None:
        """Cancel the checks that are still to finish, if any."""
        if latest:
            latest.cancel()

    return router
