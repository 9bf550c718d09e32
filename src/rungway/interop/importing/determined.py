"""Importing a Determined experiment's configuration."""

import re
import shlex

from rungway.common.templates import as_text, escape
from rungway.interop.importing import ranges
from rungway.interop.importing.builder import SpecBuilder
from rungway.interop.importing.reader import ConfigReader

_LAUNCHER = re.compile(r"python3?\s+-m\s+determined\.launch\.\w+\s+(?:(?:\S+\s+)*?--\s+)?")


def convert(config: ConfigReader) -> SpecBuilder:
    builder = SpecBuilder("a Determined configuration")
    if name := config.text("name", ""):
        builder.spec["name"] = name
    searcher = config.block("searcher")
    _searcher(builder, searcher)
    _parameters(builder, config.block("hyperparameters"), "")
    if "max_restarts" in config:
        builder.limits["retries"] = config.number("max_restarts")
        builder.note_change("max_restarts", "covers worker failures, and not errors in the trial")
    if "experiment_seed" in (reproducibility := config.block("reproducibility")):
        builder.spec["seed"] = reproducibility.number("experiment_seed")
    if slots := config.block("resources").number("slots_per_trial", 1):
        builder.spec["resources"] = {"ranks": slots, "gpus": 1}
        if "slots_per_trial" not in config.block("resources"):
            builder.note_change("resources", "is one GPU, Determined's default; remove it for none")
    if isinstance((environment := config.block("environment")).peek("environment_variables"), list):
        pairs = (
            as_text(line).partition("=") for line in environment.items("environment_variables")
        )
        builder.spec["env"] = {name: value for name, _, value in pairs}
    _trial(builder, config)
    return builder


def _searcher(builder: SpecBuilder, searcher: ConfigReader) -> None:
    names = ("single", "random", "grid", "adaptive_asha", "async_halving")
    name = searcher.keyword("name", {name: name for name in names})
    builder.spec["metric"] = searcher.text("metric")
    builder.spec["mode"] = searcher.keyword(
        "smaller_is_better", {"true": "min", "false": "max"}, "true"
    )
    builder.spec |= {"sampler": "grid" if name == "grid" else "random", "scheduler": "full"}
    builder.set_limit("trials", searcher, "max_trials")
    builder.set_limit("concurrent", searcher, "max_concurrent_trials")
    if name == "single":
        builder.limits["trials"] = 1
    _length(builder, searcher)
    if name in ("adaptive_asha", "async_halving"):
        scheduler = builder.set_halving("asha", searcher, "divisor", 4)
        rungs = searcher.positive("max_rungs" if name == "adaptive_asha" else "num_rungs", 5)
        if most := builder.spec.get("max_steps"):
            scheduler["min_steps"] = max(round(most / scheduler["eta"] ** min(rungs - 1, 64)), 1)
        if name == "adaptive_asha":
            builder.note_change(
                searcher.field("name"), "is one ASHA, with the most aggressive bracket"
            )


def _length(builder: SpecBuilder, searcher: ConfigReader) -> None:
    holder, key, unit = searcher, "max_length", "the script's own units"
    if "max_time" in searcher:
        key, unit = "max_time", searcher.text("time_metric", unit)
    elif isinstance(searcher.peek(key), dict):
        holder = searcher.block(key)
        key = unit = next(iter(holder), "batches")
    if key in holder:
        builder.spec["max_steps"] = holder.positive(key)
        builder.note_change(
            holder.field(key), f"is max_steps, so report steps in {unit}; they may skip"
        )


def _parameters(builder: SpecBuilder, parameters: ConfigReader, prefix: str) -> None:
    for name in parameters:
        value = parameters.peek(name)
        if not isinstance(value, dict):
            builder.add(parameters, prefix + name, parameters.take(name))
        elif "type" in value:
            builder.add(parameters, prefix + name, _entry(builder, parameters.block(name)))
        else:
            _parameters(builder, parameters.block(name), f"{prefix}{name}.")


def _entry(builder: SpecBuilder, block: ConfigReader) -> object:
    kind = block.keyword("type", {k: k for k in ("const", "categorical", "int", "double", "log")})
    if kind == "const":
        return ranges.constant(block.take("val"))
    if kind == "categorical":
        return ranges.listed(builder, block.path, block.items("vals"))
    low, high = block.number("minval"), block.number("maxval")
    points = [low, high]
    if is_grid := builder.spec["sampler"] == "grid":
        if (count := round(block.positive("count"))) > ranges.MOST_LISTED:
            block.reject("count", f"is over {ranges.MOST_LISTED}, the most that a choice holds")
        shares = [k / (count - 1) for k in range(count)] if count > 1 else [0.5]
        points = [ranges.tidy(low + (high - low) * share) for share in shares]
    if kind == "log":
        base = block.positive("base", 10)
        points = sorted(ranges.power(block, "maxval", base, point) for point in points)
    if is_grid:
        return ranges.choice(sorted({int(p + 0.5) if kind == "int" else p for p in points}))
    return ranges.span(points[0], points[1], "int" if kind == "int" else "float", kind == "log")


def _trial(builder: SpecBuilder, config: ConfigReader) -> None:
    entrypoint = config.peek("entrypoint")
    if isinstance(entrypoint, list):
        entrypoint = shlex.join(map(as_text, entrypoint))
    # A `module:Class` is Determined's own trial class, which nothing else can run.
    if not isinstance(entrypoint, str) or re.search(r"(^|--trial\s+)[\w.]*:[\w.]+$", entrypoint):
        return
    config.take("entrypoint")
    for launcher in _LAUNCHER.findall(entrypoint):
        builder.note_left_out("entrypoint", launcher.strip())
    line = _LAUNCHER.sub("", entrypoint).strip()
    try:
        command = ["sh", "-c", line] if re.search(r"[;&|<>$`*]", line) else shlex.split(line)
    except ValueError as error:
        config.reject("entrypoint", f"is not a command line: {error}")
    builder.spec["trial"] = {"command": list(map(escape, command))}
    builder.add_to_do(
        "trial.command",
        "Determined's API is not there; read RUNGWAY_PARAMS (JSON), and print "
        f"`rungway: step=N {builder.spec['metric']}=VALUE`",
    )
