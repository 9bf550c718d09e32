"""A Katib Experiment."""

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
    draft = SpecBuilder("a Katib Experiment")
    experiment.take("apiVersion")
    experiment.word("kind", {"Experiment": None})
    if name := experiment.block("metadata").text("name", ""):
        draft.spec["name"] = name
    spec = experiment.block("spec")
    objective = spec.block("objective")
    draft.spec["metric"] = objective.text("objectiveMetricName")
    draft.spec["mode"] = objective.word("type", {"minimize": "min", "maximize": "max"})
    draft.change(objective.path, "trials rank by their last value; `by=best` is Katib's default")
    for parameter in spec.blocks("parameters"):
        draft.add(parameter, parameter.text("name"), _entry(draft, parameter))
    fixed = _algorithm(draft, spec)
    draft.limit("concurrent", spec, "parallelTrialCount")
    draft.limit("failures", spec, "maxFailedTrialCount")
    if "failures" in draft.limits:
        draft.change(spec.field("maxFailedTrialCount"), "counts failures in a row")
    _trial(draft, spec, fixed)
    return draft


def _entry(draft: SpecBuilder, parameter: ConfigReader) -> object:
    kinds = {"double": "float", "int": "int", "discrete": "number", "categorical": "word"}
    kind, space = parameter.word("parameterType", kinds), parameter.block("feasibleSpace")
    if kind in ("number", "word"):
        values = space.items("list")
        numbers = [as_number(value) for value in values]
        are_numbers = kind == "number" and None not in numbers
        return ranges.listed(draft, space.path, numbers if are_numbers else values)
    shapes = ("unknown", "uniform", "logUniform", "normal", "logNormal")
    shape = space.word("distribution", {name: name.lower() for name in shapes}, "uniform")
    if shape.endswith("normal"):
        draft.change(space.field("distribution"), "is drawn evenly between its bounds")
    entry = ranges.span(space.number("min"), space.number("max"), kind, shape.startswith("log"))
    if "step" in space and "log" not in entry:
        entry["step"] = space.positive("step")
    return entry


def _settings(block: ConfigReader) -> ConfigReader:
    pairs = {pair.text("name"): pair.take("value") for pair in block.blocks("algorithmSettings")}
    return block.adopt("algorithmSettings", pairs)


def _algorithm(draft: SpecBuilder, spec: ConfigReader) -> dict[str, str]:
    """Returns the values of what Katib treats as parameters, and a spec does not."""
    algorithm = spec.block("algorithm")
    settings = _settings(algorithm)
    draft.spec |= {"sampler": algorithm.word("algorithmName", _SAMPLERS), "scheduler": "full"}
    if draft.spec["sampler"] == "auto":
        draft.change(algorithm.path, "is Rungway's default sampler, which learns; `gp` is nearest")
    if "random_state" in settings:
        draft.spec["seed"] = settings.number("random_state")
    if algorithm.peek("algorithmName") == "pbt":
        _population(draft, settings)
        return {}
    draft.limit("trials", spec, "maxTrialCount")
    if algorithm.peek("algorithmName") == "hyperband":
        draft.halve("hyperband", settings, "eta", 3)
        budget = settings.text("resource_name")
        most = draft.spec["max_steps"] = round(settings.positive("r_l"))
        draft.space.pop(budget, None)
        draft.change(budget, f"is the budget, so it is max_steps; print the metric {most} times")
        return {budget: str(most)}
    if list(stopping := spec.block("earlyStopping")):
        name = stopping.word("algorithmName", {"medianstop": "asha"})
        first = _settings(stopping).positive("start_step", 4)
        draft.spec["scheduler"] = {"name": name, "eta": 2, "min_steps": first}
        draft.change(stopping.path, "is ASHA, which stops the worse half at each rung")
    return {}


def _population(draft: SpecBuilder, settings: ConfigReader) -> None:
    scheduler = draft.spec["scheduler"] = {
        "name": "pbt",
        "population": settings.number("n_population"),
        "interval": 1,
        "mutate": list(draft.space),
        "truncation": settings.number("truncation_threshold", 0.2),
    }
    if "resample_probability" in settings:
        scheduler["resampling"] = settings.number("resample_probability")
    draft.ask("scheduler", "set `interval`, and keep in `mutate` what may change in mid-training")


