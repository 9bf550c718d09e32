"""Importing a Weights & Biases sweep."""

import math
import re
from collections.abc import Iterator
from typing import Any

from rungway.common.templates import as_text, escape
from rungway.interop.importing import ranges
from rungway.interop.importing.builder import SpecBuilder, metric_pattern
from rungway.interop.importing.reader import ConfigReader

_DEFAULT_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
_PREFIXES = {
    "${args}": "--",
    "${args_no_boolean_flags}": "--",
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
        builder.note_change(
            "method", "is Rungway's default sampler, which learns too; `gp` is nearest"
        )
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
    builder.note_change(block.path, "is ASHA, and a step is one printed value of the metric")


def _trial(builder: SpecBuilder, sweep: ConfigReader) -> None:
    template = [as_text(part) for part in sweep.items("command", _DEFAULT_COMMAND)]
    command: list[str] = []
    for part in template:
        if part in _PREFIXES:
            command += _arguments(builder, part)
        elif part in ("${args_json}", "${args_json_file}"):
            builder.note_left_out("command", part)
        elif part != "${env}":
            part = escape(part).replace("${interpreter}", "python")
            if "${program}" in part:
                part = part.replace("${program}", escape(sweep.text("program")))
            if re.search(r"\$\{.*\}", part):
                builder.add_to_do("trial.command", f"nothing fills in {part}; write its value")
            command.append(part)
    builder.spec["trial"] = {"command": command}
    if not _PREFIXES.keys() & set(template):
        builder.add_to_do(
            "trial.command", "passes no parameter; read them from RUNGWAY_PARAMS (JSON)"
        )
    if metric := builder.spec.get("metric"):
        builder.spec["trial"]["metrics"] = {metric: metric_pattern(metric, r"\W?\s*[=:]")}
        builder.add_to_do(
            "trial.metrics", f"wandb.log is not read; print `{metric}=0.5` at each step"
        )


def _arguments(builder: SpecBuilder, macro: str) -> Iterator[str]:
    for name, entry in list(builder.space.items()):
        values = entry.get("values", []) if isinstance(entry, dict) else [entry]
        are_booleans = values and all(isinstance(value, bool) for value in values)
        if macro == "${args_no_boolean_flags}" and are_booleans:
            if True in values:
                builder.space[f"{name}.flag"] = ranges.choice([name]) | {"when": {name: [True]}}
                yield f"--{{{name}.flag}}"
            continue
        if (spelled := list(map(_as_python_prints, values))) != values:
            builder.space[name] = ranges.choice(spelled) if isinstance(entry, dict) else spelled[0]
        yield f"{_PREFIXES[macro]}{name}={{{name}}}"


def _as_python_prints(value: Any) -> Any:
    """Spell a value as Python does, since the script expects `True` and `None`, not JSON."""
    return value if as_text(value) == str(value) else str(value)
