"""Reading a spec file with its code, and the commands that need no service."""

import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

from rungway import caps
from rungway.archive import ArchiveError
from rungway.protocol import Job, Shape
from rungway.service.cli.errors import BAD_INPUT, CommandError
from rungway.service.cli.text import say, say_json, table, tell
from rungway.service.settings import read_settings
from rungway.spec.document import read_document
from rungway.spec.errors import Fault, SpecError
from rungway.spec.experiment import Spec, parse_spec


class Submission(NamedTuple):
    spec: Spec
    code: bytes | None


def read_spec(path: Path) -> Spec:
    return parse_spec(read_spec_document(path))


def read_spec_document(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(caps.SPEC_BYTES + 1)
    except OSError as error:
        raise CommandError(f"cannot read the spec {path}: {error.strerror}", BAD_INPUT) from None
    return read_document(raw, is_json=path.suffix.lower() == ".json")


def prepare(path: Path) -> Submission:
    """The spec with its paths made absolute, and an archive of the code beside it."""
    spec, folder, settings = read_spec(path), path.parent.resolve(), read_settings()
    document = spec.as_json()
    is_local = not (settings.url or settings.ray_address)
    left_out = {settings.home.resolve(), Path(settings.storage_url).resolve(), path.resolve()}

    def locate(field: str, source: str) -> str:
        if "://" in source:
            return source
        located = folder / os.path.expanduser(source)
        if is_local and not located.exists():
            raise SpecError(Fault(field, f"{located} does not exist; paths start at the spec"))
        left_out.add(located.resolve())
        return os.path.normpath(located)

    document["inputs"] = {name: locate(f"inputs.{name}", to) for name, to in spec.inputs.items()}
    recipe = document["trial"].get("recipe", {})
    for key in recipe.keys() & {"data_dir", "data_file"}:
        if recipe[key].partition("/")[0] not in spec.inputs:
            recipe[key] = locate(f"trial.recipe.{key}", recipe[key])
    code = None
    if spec.code is None and not spec.trial.is_built_in:
        from rungway.service.cli.code import pack_code

        try:
            code = pack_code(folder, left_out)
        except (ArchiveError, OSError) as error:
            raise CommandError(f"cannot upload the code: {error}", BAD_INPUT) from None
        document["code"] = hashlib.sha256(code).hexdigest()
    return Submission(parse_spec(document), code)


def plan(path: Path, as_json: bool) -> None:
    from rungway.search.plan import make_plan

    planned = make_plan(read_spec(path))
    if as_json:
        return say_json(planned)
    for number, bracket in enumerate(planned["brackets"], start=1):
        if len(planned["brackets"]) > 1:
            say(f"Bracket {number}")
        say(table(["trials", "to step"], ([rung["trials"], rung["steps"]] for rung in bracket)))
    say(f"About {planned['total_steps']:,} steps in all.")
    for warning in planned["warnings"]:
        tell(f"Warning: {warning}")
    return None


def check(path: Path) -> None:
    from rungway.search.factory import make_proposer
    from rungway.search.seeds import derive_seed
    from rungway.trainers.check import CheckFailed
    from rungway.trainers.check import check as check_trial

    spec, code = prepare(path)
    for warning in spec.warnings():
        tell(f"Warning: {warning}")
    proposal = make_proposer(spec).task()()
    assert proposal, "a valid spec has a configuration"
    job = Job(
        trial=0,
        attempt=1,
        params=proposal.params,
        seed=derive_seed(spec.seed, "trial", 0),
        data_seed=derive_seed(spec.seed, "data"),
        checkpoint=None,
        start_step=0,
        stop_step=spec.max_steps,
        best_value=None,
        lease_seconds=0,
        resources=Shape(cpus=spec.resources.cpus, gpus=spec.resources.gpus),
    )
    say("Trial 0: " + ", ".join(f"{name}={value}" for name, value in job["params"].items()))
    try:
        say(check_trial(spec.as_json(), job, path.parent.resolve(), code, say))
    except CheckFailed as failure:
        raise CommandError(str(failure)) from None
