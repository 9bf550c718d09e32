"""Gives a step that uses Ray Data, or Modin on Ray, a Ray of its own.

The cluster's CPUs are held by workers, so tasks that were sent there might wait for ever.
"""

import functools
import importlib
import math
import os
import secrets
import site
from pathlib import Path
from typing import Any

from rungway.common.ray_setup import ON_LOOPBACK, RAY_VARIABLES, ray_home

_OBJECT_STORE_SHARE = 0.1


def prepare(scratch: Path, cpus: float) -> None:
    """Make `ray.init` start Ray on loopback, and keep it from calling cloud metadata addresses.

    A step whose `env` has RAY_ADDRESS gets that cluster instead.
    """
    if os.environ.get("RAY_ADDRESS", "local") != "local":
        return
    os.environ |= RAY_VARIABLES | ON_LOOPBACK
    os.environ.setdefault("MODIN_CPUS", str(math.ceil(cpus)))
    if "RAY_AUTH_TOKEN" not in os.environ:
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    ray: Any = importlib.import_module("ray")
    init = ray.init

    @functools.wraps(init)
    def private_init(address: str | None = None, **options: Any) -> Any:
        if (address := address or os.environ.get("RAY_ADDRESS", "local")) != "local":
            raise ValueError(
                f"to use the Ray cluster {address}, set RAY_ADDRESS in the spec's `env`"
            )
        user = {"HOME": str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}
        environment = dict(options.pop("runtime_env", None) or {})
        environment["env_vars"] = user | environment.get("env_vars", {})
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        defaults = {"num_cpus": math.ceil(cpus), "include_dashboard": False}
        defaults |= {"object_store_memory": int(_OBJECT_STORE_SHARE * memory)}
        given = {name: value for name, value in options.items() if value is not None}
        os.environ.update(user, HOME=ray_home(scratch / "home"))
        try:
            return init("local", runtime_env=environment, **defaults | given)
        finally:
            os.environ.update(user)

    ray.init = private_init
