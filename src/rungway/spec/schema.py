"""The spec's JSON Schema, for editors. It covers the structure; `rungway plan` checks the rest."""

from typing import Any

from rungway.spec.experiment import Spec
from rungway.spec.methods import SAMPLERS
from rungway.spec.recipes import DATA_PARAMETERS, LOSSES, MODEL_PARAMETERS

_Schema = dict[str, Any]

# pydantic leaves these under its own names when a validator stands before them.
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
_ONE_OR_MORE = (
    "try_first",
    "forbid",
    "warm_start",
    "mutate",
    "augment",
    "measure",
    "apply",
    "adaptive",
    "trackers",
    *("params", "ignore", "categorical"),
)
_BARE_SCHEDULERS = ("asha", "full", "hyperband", "bohb")
_DESCRIPTIONS = {
    "name": "a label, which commands accept in place of an id",
    "mode": "whether the lowest or the highest value of the metric wins",
    "objectives": "in place of metric and mode: several metrics, each with min or max",
    "constraints": "bounds on metrics; a trial outside them is left off the leaderboard",
    "tolerance": "how much of the first objective may be given up for the second, such as 1%",
    "measure": "further metrics for Rungway to measure and store at every step, such as cost",
    "apply": "parameters that set what a trial runs on, such as threads or ranks",
    "limits": "when the search ends; it needs trials, steps, time or cost",
    "scheduler": "how far each trial trains",
    "sampler": "which parameters are tried",
    "adaptive": "what may adapt to the results; by default, whatever you have not chosen",
    "resources": "the ranks of each trial, and the CPUs and GPUs of each rank",
    "parallel": "how the model is split over its ranks",
    "pack": "the most trials of a recipe that one worker trains at once; auto finds the fastest",
    "priority": "an experiment with a higher priority preempts those with lower ones",
    "weight": "its share of the workers among equal priorities",
    "seed": "fixes the sampler's draws, each trial's seed and the data seed",
    "env": "environment variables for the trial",
    "secrets": "names of variables that are passed on from the workers, and never stored",
    "inputs": "paths, URLs or preparation steps, by their names in the trial's folder",
    "keep_best": "also keep each trial's checkpoint from its best step",
    "try_first": "parameter sets, whole or partial, that run before any sampled one",
    "forbid": "tests of parameters that rule a configuration out",
    "duplicates": "let a configuration run again, once no untried one is left",
    "repeats": "run each configuration with this many seeds, and rank the mean",
    "finals": "how many full trainings of the limits go to repeating the best under new seeds",
    "warm_start": "ids or names of earlier experiments whose results inform the sampler",
    "trackers": "where to mirror the search live: tensorboard, mlflow or wandb",
    "extended_from": "the earlier values of max_steps; extend fills it in",
    "code": "the id of an uploaded archive; run and submit fill it in",
}


def spec_schema() -> _Schema:
    schema: _Schema = _standard(Spec.model_json_schema())
    top, blocks = schema["properties"], schema["$defs"]
    _allow_shorthands(top, blocks)
    league = {"type": "object", "properties": {"name": {"const": "league"}}, "required": ["name"]}
    is_rated = {"properties": {"scheduler": league}, "required": ["scheduler"]}
    is_objective, is_sweep = (
        {"properties": {"trial": {"type": "object", "required": [key]}}}
        for key in ("objective", "wandb")
    )
    schema["required"] = ["trial"]
    schema["allOf"] = [
        {"anyOf": [{"required": ["metric"]}, {"required": ["objectives"]}, is_rated, is_objective]},
        {"anyOf": [{"required": ["space"]}, is_objective]},
        {"anyOf": [{"required": ["max_steps"]}, is_objective, is_sweep]},
    ]
    blocks["SamplerSpec"]["properties"]["name"]["examples"] = list(SAMPLERS)
    for key, names in [("model", MODEL_PARAMETERS), ("data", DATA_PARAMETERS), ("loss", LOSSES)]:
        blocks["Recipe"]["properties"][key]["examples"] = list(names)
    for block in (schema, *blocks.values()):
        for key, field in block["properties"].items():
            if key in _ONE_OR_MORE:
                _allow(field, field.get("anyOf", [field])[0]["items"])
            if key not in block.get("required", ()):
                _allow(field, {"type": "null"})
    for key, meaning in _DESCRIPTIONS.items():
        top[key]["description"] = meaning
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Rungway spec"}
    return head | {"properties": top} | schema


def _allow_shorthands(top: _Schema, blocks: _Schema) -> None:
    _allow(top["scheduler"], {"type": "string", "examples": list(_BARE_SCHEDULERS)})
    _allow(top["trial"], {"const": "external"})
    _allow(top["sampler"], {"type": "string", "examples": list(SAMPLERS)})
    for name in ("FloatParameter", "IntParameter", "ChoiceParameter"):
        blocks[name]["properties"]["when"]["additionalProperties"] = True
    command = blocks["TrialSpec"]["properties"]["command"]["anyOf"][0]["items"]
    for text in (
        top["name"],
        blocks["Resources"]["properties"]["affinity"]["anyOf"][0],
        top["env"]["additionalProperties"],
        top["warm_start"]["items"],
        command,
    ):
        text["type"] = ["string", "number", "boolean"]


def _allow(field: _Schema, alternative: _Schema) -> None:
    """Let a field accept one more form."""
    if "anyOf" not in field:
        shape = {
            key: field.pop(key) for key in list(field) if key not in ("description", "default")
        }
        field["anyOf"] = [shape]
    if alternative not in field["anyOf"]:
        field["anyOf"].append(alternative)


def _standard(node: Any) -> Any:
    """Rewrite pydantic's schema in standard keywords, without titles and technical bounds."""
    if isinstance(node, list):
        return list(map(_standard, node))
    if not isinstance(node, dict):
        return node
    # A plugin's block also fits the built-in ones, so the choices are not exclusive.
    kept = {
        "anyOf" if key == "oneOf" else key: _standard(value)
        for key, value in node.items()
        if key != "title" and key not in _BOUNDS
    }
    kept |= {standard: node[own] for own, standard in _BOUNDS.items() if own in node}
    return {key: value for key, value in kept.items() if value not in (2**53, -(2**53))}
