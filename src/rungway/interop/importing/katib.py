"""Importing a Katib Experiment."""

import re
from collections.abc import Callable, Iterator

from rungway.common.templates import as_text, escape
from rungway.interop.importing import ranges
from rungway.interop.importing.builder import SpecBuilder, metric_pattern
from rungway.interop.importing.reader import ConfigReader, as_number

_SAMPLERS = {
    "random": "random",
    "grid": "grid",
    "bayesianoptimization": "auto",
    "tpe": "tpe",
    "multivariate-tpe": "tpe",
    "cmaes": "cmaes",
    "sobol": "qmc",
    "hyperband": "random",
    "pbt": "random",
}
_REFERENCE = re.compile(r"\$\{trialParameters\.([^}]*)\}")


def convert(experiment: ConfigReader) -> SpecBuilder:
    builder = SpecBuilder("a Katib Experiment")
    experiment.take("apiVersion")
    experiment.keyword("kind", {"Experiment": None})
    if name := experiment.block("metadata").text("name", ""):
        builder.spec["name"] = name
    spec = experiment.block("spec")
    objective = spec.block("objective")
    builder.spec["metric"] = objective.text("objectiveMetricName")
    builder.spec["mode"] = objective.keyword("type", {"minimize": "min", "maximize": "max"})
    builder.note_change(
        objective.path, "trials rank by their last value; `by=best` is Katib's default"
    )
    for parameter in spec.blocks("parameters"):
        builder.add(parameter, parameter.text("name"), _entry(builder, parameter))
    fixed = _algorithm(builder, spec)
    builder.limits["concurrent"] = spec.number("parallelTrialCount", 3)
    if "maxFailedTrialCount" in spec:  # Under 0, Katib ends at the first failure.
        builder.limits["failures"] = max(spec.number("maxFailedTrialCount"), 1)
        builder.note_change(spec.field("maxFailedTrialCount"), "counts failures in a row")
    _trial(builder, spec, fixed)
    return builder


def _entry(builder: SpecBuilder, parameter: ConfigReader) -> object:
    kinds = {"double": "float", "int": "int", "discrete": "number", "categorical": "word"}
    kind, space = parameter.keyword("parameterType", kinds), parameter.block("feasibleSpace")
    if kind in ("number", "word"):
        values = space.items("list")
        numbers = [as_number(value) for value in values]
        are_numbers = kind == "number" and None not in numbers
        return ranges.listed(builder, space.path, numbers if are_numbers else values)
    shapes = ("unknown", "uniform", "logUniform", "normal", "logNormal")
    shape = space.keyword("distribution", {name: name.lower() for name in shapes}, "uniform")
    if shape.endswith("normal"):
        builder.note_change(space.field("distribution"), "is sampled uniformly between its bounds")
    entry = ranges.span(space.number("min"), space.number("max"), kind, shape.startswith("log"))
    if "step" in space and "log" not in entry:
        entry["step"] = space.positive("step")
    return entry


def _settings(block: ConfigReader) -> ConfigReader:
    pairs = {pair.text("name"): pair.take("value") for pair in block.blocks("algorithmSettings")}
    return block.adopt("algorithmSettings", pairs)


def _algorithm(builder: SpecBuilder, spec: ConfigReader) -> dict[str, str]:
    """Set the sampler and scheduler. Return the Katib parameters that become fixed values."""
    algorithm = spec.block("algorithm")
    settings = _settings(algorithm)
    builder.spec |= {"sampler": algorithm.keyword("algorithmName", _SAMPLERS), "scheduler": "full"}
    if builder.spec["sampler"] == "auto":
        builder.note_change(
            algorithm.path, "is Rungway's default sampler, which learns; `gp` is nearest"
        )
    if "random_state" in settings:
        builder.spec["seed"] = settings.number("random_state")
    if algorithm.peek("algorithmName") == "pbt":
        _population(builder, settings)
        return {}
    builder.set_limit("trials", spec, "maxTrialCount")
    if algorithm.peek("algorithmName") == "hyperband":
        builder.set_halving("hyperband", settings, "eta", 3)
        budget = settings.text("resource_name")
        most = builder.spec["max_steps"] = round(settings.positive("r_l"))
        builder.space.pop(budget, None)
        builder.note_change(
            budget, f"is the budget, so it is max_steps; print the metric {most} times"
        )
        return {budget: str(most)}
    if list(stopping := spec.block("earlyStopping")):
        name = stopping.keyword("algorithmName", {"medianstop": "asha"})
        first = _settings(stopping).positive("start_step", 4)
        builder.spec["scheduler"] = {"name": name, "eta": 2, "min_steps": first}
        builder.note_change(stopping.path, "is ASHA, which stops the worse half at each rung")
    return {}