def _containers(block: ConfigReader) -> Iterator[ConfigReader]:
    """Each kind of job keeps them at another depth."""
    for key in block:
        if key == "containers":
            yield from block.blocks(key)
        elif _has_containers(block.peek(key)):
            yield from _containers(block.block(key))


def _has_containers(value: object) -> bool:
    return isinstance(value, dict) and (
        "containers" in value or any(map(_has_containers, value.values()))
    )


def _trial(draft: SpecBuilder, spec: ConfigReader, fixed: dict[str, str]) -> None:
    template = spec.block("trialTemplate")
    primary = template.text("primaryContainerName", "")
    containers = _containers(template.block("trialSpec"))
    container = next((each for each in containers if each.peek("name") == primary), None)
    if container is None or "command" not in container:
        return
    container.take("name")
    known = fixed | {name: f"{{{name}}}" for name in draft.space}
    references = {p.text("name"): p.text("reference") for p in template.blocks("trialParameters")}

    def fill(part: object) -> str:
        text = _REFERENCE.sub(
            lambda match: known.get(references.get(match[1], ""), match[0]), escape(as_text(part))
        )
        if _REFERENCE.search(text):
            draft.ask("trial.command", f"nothing fills in {text}; write its value")
        return text

    command = [fill(part) for part in container.items("command") + container.items("args", [])]
    command[:0] = _environment(draft, container, fill)
    draft.spec["trial"] = {"command": command, "metrics": _patterns(draft, spec)}
    draft.ask("trial.command", "runs in the spec's folder, not in an image; check its paths")
    _resources(draft, container.block("resources"))


def _environment(
    draft: SpecBuilder, container: ConfigReader, fill: Callable[[str], str]
) -> list[str]:
    """Returns the start of a command that sets those variables which hold a parameter."""
    varying = []
    for variable in container.blocks("env"):
        name, value = variable.text("name"), variable.text("value", "")
        if "valueFrom" in variable:
            draft.spec.setdefault("secrets", []).append(name)
            draft.ask("secrets", f"set {name} in the workers' environment")
        elif _REFERENCE.search(value):
            varying.append(f"{name}={fill(value)}")
        else:
            draft.spec.setdefault("env", {})[name] = value
    return ["env", *varying] if varying else []


def _resources(draft: SpecBuilder, resources: ConfigReader) -> None:
    wanted = {}
    for block in (resources.block("requests"), resources.block("limits")):
        if "nvidia.com/gpu" in block:
            wanted["gpus"] = block.number("nvidia.com/gpu")
        if "cpu" in block and "cpus" not in wanted:
            thousandths = re.fullmatch(r"(\d+)m", block.text("cpu"))
            wanted["cpus"] = int(thousandths[1]) / 1000 if thousandths else block.number("cpu")
    if wanted:
        draft.spec["resources"] = wanted


def _patterns(draft: SpecBuilder, spec: ConfigReader) -> dict[str, str]:
    others = spec.block("objective").items("additionalMetricNames", [])
    names = [draft.spec["metric"], *map(as_text, others)]
    collecting = spec.block("metricsCollectorSpec")
    if (kind := collecting.block("collector").text("kind", "StdOut")) != "StdOut":
        draft.ask("trial.metrics", f"only printed metrics are read, and the collector is {kind}")
    formats = collecting.block("source").block("filter").items("metricsFormat", [])
    if not formats:
        return {name: metric_pattern(name, r"\s*=") for name in names}
    for unused in formats[1:]:
        draft.leave_out(collecting.field("source.filter.metricsFormat"), unused)
    # Katib's first group is the metric's name, and its second the value.
    before, *after = re.split(r"(?<!\\)\((?!\?)[^()]*\)", as_text(formats[0]), maxsplit=1)
    return {name: before + metric_pattern(name, "".join(after)) for name in names}
