"""The process of one preparation step. Its argument is a JSON file, which also takes its error."""

import importlib.util
import json
import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from rungway.trainers.common import failures, randomness
from rungway.trainers.common.errors import LoadError
from rungway.trainers.inputs import private_ray
from rungway.trainers.kinds.loading import describe, resolve
from rungway.trainers.process.import_path import add_to_import_path, python_path_of


class _DeclaredParams(dict[str, Any]):
    """Refuses a parameter that the step did not declare, for which `get` would give its default."""

    def __init__(self, declared: Mapping[str, Any], others: Collection[str]) -> None:
        super().__init__(declared)
        self._others = others

    def _check(self, name: object) -> None:
        if name in self._others:
            raise LoadError(
                f"the function reads the parameter {name}; add that to the step's `params`"
            )

    def __missing__(self, name: str) -> NoReturn:
        self._check(name)
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        self._check(name)
        return super().__contains__(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        self._check(name)
        return super().get(name, default)

    def __reduce__(self) -> tuple[Any, ...]:
        """Reach an engine's executors as a plain dict, since they may lack Rungway."""
        return dict, (dict(self),)


def _prepare(order: Mapping[str, Any], scratch: Path) -> None:
    if importlib.util.find_spec("pyarrow") is None:
        raise LoadError("a preparation step needs pyarrow on the workers: pip install pyarrow")
    from rungway.trainers.inputs.frames import write_parts

    private_ray.prepare(scratch, order["cpus"])
    add_to_import_path(here := Path.cwd())
    # An engine's own processes import the user's modules too.
    entries = [str(here), *python_path_of(here, os.environ).values()]
    os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    function = resolve(order["function"])
    randomness.seed_everything(0)
    write_parts(
        function(_DeclaredParams(order["params"], order["undeclared"])), Path(order["folder"])
    )


def main() -> NoReturn:
    exchange, code = Path(sys.argv.pop()), 0
    try:
        _prepare(json.loads(exchange.read_bytes()), exchange.parent)
    except (Exception, SystemExit) as error:
        details = "" if isinstance(error, LoadError) else f"\n\n{describe(error)}"
        exchange.write_text(json.dumps({"error": failures.reason_for(error) + details}))
        code = 1
    os._exit(code)  # The worker ends whatever the engine has left running.


if __name__ == "__main__":
    main()
