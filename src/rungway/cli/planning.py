"""`rungway plan`: a spec's brackets and rungs, and the planner's ranking of its layouts."""

from pathlib import Path

from rungway.cli.specs import first_trials, job_for, prepare, read_spec
from rungway.common import archive
from rungway.common.settings import read_settings, storage_at
from rungway.common.templates import as_yaml
from rungway.common.terminal import (
    byte_size,
    print_err,
    print_json,
    print_out,
    print_warning,
    table,
)
from rungway.spec.errors import SpecError
from rungway.wire import LayoutRanking, RankedLayout

_COLUMNS = ["predicted", "measured", "computing", "communicating", "waiting", "memory", "parallel"]


def plan(path: Path, as_json: bool) -> None:
    from rungway.search.simulation.plan import make_plan

    spec = read_spec(path)
    planned = make_plan(spec)
    is_split = spec.plans_its_layout
    if "ranks" in spec.apply:
        is_split = job_for(spec, *first_trials(spec, 1))[0].get("parallel") == "auto"
    if spec.trial.function and spec.parallel is None and spec.resources.world_sizes[-1] > 1:
        is_split = _mentions_a_trainer(path)
    ranking = _rank_layouts(path, planned["warnings"]) if is_split else None
    if as_json:
        return print_json({**planned, "layouts": ranking} if ranking else planned)
    for number, bracket in enumerate(planned["brackets"], start=1):
        if len(planned["brackets"]) > 1:
            print_out(f"Bracket {number}")
        print_out(
            table(["trials", "to step"], ([rung["trials"], rung["steps"]] for rung in bracket))
        )
    print_out(f"About {planned['total_steps']:,} steps in all.")
    if ranking:
        print_out("\n" + _describe(ranking))
    for warning in planned["warnings"]:
        print_warning(warning)
    return None


def _mentions_a_trainer(path: Path) -> bool:
    """Whether the project may call `parallelize`. A function that splits itself is not run."""
    try:
        code = prepare(path).code
    except (SpecError, OSError):  # The brackets need no code.
        return False
    files = archive.read(code, (".py",)) if code else ()
    return any(b".parallelize(" in content for _, content in files)


def _rank_layouts(path: Path, warnings: list[str]) -> LayoutRanking | None:
    """Rank the layouts, or add a warning if the model cannot be built on this machine."""
    from rungway.trainers.check.session import CheckFailed, CheckTarget, rank_layouts

    settings = read_settings()
    storage = None if settings.url else storage_at(settings.storage_url)
    spec, code, *_ = prepare(path)
    worker_spec, job = job_for(spec, *first_trials(spec, 1))
    print_err("Profiling the first trial's model.")
    try:
        return rank_layouts(CheckTarget(worker_spec, code, path.parent.resolve()), job, storage)
    except CheckFailed as failure:
        warnings.append(f"the layouts cannot be ranked here: {str(failure).splitlines()[-1]}")
        return None


def _describe(ranking: LayoutRanking) -> str:
    layouts = ranking["layouts"]
    lines = [f"{ranking['valid']} layouts can train this model on {ranking['ranks']} ranks."]
    if layouts:
        lines[0] += " The fastest come first, then those that need less memory on a rank:"
        lines.append(table(_COLUMNS, map(_row, layouts)))
        is_settled = layouts[0]["measured"]
        first = "" if is_settled else "A long search first measures the best few. "
        lines.append(f"{first}Trials use the first layout that fits in memory.")
    lines += [f"Not {each['what']}: {each['why']}." for each in ranking["refusals"]]
    return "\n".join(lines)


def _row(layout: RankedLayout) -> list[str]:
    times = [f"{1000 * s:.1f} ms" if s else "-" for s in (layout["seconds"], layout["measured"])]
    busy = layout["computing"], layout["talking"]
    shares = [f"{share:.0%}" for share in (*busy, max(1 - sum(busy), 0))]
    return [*times, *shares, byte_size(layout["memory"]), as_yaml(layout["parallel"])]
