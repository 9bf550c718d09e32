"""Reading a spec file with its code, and the commands that need no service."""

from pathlib import Path
from typing import Any

from rungway.archive import ArchiveError
from rungway.protocol import Job, Shape
from rungway.service.cli import layouts
from rungway.service.cli.errors import BAD_INPUT, CommandError
from rungway.service.launch import submission
from rungway.service.settings import read_settings, storage_at
from rungway.service.text import say, say_json, table, tell
from rungway.spec.experiment import Spec, parse_spec
from rungway.wire import LayoutRanking


def read_spec(path: Path) -> Spec:
    return parse_spec(read_spec_document(path))


def read_spec_document(path: Path) -> dict[str, Any]:
    try:
        return submission.read_file(path)
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> CommandError:
    return CommandError(f"cannot read the spec {path}: {error.strerror}", BAD_INPUT)


def prepare(path: Path) -> submission.Submission:
    try:
        return submission.prepare(path)
    except (ArchiveError, OSError) as error:
        if isinstance(error, OSError) and error.filename == str(path):
            raise _unreadable(path, error) from None
        raise CommandError(f"cannot upload the code: {error}", BAD_INPUT) from None


def plan(path: Path, as_json: bool) -> None:
    from rungway.search.plan import make_plan

    spec = read_spec(path)
    planned = make_plan(spec)
    is_split = spec.plans_its_layout
    if "ranks" in spec.apply:
        is_split = _first_trial(spec)[0].get("parallel") == "auto"
    ranking = _rank_layouts(path, planned["warnings"]) if is_split else None
    if as_json:
        return say_json({**planned, "layouts": ranking} if ranking else planned)
    for number, bracket in enumerate(planned["brackets"], start=1):
        if len(planned["brackets"]) > 1:
            say(f"Bracket {number}")
        say(table(["trials", "to step"], ([rung["trials"], rung["steps"]] for rung in bracket)))
    say(f"About {planned['total_steps']:,} steps in all.")
    if ranking:
        say("\n" + layouts.describe(ranking))
    for warning in planned["warnings"]:
        tell(f"Warning: {warning}")
    return None


def _rank_layouts(path: Path, warnings: list[str]) -> LayoutRanking | None:
    """The rest of the plan holds where the model cannot be built, as on a laptop with no GPU."""
    from rungway.trainers.check import CheckFailed, rank_layouts

    settings = read_settings()
    storage = None if settings.url else storage_at(settings.storage_url)
    spec, code, *_ = prepare(path)
    (widest, job), source = _first_trial(spec), path.parent.resolve()
    tell("Profiling the first trial's model.")
    try:
        return rank_layouts(widest, job, source, code, storage)
    except CheckFailed as failure:
        warnings.append(f"the layouts cannot be ranked here: {str(failure).splitlines()[-1]}")
        return None


def _first_trial(spec: Spec) -> tuple[dict[str, Any], Job]:
    """The spec as its widest worker would see it, and its job."""
    from rungway.search.factory import make_proposer
    from rungway.search.seeds import derive_seed

    proposal = make_proposer(spec).task()()
    assert proposal, "a valid spec has a configuration"
    spec = spec.under(spec.setting_of(proposal.params))
    return spec.on_ranks(spec.resources.widths[-1]), Job(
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


def check(path: Path) -> None:
    from rungway.trainers.check import CheckFailed
    from rungway.trainers.check import check as check_trial

    spec, code, *_ = prepare(path)
    for warning in spec.warnings():
        tell(f"Warning: {warning}")
    widest, job = _first_trial(spec)
    say("Trial 0: " + ", ".join(f"{name}={value}" for name, value in job["params"].items()))
    try:
        say(check_trial(widest, job, path.parent.resolve(), code, say))
    except CheckFailed as failure:
        raise CommandError(str(failure)) from None
