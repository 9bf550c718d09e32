"""An experiment's progress, leaderboard and failures, as text for the user."""

from collections.abc import Sequence
from typing import Any

from rungway import wire
from rungway.client import Client
from rungway.common.goals import Goals
from rungway.common.terminal import duration, table
from rungway.common.usage import derived


def dashboard_line(link: str, is_exposed: bool) -> str:
    """Format the dashboard's link.

    `is_exposed` means that the line goes to a log and that others can reach the service. The link
    then has no pass, so that it signs nobody in.
    """
    if is_exposed:
        return f"Dashboard: {link.partition('?')[0]} (`rungway dashboard` signs in)"
    return f"Dashboard: {link}"


def searched_names(spec: dict[str, Any]) -> list[str]:
    """Return the names of the parameters that are not constants."""
    return [name for name, entry in spec["space"].items() if isinstance(entry, dict)]


def standings_table(
    experiment: wire.Experiment, items: Sequence[wire.Standing], extra_metrics: Sequence[str] = ()
) -> str:
    """Format leaderboard rows as a table, with a column for each of `extra_metrics`."""
    if not items:
        return "No trial has a result."
    spec = experiment["spec"]
    searched, (first, *others) = (
        searched_names(spec),
        dict.fromkeys([*Goals.of(spec).names, *derived(spec)[-1:], *extra_metrics]),
    )
    places = ["rank", "front"] if "front" in items[0] else ["rank"]
    has_finals, has_versions = "finals" in spec, "versions" in items[0]
    return table(
        [
            *places,
            "trial",
            "step",
            first,
            *["seeds"] * has_finals,
            *["code"] * has_versions,
            *others,
            *searched,
        ],
        (
            [*map(dict(item).get, places), item["trial_id"], item["step"], item["value"]]
            + [len(item.get("repeats", [item]))] * has_finals
            + ["+".join(map(str, item.get("versions", ())))] * has_versions
            + [(item.get("usage", {}) | item["metrics"]).get(name, "-") for name in others]
            + [item["params"].get(name, "-") for name in searched]
            for item in items
        ),
    )


def leaderboard_text(
    experiment: wire.Experiment, page: wire.Leaderboard, extra_metrics: Sequence[str] = ()
) -> str:
    """Format a leaderboard: its table and its Pareto front, or why it is empty."""
    if note := page.get("note"):
        return f"{note[0].upper()}{note[1:]}."
    text = standings_table(experiment, page["items"], extra_metrics)
    if pareto := page.get("pareto"):
        reference = ", ".join(f"{name} {value:.4g}" for name, value in pareto["reference"].items())
        reached = [each["step"] for each in pareto["front"]]
        first, last = min(reached), max(reached)
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        text += (
            f"\nPareto front: {len(pareto['front'])} at {steps}, with "
            f"its knee at {pareto['knee']}. "
            f"Hypervolume: {pareto['hypervolume']:.4g}, from {reference}."
        )
    return text


def uncertainty_lines(experiment: wire.Experiment, page: wire.Leaderboard) -> list[str]:
    """Give the winner's estimate, and say why it may not be the best."""
    lines = []
    if estimate := page.get("estimate"):
        lines.append(
            f"Estimate: {experiment['spec']['metric']} {estimate['value']:.5g} "
            f"± {estimate['error']:.2g} for the winner, under seeds that did not choose it"
        )
    return lines + ([f"Warning: {page['warning']}"] if "warning" in page else [])


def early_rungs_line(rungs: wire.EarlyRungs) -> str:
    """Say how well the early rungs predict the next ones, and how hard ASHA cuts."""
    pairs = ", ".join(
        "{correlation:.2f} from step {step} to {next_step} ({trials} trials)".format(**each)
        for each in rungs["correlations"]
    )
    verdict = f"trust {rungs['trust']:.2f}, and 1 trial in {rungs['eta']} goes on"
    return f"Rank correlation of early rungs: {pairs}; {verdict}"


def label_lines(experiment: wire.Experiment) -> list[str]:
    """Give an experiment's tags, its note, and what is known of each version of its code."""
    lines = [f"Tags: {', '.join(experiment['tags'])}"] if experiment.get("tags") else []
    lines += [f"Note: {experiment['note']}"] if experiment.get("note") else []
    for each in experiment.get("versions", ()):
        facts = [f"commit {each['commit']}"] if each["commit"] else []
        facts += [f"{name} {version}" for name, version in each["packages"].items()]
        lines += [f"Code version {each['version']}: {', '.join(facts)}"] if facts else []
    return lines


def usage_text(usage: wire.Usage) -> str:
    parts = [f"cost {usage['cost']:.4g}", f"{usage.get('cpu_seconds', 0):,.0f} CPU s"]
    parts += [f"{usage['gpu_seconds']:,.0f} GPU s"] if usage["gpu_seconds"] else []
    parts += [f"{usage['energy'] / 3600:.4g} Wh"] if "energy" in usage else []
    return ", ".join(parts)


def progress_line(experiment: wire.Experiment) -> str:
    """Format the trials, steps, time and cost so far, each against its limit."""
    limits = experiment["spec"]["limits"]
    counts = ", ".join(f"{count} {state}" for state, count in experiment["counts"].items() if count)

    def out_of(name: str) -> str:
        return f"/{limits[name]}" if name in limits else ""

    time = duration(experiment["seconds"])
    return (
        f"{experiment['trials']}{out_of('trials')} trials{f' ({counts})' if counts else ''}, "
        f"{experiment['steps']}{out_of('steps')} steps, "
        + (f"{time}/{duration(limits['time'])}" if "time" in limits else time)
        + (
            f", cost {experiment['usage'].get('cost', 0):.3g}{out_of('cost')}"
            if "cost" in limits
            else ""
        )
    )


def summary_lines(client: Client, experiment: wire.Experiment) -> list[str]:
    """Describe how an experiment ended."""
    notes = [f"{experiment['state'].capitalize()}: {progress_line(experiment)}"]
    notes += [f"Reason: {experiment['reason']}"] if experiment["reason"] else []
    board = client.leaderboard_page(experiment["id"], limit=1)
    return notes + uncertainty_lines(experiment, board) + problem_lines(client, experiment)


def problem_lines(client: Client, experiment: wire.Experiment) -> list[str]:
    """List an experiment's warnings and its first failed trials."""
    lines = [f"Warning: {warning}" for warning in experiment["warnings"]]
    if count := experiment["counts"]["failed"]:
        failed = client.trials(experiment["id"], state="failed", limit=3)
        lines.append(f"{count} failed; `rungway logs TRIAL` shows more:")
        lines += [f"  {trial['id']}: {trial['reason']}" for trial in failed]
    return lines
