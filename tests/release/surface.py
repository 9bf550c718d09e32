"""Lists the public names, arguments, flags, routes and fields of the Rungway on the path.

PYTHONPATH=../release/src python tests/release/surface.py > COMMIT.txt
"""

import importlib
import inspect
import tempfile

import httpx
import typer

from rungway import wire
from rungway.cli.main import app
from rungway.common.settings import read_settings
from rungway.service.server import Server, listen
from rungway.spec.schema import spec_schema

MODULES = ("rungway", "rungway.plugins", "rungway.rl", "rungway.lightning", "rungway.huggingface")


def arguments(name, function):
    yield f"name {name}"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"argument {name} {place} {each.name}"
        elif each.kind == each.KEYWORD_ONLY:
            yield f"argument {name} {each.name}"


def names():
    from rungway.trainers.recipes.models import build_model

    yield from arguments("build_model", build_model)
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            yield f"name {path}"
            if inspect.isfunction(thing):
                yield from arguments(path, thing)
            if not inspect.isclass(thing):
                continue
            if inspect.isfunction(thing.__init__):
                yield from arguments(path, thing.__init__)
            if name == "RungwayCallback":  # Its hooks are called by the framework alone.
                yield from (f"name {path}.{n}" for n in ["checkpoint_for"] if hasattr(thing, n))
                continue
            for member in {*vars(thing), *inspect.get_annotations(thing)}:
                if not member.startswith("_"):
                    found = getattr(thing, member, None)
                    yield f"name {path}.{member}"
                    if inspect.isfunction(found):
                        yield from arguments(f"{path}.{member}", found)
    for name, kind in vars(wire).items():
        if getattr(kind, "__module__", "") == wire.__name__ and hasattr(kind, "__required_keys__"):
            yield from (f"field {name}.{key}" for key in kind.__annotations__)


def flags(command, path):
    yield f"command {path}"
    for parameter in command.params:
        yield from (f"flag {path} {flag}" for flag in parameter.opts if flag.startswith("-"))
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{path} {name}")


def routes():
    with tempfile.TemporaryDirectory() as home:
        settings = read_settings({"RUNGWAY_HOME": home})
        with Server(settings, "token", listen("127.0.0.1", 0)) as server:
            paths = httpx.get(f"{server.url}/openapi.json", trust_env=False).json()["paths"]
    for path, methods in paths.items():
        if not path.startswith(("/api/v1/workers", "/api/v1/dashboard")):
            for method, operation in methods.items():
                route = f"{method.upper()} {path}"
                yield f"route {route}"
                for each in operation.get("parameters", ()):
                    if each["in"] == "query":
                        yield f"query {route} {each['name']}"


def keys():
    schema = spec_schema()
    for name, section in {"Spec": schema, **schema.get("$defs", {})}.items():
        yield from (f"key {name}.{key}" for key in section.get("properties", ()))


def surface():
    return {*names(), *flags(typer.main.get_command(app), "rungway"), *routes(), *keys()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
