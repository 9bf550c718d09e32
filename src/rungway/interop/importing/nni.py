"""Importing an NNI experiment's configuration, or a search space by itself."""

from collections.abc import Callable
from typing import Any

from rungway.common import size_limits
from rungway.common.templates import escape
from rungway.interop.importing import ranges
from rungway.interop.importing.builder import SpecBuilder
from rungway.interop.importing.reader import ConfigReader

_NUMBERS = {
    "randint": ("low", "high"),
    "uniform": ("low", "high"),
    "quniform": ("low", "high", "q"),
    "loguniform": ("low", "high"),
    "qloguniform": ("low", "high", "q"),
    "normal": ("mu", "sigma"),
    "qnormal": ("mu", "sigma", "q"),
    "lognormal": ("mu", "sigma"),
    "qlognormal": ("mu", "sigma", "q"),
}


SPACE_KEYS = ("searchSpace", "searchSpaceFile", "searchSpacePath")
_SAMPLERS = {"tpe": "tpe", "random": "random", "gridsearch": "grid", "gptuner": "gp"}


def is_parameter(value: object) -> bool:
    return isinstance(value, dict) and "_type" in value


def convert(space: ConfigReader) -> SpecBuilder:
    builder = SpecBuilder("an NNI search space")
    _parameters(builder, space, "", {})
    return builder


def convert_config(config: ConfigReader, read: Callable[[str], dict[str, Any]]) -> SpecBuilder:
    """Convert a configuration of either version. `read` reads a file that it names."""
    builder = SpecBuilder("an NNI configuration")

    def key(*names: str) -> str:
        return next((name for name in names if name in config), names[0])

    if (name := key(*SPACE_KEYS)) == "searchSpace":
        _parameters(builder, config.block(name), "", {})
    else:
        _parameters(builder, config.adopt(name, read(config.text(name))), "", {})
    if name := config.text("experimentName", ""):
        builder.spec["name"] = name
    builder.set_limit("trials", config, key("maxTrialNumber", "maxTrialNum"))
    builder.set_limit("concurrent", config, "trialConcurrency")
    for limit, name in (
        ("timeout", key("maxExperimentDuration", "maxExecDuration")),
        ("trial_time", "maxTrialDuration"),
    ):
        if name in config:
            builder.limits[limit] = config.text(name)
    _tuner(builder, config)
    trial = config.block("trial")  # Version 1 has these two keys there.
    if gpus := config.number("trialGpuNumber", 0) or trial.number("gpuNum", 0):
        builder.spec["resources"] = {"gpus": gpus}
    if line := config.text("trialCommand", "") or trial.text("command", ""):
        builder.spec["trial"] = {"command": ["sh", "-c", escape(line)]}
        advice = "read RUNGWAY_PARAMS (JSON), and print `rungway: default=VALUE` for each result"
        builder.add_to_do("trial.command", f"NNI's API is not there; {advice}")
    return builder


def _tuner(builder: SpecBuilder, config: ConfigReader) -> None:
    tuner = config.block("tuner")
    key = "builtinTunerName" if "builtinTunerName" in tuner else "name"
    name = tuner.text(key, "").lower()
    if name not in _SAMPLERS:
        builder.note_change(tuner.field(key), "is Rungway's default sampler")
    modes = {"minimize": "min", "maximize": "max"}
    arguments = tuner.block("classArgs")
    if "optimize_mode" not in arguments:
        builder.add_to_do("mode", "check it, as the tuner names no optimize_mode")
    default = "minimize" if name == "tpe" else "maximize"
    builder.spec["mode"] = arguments.keyword("optimize_mode", modes, default)
    builder.spec |= {"metric": "default", "sampler": _SAMPLERS.get(name, "auto")}
    builder.spec |= {"scheduler": "full", "max_steps": size_limits.STEPS}
    if assessor := config.take("assessor"):
        builder.spec["scheduler"] = {"name": "asha", "eta": 2}
        builder.note_change("assessor", f"{assessor!r:.60} is ASHA, which stops the worse half")


def _parameters(
    builder: SpecBuilder, space: ConfigReader, prefix: str, when: dict[str, Any]
) -> None:
    condition = {"when": when} if when else {}
    for key in (key for key in space if key != "_name"):
        name, options = prefix + key, []
        if not is_parameter(space.peek(key)):
            entry = ranges.choice([space.take(key)])
        elif (block := space.block(key)).peek("_type") != "choice":
            entry = _numeric(builder, block)
        else:
            block.take("_type")
            values = block.items("_value")
            if any(isinstance(value, dict) and "_name" in value for value in values):
                options = block.blocks("_value")
                values = [option.text("_name") for option in options]
                builder.note_change(
                    block.path, f"is the option's name; its keys are {name}.OPTION.KEY"
                )
            entry = ranges.listed(builder, block.path, values)
        builder.add(space, name, entry | condition)
        for option in options:
            chosen = option.text("_name")
            _parameters(builder, option, f"{name}.{chosen}.", {name: [chosen]})


def _numeric(builder: SpecBuilder, block: ConfigReader) -> ranges.Entry:
    names = block.keyword("_type", _NUMBERS | {"choice": ()})
    kind, values = block.text("_type"), block.items("_value")
    if len(values) != len(names):
        block.reject("_value", f"must be [{', '.join(names)}] for {kind}")
    given = ConfigReader(dict(zip(names, values, strict=True)), block.path)
    q = given.positive("q") if "q" in given else None
    if "mu" in given:
        mean, sigma = given.number("mu"), given.positive("sigma")
        return ranges.normal(builder, given, mean, sigma, "log" in kind, q)
    low, high = given.number("low"), given.number("high")
    if kind == "randint":
        return ranges.span(low, high - 1, "int")
    if not q:
        return ranges.span(low, high, log="log" in kind)
    if "log" in kind:
        return _clipped(ranges.log_multiples(builder, block.path, low, high, q), low, high)
    entry = ranges.multiples(low, high, q)
    if low <= entry["low"] and entry["high"] <= high:
        return entry
    if (count := round((entry["high"] - entry["low"]) / q) + 1) > ranges.MOST_LISTED:
        builder.note_change(block.path, f"leaves out the bounds that are no multiple of {q}")
        first, last = entry["low"], entry["high"]
        return ranges.multiples(first + q * (first < low), last - q * (last > high), q)
    steps = (ranges.nearest(entry["low"] + index * q, q) for index in range(count))
    return _clipped(ranges.choice(steps), low, high)


def _clipped(entry: ranges.Entry, low: float, high: float) -> ranges.Entry:
    """Clip the values to the bounds. NNI rounds first, so a bound need not be a multiple."""
    if "values" not in entry:
        return entry
    return ranges.choice(sorted({min(max(value, low), high) for value in entry["values"]}))
