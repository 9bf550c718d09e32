"""The planner's ranking, as `rungway plan` prints it."""

from rungway.common.templates import as_yaml
from rungway.common.terminal import byte_size, table
from rungway.wire import LayoutRanking, RankedLayout

_COLUMNS = ["predicted", "measured", "computing", "talking", "waiting", "memory", "parallel"]


def describe(ranking: LayoutRanking) -> str:
    layouts = ranking["layouts"]
    lines = [f"{ranking['valid']} layouts can train this model on {ranking['ranks']} ranks."]
    if layouts:
        lines[0] += " The quickest for an update, then those that need less memory on a rank:"
        lines.append(table(_COLUMNS, map(_row, layouts)))
        is_settled = layouts[0]["measured"]
        first = "" if is_settled else "A long enough search first times the best few. "
        lines.append(f"{first}Trials take the first that fits in memory.")
    lines += [f"Not {each['what']}: {each['why']}." for each in ranking["refusals"]]
    return "\n".join(lines)


def _row(layout: RankedLayout) -> list[str]:
    times = [f"{1000 * s:.1f} ms" if s else "-" for s in (layout["seconds"], layout["measured"])]
    busy = layout["computing"], layout["talking"]
    shares = [f"{share:.0%}" for share in (*busy, max(1 - sum(busy), 0))]
    return [*times, *shares, byte_size(layout["memory"]), as_yaml(layout["parallel"])]
