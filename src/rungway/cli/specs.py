"""Reading a spec file with its code, and the commands that need no service."""

from pathlib import Path
from typing import Any

from rungway.cli import layouts
from rungway.cli.errors import BAD_INPUT, CommandError
from rungway.common.archive import ArchiveError
from rungway.common.protocol import Job, WorkerResources
from rungway.common.settings import read_settings, storage_at
from rungway.common.terminal import say, say_json, table, tell
from rungway.launch import submission
from rungway.spec.experiment import Spec, parse_spec
from rungway.wire import LayoutRanking, Params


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
    from rungway.search.simulation.plan import make_plan

    spec = read_spec(path)
    planned = make_plan(spec)
    is_split = spec.plans_its_layout
    if "ranks" in spec.apply:
        is_split = job_for(spec, *first_trials(spec, 1))[0].get("parallel") == "auto"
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
    from rungway.trainers.check.session import CheckFailed, Project, rank_layouts

    settings = read_settings()
    storage = None if settings.url else storage_at(settings.storage_url)
    spec, code, *_ = prepare(path)
    widest, job = job_for(spec, *first_trials(spec, 1))
    tell("Profiling the first trial's model.")
    try:
        return rank_layouts(Project(widest, code, path.parent.resolve()), job, storage)
    except CheckFailed as failure:
        warnings.append(f"the layouts cannot be ranked here: {str(failure).splitlines()[-1]}")
        return None


def first_trials(spec: Spec, count: int) -> list[Params]:
    """The configurations that a search of this spec begins with; at least one."""
    from rungway.search.events import Opened
    from rungway.search.factory import make_proposer

    proposer, found = make_proposer(spec), list[Params]()
    while len(found) < count and (proposal := proposer.task()()):
        proposer.observe(Opened(len(found), proposal.params, spec.max_steps, proposal.origin))
        found.append(proposal.params)
    return found


def job_for(spec: Spec, params: Params) -> tuple[dict[str, Any], Job]:
    """The spec as the widest worker of this configuration would see it, and trial 0's job."""
    from rungway.search.seeds import derive_seed

    spec = spec.under(spec.setting_of(params))
    return spec.on_ranks(spec.resources.widths[-1]), Job(
        trial=0,
        attempt=1,
        params=params,
        seed=derive_seed(spec.seed, "trial", 0),
        data_seed=derive_seed(spec.seed, "data"),
        checkpoint=None,
        start_step=0,
        stop_step=spec.max_steps,
        best_value=None,
        lease_seconds=0,
        resources=WorkerResources(cpus=spec.resources.cpus, gpus=spec.resources.gpus),
    )
