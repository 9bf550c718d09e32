"""Importing an NNI search space, which has no metric and no command."""

from typing import Any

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


def is_parameter(value: object) -> bool:
    return isinstance(value, dict) and "_type" in value


def convert(space: ConfigReader) -> SpecBuilder:
    builder = SpecBuilder("an NNI search space")
    _parameters(builder, space, "", {})
    return builder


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
