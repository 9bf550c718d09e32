"""A Determined experiment's configuration."""

import re
import shlex

from rungway.common.templates import as_text, escape
from rungway.interop.importing import ranges
from rungway.interop.importing.builder import SpecBuilder
from rungway.interop.importing.reader import ConfigReader

_LAUNCHER = re.compile(r"python3?\s+-m\s+determined\.launch\.\w+\s+(?:(?:\S+\s+)*?--\s+)?")


def convert(config: ConfigReader) -> SpecBuilder:
    draft = SpecBuilder("a Determined configuration")
    if name := config.text("name", ""):
        draft.spec["name"] = name
    searcher = config.block("searcher")
    _searcher(draft, searcher)
    _parameters(draft, config.block("hyperparameters"), "")
    if "max_restarts" in config:
        draft.limits["retries"] = config.number("max_restarts")
        draft.change("max_restarts", "covers lost workers, and not errors")
    if "experiment_seed" in (reproducibility := config.block("reproducibility")):
        draft.spec["seed"] = reproducibility.number("experiment_seed")
    if slots := config.block("resources").number("slots_per_trial", 0):
        draft.spec["resources"] = {"ranks": slots, "gpus": 1}
    if isinstance((environment := config.block("environment")).peek("environment_variables"), list):
        pairs = (
            as_text(line).partition("=") for line in environment.items("environment_variables")
        )
        draft.spec["env"] = {name: value for name, _, value in pairs}
    _trial(draft, config)
    return draft


def _searcher(draft: SpecBuilder, searcher: ConfigReader) -> None:
    names = ("single", "random", "grid", "adaptive_asha", "async_halving")
    name = searcher.word("name", {name: name for name in names})
    draft.spec["metric"] = searcher.text("metric")
    draft.spec["mode"] = searcher.word("smaller_is_better", {"true": "min", "false": "max"}, "true")
    draft.spec |= {"sampler": "grid" if name == "grid" else "random", "scheduler": "full"}
    draft.limit("trials", searcher, "max_trials")
    draft.limit("concurrent", searcher, "max_concurrent_trials")
    if name == "single":
        draft.limits["trials"] = 1
    _length(draft, searcher)
    if name in ("adaptive_asha", "async_halving"):
        scheduler = draft.halve("asha", searcher, "divisor", 4)
        rungs = searcher.positive("max_rungs" if name == "adaptive_asha" else "num_rungs", 5)
        if most := draft.spec.get("max_steps"):
            scheduler["min_steps"] = max(round(most / scheduler["eta"] ** min(rungs - 1, 64)), 1)
        if name == "adaptive_asha":
            draft.change(searcher.field("name"), "is one ASHA, with the most aggressive bracket")


def _length(draft: SpecBuilder, searcher: ConfigReader) -> None:
    holder, key, unit = searcher, "max_length", "the script's own units"
    if "max_time" in searcher:
        key, unit = "max_time", searcher.text("time_metric", unit)
    elif isinstance(searcher.peek(key), dict):
        holder = searcher.block(key)
        key = unit = next(iter(holder), "batches")
    if key in holder:
        draft.spec["max_steps"] = holder.positive(key)
        draft.change(holder.field(key), f"is max_steps, so report steps in {unit}; they may skip")


def _parameters(draft: SpecBuilder, parameters: ConfigReader, prefix: str) -> None:
    for name in parameters:
        value = parameters.peek(name)
        if not isinstance(value, dict):
            draft.add(parameters, prefix + name, parameters.take(name))
        elif "type" in value:
            draft.add(parameters, prefix + name, _entry(draft, parameters.block(name)))
        else:
            _parameters(draft, parameters.block(name), f"{prefix}{name}.")


def _entry(draft: SpecBuilder, block: ConfigReader) -> object:
    kind = block.word("type", {k: k for k in ("const", "categorical", "int", "double", "log")})
    if kind == "const":
        return ranges.constant(block.take("val"))
    if kind == "categorical":
        return ranges.listed(draft, block.path, block.items("vals"))
    low, high = block.number("minval"), block.number("maxval")
    points = [low, high]
    if is_grid := draft.spec["sampler"] == "grid":
        if (count := round(block.positive("count"))) > ranges.MOST_LISTED:
            block.refuse("count", f"is over {ranges.MOST_LISTED}, the most that a choice holds")
        shares = [k / (count - 1) for k in range(count)] if count > 1 else [0.5]
        points = [ranges.tidy(low + (high - low) * share) for share in shares]
    if kind == "log":
        base = block.positive("base", 10)
        points = sorted(ranges.power(block, "maxval", base, point) for point in points)
    if is_grid:
        return ranges.choice(sorted({int(p + 0.5) if kind == "int" else p for p in points}))
    return ranges.span(points[0], points[1], "int" if kind == "int" else "float", kind == "log")


def _trial(draft: SpecBuilder, config: ConfigReader) -> None:
    entrypoint = config.peek("entrypoint")
    if isinstance(entrypoint, list):
        entrypoint = shlex.join(map(as_text, entrypoint))
    # A `module:Class` is Determined's own trial class, which nothing else can run.
    if not isinstance(entrypoint, str) or re.search(r"(^|--trial\s+)[\w.]*:[\w.]+$", entrypoint):
        return
    config.take("entrypoint")
    for launcher in _LAUNCHER.findall(entrypoint):
        draft.leave_out("entrypoint", launcher.strip())
    line = _LAUNCHER.sub("", entrypoint).strip()
    try:
        command = ["sh", "-c", line] if re.search(r"[;&|<>$`*]", line) else shlex.split(line)
    except ValueError as error:
        config.refuse("entrypoint", f"is not a command line: {error}")
    draft.spec["trial"] = {"command": list(map(escape, command))}
    draft.ask(
        "trial.command",
        "Determined's API is not there; read RUNGWAY_PARAMS (JSON), and print "
        f"`rungway: step=N {draft.spec['metric']}=VALUE`",
    )
