"""Importing a Weights & Biases sweep."""

import math
import re
from collections.abc import Iterator

from rungway.common.templates import as_text, escape
from rungway.interop.importing import ranges
from rungway.interop.importing.builder import SpecBuilder
from rungway.interop.importing.reader import ConfigReader

_DEFAULT_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
_PREFIXES = {
    "${args}": "--",
    "${args_no_boolean_flags}": "--",
    "${args_no_equals}": "--",
    "${args_no_hyphens}": "",
    "${args_append_hydra}": "+",
    "${args_override_hydra}": "++",
}
_DISTRIBUTIONS = (
    *("constant", "categorical", "categorical_w_probabilities", "int_uniform"),
    *("uniform", "log_uniform", "log_uniform_values", "normal", "log_normal", "beta"),
    *("q_uniform", "q_log_uniform", "q_log_uniform_values", "q_normal", "q_log_normal", "q_beta"),
    *("inv_log_uniform", "inv_log_uniform_values"),
)


def convert(sweep: ConfigReader) -> SpecBuilder:
    builder = SpecBuilder("a Weights & Biases sweep")
    if name := sweep.text("name", ""):
        builder.spec["name"] = name
    samplers = {"grid": "grid", "random": "random", "bayes": "auto"}
    builder.spec["sampler"] = sweep.keyword("method", samplers)
    if builder.spec["sampler"] == "auto":
        builder.note_change("method", "is Rungway's default sampler, which learns too")
    if "name" in (metric := sweep.block("metric")):
        builder.spec["metric"] = metric.text("name")
        builder.spec["mode"] = metric.keyword(
            "goal", {"minimize": "min", "maximize": "max"}, "minimize"
        )
    builder.set_limit("trials", sweep, "run_cap")
    _parameters(builder, sweep.block("parameters"), "")
    _early_stopping(builder, sweep.block("early_terminate"))
    if "program" in sweep or "command" in sweep:
        _trial(builder, sweep)
    return builder


def _parameters(builder: SpecBuilder, parameters: ConfigReader, prefix: str) -> None:
    for name in parameters:
        block = parameters.block(name)
        if "parameters" in block:
            _parameters(builder, block.block("parameters"), f"{prefix}{name}.")
        else:
            builder.add(parameters, prefix + name, _entry(builder, block))


def _distribution(block: ConfigReader) -> str:
    if "distribution" in block:
        return block.keyword("distribution", {name: name for name in _DISTRIBUTIONS})
    if "value" in block or "values" in block:
        return "constant" if "value" in block else "categorical"
    is_whole = all(isinstance(block.number(key), int) for key in ("min", "max"))
    return "int_uniform" if is_whole else "uniform"


def _entry(builder: SpecBuilder, block: ConfigReader) -> object:
    kind = _distribution(block)
    q = block.positive("q", 1) if kind.startswith("q_") else None
    kind = kind.removeprefix("q_")
    if kind == "constant":
        return ranges.constant(block.take("value"))
    if kind.startswith("categorical"):
        return ranges.listed(builder, block.path, block.items("values"))
    if kind.endswith("normal"):
        mean, sigma = block.number("mu", 0), block.positive("sigma", 1)
        return ranges.normal(builder, block, mean, sigma, kind == "log_normal", q)
    if kind == "beta":
        builder.note_change(block.path, "is sampled uniformly from 0 to 1")
        return ranges.multiples(0, 1, q) if q else ranges.span(0, 1)
    low, high = block.number("min"), block.number("max")
    if kind == "int_uniform":
        return ranges.span(low, high, "int")
    if kind == "uniform":
        return ranges.multiples(low, high, q) if q else ranges.span(low, high)
    if not kind.endswith("_values"):
        low, high = (-high, -low) if kind.startswith("inv_") else (low, high)
        low, high = (ranges.power(block, "max", math.e, end) for end in (low, high))
        builder.note_change(
            block.path, f"{kind} has exponents of e for bounds: {low:.4g} to {high:.4g}"
        )
    if q:
        return ranges.log_multiples(builder, block.path, low, high, q)
    return ranges.span(low, high, log=True)


def _early_stopping(builder: SpecBuilder, block: ConfigReader) -> None:
    if not list(block):
        builder.spec["scheduler"] = "full"
        return
    scheduler = builder.set_halving(block.keyword("type", {"hyperband": "asha"}), block, "eta", 3)
    if "max_iter" in block:
        most = builder.spec["max_steps"] = block.positive("max_iter")
        scheduler["min_steps"] = max(int(most * scheduler["eta"] ** -block.positive("s")), 1)
        builder.note_change(
            block.field("max_iter"), "is max_steps, so a trial that goes on is stopped"
        )
    else:
        scheduler["min_steps"] = block.positive("min_iter")
    builder.note_change(block.path, "is ASHA, and a step is one logged value of the metric")


def _trial(builder: SpecBuilder, sweep: ConfigReader) -> None:
    template = [as_text(part) for part in sweep.items("command", _DEFAULT_COMMAND)]
    command: list[str] = []
    for part in template:
        if part in _PREFIXES:
            command += _arguments(builder, part)
        elif part in ("${args_json}", "${args_json_file}"):
            builder.note_left_out("command", part)
            builder.add_to_do("trial.command", "read wandb.config, or RUNGWAY_PARAMS (JSON)")
        elif part != "${env}":
            part = escape(part).replace("${interpreter}", "python")
            if "${program}" in part:
                part = part.replace("${program}", escape(sweep.text("program")))
            if re.search(r"\$\{.*\}", part):
                builder.add_to_do("trial.command", f"nothing fills in {part}; write its value")
            command.append(part)
    blocks = sweep.block("parameters")
    is_nested = any("parameters" in blocks.block(name) for name in blocks)
    builder.spec["trial"] = {"command": command, "wandb": "nested" if is_nested else "flat"}


def _arguments(builder: SpecBuilder, macro: str) -> Iterator[str]:
    for name, entry in builder.space.items():
        values = entry.get("values", []) if isinstance(entry, dict) else [entry]
        are_booleans = values and all(isinstance(value, bool) for value in values)
        if macro == "${args_no_boolean_flags}" and are_booleans:
            yield f"{{{name}:flag}}"
        elif macro == "${args_no_equals}":
            yield from (f"--{name}", f"{{{name}:python}}")
        else:
            yield f"{_PREFIXES[macro]}{name}={{{name}:python}}"
