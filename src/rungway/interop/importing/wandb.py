"""A Weights & Biases sweep."""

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
    draft = SpecBuilder("a Weights & Biases sweep")
    if name := sweep.text("name", ""):
        draft.spec["name"] = name
    samplers = {"grid": "grid", "random": "random", "bayes": "auto"}
    draft.spec["sampler"] = sweep.word("method", samplers)
    if draft.spec["sampler"] == "auto":
        draft.change("method", "is Rungway's default sampler, which learns too; `gp` is nearest")
    if "name" in (metric := sweep.block("metric")):
        draft.spec["metric"] = metric.text("name")
        draft.spec["mode"] = metric.word("goal", {"minimize": "min", "maximize": "max"}, "minimize")
    draft.limit("trials", sweep, "run_cap")
    _parameters(draft, sweep.block("parameters"), "")
    _early_stopping(draft, sweep.block("early_terminate"))
    if "program" in sweep or "command" in sweep:
        _trial(draft, sweep)
    return draft


def _parameters(draft: SpecBuilder, parameters: ConfigReader, prefix: str) -> None:
    for name in parameters:
        block = parameters.block(name)
        if "parameters" in block:
            _parameters(draft, block.block("parameters"), f"{prefix}{name}.")
        else:
            draft.add(parameters, prefix + name, _entry(draft, block))


def _distribution(block: ConfigReader) -> str:
    if "distribution" in block:
        return block.word("distribution", {name: name for name in _DISTRIBUTIONS})
    if "value" in block or "values" in block:
        return "constant" if "value" in block else "categorical"
    is_whole = all(isinstance(block.number(key), int) for key in ("min", "max"))
    return "int_uniform" if is_whole else "uniform"


def _entry(draft: SpecBuilder, block: ConfigReader) -> object:
    kind = _distribution(block)
    q = block.positive("q", 1) if kind.startswith("q_") else None
    kind = kind.removeprefix("q_")
    if kind == "constant":
        return ranges.constant(block.take("value"))
    if kind.startswith("categorical"):
        return ranges.listed(draft, block.path, block.items("values"))
    if kind.endswith("normal"):
        mean, sigma = block.number("mu", 0), block.positive("sigma", 1)
        return ranges.bell(draft, block, mean, sigma, kind == "log_normal", q)
    if kind == "beta":
        draft.change(block.path, "is drawn evenly from 0 to 1")
        return ranges.multiples(0, 1, q) if q else ranges.span(0, 1)
    low, high = block.number("min"), block.number("max")
    if kind == "int_uniform":
        return ranges.span(low, high, "int")
    if kind == "uniform":
        return ranges.multiples(low, high, q) if q else ranges.span(low, high)
    if not kind.endswith("_values"):
        low, high = (-high, -low) if kind.startswith("inv_") else (low, high)
        low, high = (ranges.power(block, "max", math.e, end) for end in (low, high))
        draft.change(block.path, f"{kind} has exponents of e for bounds: {low:.4g} to {high:.4g}")
    if q:
        return ranges.log_multiples(draft, block.path, low, high, q)
    return ranges.span(low, high, log=True)


def _early_stopping(draft: SpecBuilder, block: ConfigReader) -> None:
    if not list(block):
        draft.spec["scheduler"] = "full"
        return
    scheduler = draft.halve(block.word("type", {"hyperband": "asha"}), block, "eta", 3)
    if "max_iter" in block:
        most = draft.spec["max_steps"] = block.positive("max_iter")
        scheduler["min_steps"] = max(int(most * scheduler["eta"] ** -block.positive("s")), 1)
        draft.change(block.field("max_iter"), "is max_steps, so a trial that goes on is stopped")
    else:
        scheduler["min_steps"] = block.positive("min_iter")
    draft.change(block.path, "is ASHA, and a step is one printed value of the metric")


def _trial(draft: SpecBuilder, sweep: ConfigReader) -> None:
    template = [as_text(part) for part in sweep.items("command", _DEFAULT_COMMAND)]
    command: list[str] = []
    for part in template:
        if part in _PREFIXES:
            command += _arguments(draft, part)
        elif part in ("${args_json}", "${args_json_file}"):
            draft.leave_out("command", part)
        elif part != "${env}":
            part = escape(part).replace("${interpreter}", "python")
            if "${program}" in part:
                part = part.replace("${program}", escape(sweep.text("program")))
            if re.search(r"\$\{.*\}", part):
                draft.ask("trial.command", f"nothing fills in {part}; write its value")
            command.append(part)
    draft.spec["trial"] = {"command": command}
    if not _PREFIXES.keys() & set(template):
        draft.ask("trial.command", "passes no parameter; read them from RUNGWAY_PARAMS (JSON)")
    if metric := draft.spec.get("metric"):
        draft.spec["trial"]["metrics"] = {metric: metric_pattern(metric, r"\W?\s*[=:]")}
        draft.ask("trial.metrics", f"wandb.log is not read; print `{metric}=0.5` at each step")


def _arguments(draft: SpecBuilder, macro: str) -> Iterator[str]:
    for name, entry in list(draft.space.items()):
        values = entry.get("values", []) if isinstance(entry, dict) else [entry]
        are_booleans = values and all(isinstance(value, bool) for value in values)
        if macro == "${args_no_boolean_flags}" and are_booleans:
            if True in values:
                draft.space[f"{name}.flag"] = ranges.choice([name]) | {"when": {name: [True]}}
                yield f"--{{{name}.flag}}"
            continue
        if (spelt := list(map(_as_python_prints, values))) != values:
            draft.space[name] = ranges.choice(spelt) if isinstance(entry, dict) else spelt[0]
        yield f"{_PREFIXES[macro]}{name}={{{name}}}"


def _as_python_prints(value: Any) -> Any:
    """The script is used to `True` and `None`, where a command would get `true` and `null`."""
    return value if as_text(value) == str(value) else str(value)