def _population(builder: SpecBuilder, settings: ConfigReader) -> None:
    scheduler = builder.spec["scheduler"] = {
        "name": "pbt",
        "population": settings.number("n_population"),
        "interval": 1,
        "mutate": list(builder.space),
        "truncation": settings.number("truncation_threshold", 0.2),
    }
    if "resample_probability" in settings:
        scheduler["resampling"] = settings.number("resample_probability")
    builder.add_to_do(
        "scheduler", "set `interval`, and keep in `mutate` what may change in mid-training"
    )


def _containers(block: ConfigReader) -> Iterator[ConfigReader]:
    """Yield the containers at any depth, since each kind of job nests them differently."""
    for key in block:
        if key == "containers":
            yield from block.blocks(key)
        elif _has_containers(block.peek(key)):
            yield from _containers(block.block(key))


def _has_containers(value: object) -> bool:
    return isinstance(value, dict) and (
        "containers" in value or any(map(_has_containers, value.values()))
    )


def _trial(builder: SpecBuilder, spec: ConfigReader, fixed: dict[str, str]) -> None:
    template = spec.block("trialTemplate")
    primary = template.text("primaryContainerName", "")
    containers = _containers(template.block("trialSpec"))
    container = next((each for each in containers if each.peek("name") == primary), None)
    if container is None or not ("command" in container or "args" in container):
        return
    container.take("name")
    known = fixed | {name: f"{{{name}}}" for name in builder.space}
    references = {p.text("name"): p.text("reference") for p in template.blocks("trialParameters")}

    def fill(part: object) -> str:
        text = _REFERENCE.sub(
            lambda match: known.get(references.get(match[1], ""), match[0]), escape(as_text(part))
        )
        if _REFERENCE.search(text):
            builder.add_to_do("trial.command", f"nothing fills in {text}; write its value")
        return text

    program = container.items("command", ["PROGRAM"])
    if "command" not in container:
        builder.add_to_do("trial.command", "replace PROGRAM with the image's entry point")
    command = [fill(part) for part in program + container.items("args", [])]
    command[:0] = _environment(builder, container, fill)
    builder.spec["trial"] = {"command": command, "metrics": _patterns(builder, spec)}
    builder.add_to_do(
        "trial.command", "runs in the spec's folder, not in an image; check its paths"
    )
    _resources(builder, container.block("resources"))


def _environment(
    builder: SpecBuilder, container: ConfigReader, fill: Callable[[str], str]
) -> list[str]:
    """Copy the container's variables. Return an `env` prefix for those that hold a parameter."""
    varying = []
    for variable in container.blocks("env"):
        name, value = variable.text("name"), variable.text("value", "")
        if "valueFrom" in variable:
            builder.spec.setdefault("secrets", []).append(name)
            builder.add_to_do("secrets", f"set {name} in the workers' environment")
        elif _REFERENCE.search(value):
            varying.append(f"{name}={fill(value)}")
        else:
            builder.spec.setdefault("env", {})[name] = value
    return ["env", *varying] if varying else []


def _resources(builder: SpecBuilder, resources: ConfigReader) -> None:
    wanted = {}
    for block in (resources.block("requests"), resources.block("limits")):
        if "nvidia.com/gpu" in block:
            wanted["gpus"] = block.number("nvidia.com/gpu")
        if "cpu" in block and "cpus" not in wanted:
            thousandths = re.fullmatch(r"(\d+)m", block.text("cpu"))
            wanted["cpus"] = int(thousandths[1]) / 1000 if thousandths else block.number("cpu")
    if wanted:
        builder.spec["resources"] = wanted


def _patterns(builder: SpecBuilder, spec: ConfigReader) -> dict[str, str]:
    others = spec.block("objective").items("additionalMetricNames", [])
    names = [builder.spec["metric"], *map(as_text, others)]
    collecting = spec.block("metricsCollectorSpec")
    if (kind := collecting.block("collector").text("kind", "StdOut")) != "StdOut":
        builder.add_to_do(
            "trial.metrics", f"only printed metrics are read, and the collector is {kind}"
        )
    formats = collecting.block("source").block("filter").items("metricsFormat", [])
    if not formats:
        return {name: metric_pattern(name, r"\s*=") for name in names}
    for unused in formats[1:]:
        builder.note_left_out(collecting.field("source.filter.metricsFormat"), unused)
    # Katib's first group is the metric's name, and its second the value.
    before, *after = re.split(r"(?<!\\)\((?!\?)[^()]*\)", as_text(formats[0]), maxsplit=1)
    return {name: before + metric_pattern(name, "".join(after)) for name in names}
