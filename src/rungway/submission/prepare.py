"""Preparing a spec for submission: checking it, resolving its paths and packing its code."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rungway.common import archive, size_limits
from rungway.common.code_files import files_in
from rungway.common.settings import read_settings
from rungway.spec.document import read_document
from rungway.spec.errors import Fault, SpecError
from rungway.spec.experiment import Spec, parse_spec
from rungway.spec.recipes import FinetuneRecipe
from rungway.submission.commit import commit_of
from rungway.submission.hints import dropped_variables, unused_parameters
from rungway.submission.types import SpecSource

_FUNCTION_FIELDS = (
    "trial.function",
    "trial.objective",
    *(f"trial.recipe.{key}" for key in ("model", "data", "loss", "collate", "metrics")),
    *(f"trial.recipe.{key}" for key in ("env", "game", "policy")),
)


class Submission(NamedTuple):
    """A checked spec and the archive of its code, ready to send."""

    spec: Spec
    code: bytes | None
    is_pickled: bool = False
    """Whether the code holds pickles. Their bytes vary, so their module's name identifies it."""
    files: Mapping[str, Path] = {}
    commit: str | None = None

    def as_new_code(self) -> dict[str, Any]:
        """Return the arguments of `Client.amend` that make a search run this code."""
        document = self.spec.as_json()
        return {"code": self.spec.code, "trial": document["trial"], "commit": self.commit}

    def warnings(self, is_local: bool) -> list[str]:
        """Return the warnings. `is_local` says that workers inherit this process's environment."""
        inherited = os.environ if is_local else {}
        return [
            *dropped_variables(self.spec, self.files, os.environ, inherited),
            *unused_parameters(self.spec, self.files),
        ]


def read_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        raw = file.read(size_limits.SPEC_BYTES + 1)
    return read_document(raw, is_json=path.suffix.lower() == ".json")


def prepare(
    source: SpecSource,
    function: Callable[..., object] | None = None,
    folder: str | os.PathLike[str] | None = None,
    *,
    is_remote: bool = False,
) -> Submission:
    """Check a spec, make its paths absolute, and pack its code."""
    if callable(source):
        raise TypeError("the spec comes first, and then the function: run(spec, function)")
    path = None if isinstance(source, Mapping) else Path(source)
    given = dict(source) if isinstance(source, Mapping) else read_file(Path(source))
    if path and "space" not in given and given.keys() & {"parameters", "apiVersion", "searcher"}:
        fix = f"convert it with `rungway import {path} > spec.yaml`"
        raise SpecError(Fault("spec", f"has no `space`, and looks like another tool's; {fix}"))
    if function is not None:
        if not callable(function):
            raise TypeError(f"`function` must be a function, not {function!r:.60}")
        given["trial"] = {"function": function}
    functions: dict[str, Callable[..., object]] = {}
    spec = parse_spec(
        read_document(json.dumps(_to_json_types(given, "", functions)).encode(), is_json=True)
    )
    base = Path(folder or (path.parent if path else ".")).expanduser().resolve()
    settings = read_settings()
    document = spec.as_json()
    is_local = not (is_remote or settings.url or settings.ray_address)
    left_out = _locate_inputs(spec, document, base, is_local)
    left_out |= {settings.home.resolve(), Path(settings.storage_url).resolve()}
    left_out |= {path.resolve()} if path else set()
    if functions and spec.code:
        raise SpecError(Fault("code", "cannot be combined with a function object; remove it"))
    if spec.code or (spec.trial.is_built_in and not spec.preparation_steps):
        return Submission(parse_spec(document), None)
    if folder or spec.trial.command or (path and not functions):
        files = files_in(base, left_out)
    else:
        from rungway.submission.modules import own_modules

        files = own_modules(base, _named_modules(spec), left_out)
    code = _pack_with_functions(functions, files, document) if functions else archive.pack(files)
    document["code"] = hashlib.sha256(code).hexdigest()
    return Submission(
        parse_spec(document), code, bool(functions), files, commit_of(base, files.values())
    )


def _to_json_types(value: Any, field: str, functions: dict[str, Callable[..., object]]) -> object:
    """Convert a value to JSON's types. Functions move to `functions`, under their key's name."""
    if field.count(".") > 100 + size_limits.SPEC_DEPTH:
        raise SpecError(Fault("spec", "contains itself, or is nested too deeply"))
    is_input = field.startswith("inputs.")
    if callable(value) and (field == "trial" or (is_input and not field.endswith(".function"))):
        value = {"function": value}
    if isinstance(value, Mapping):
        return {
            k: _to_json_types(v, f"{field}.{k}".lstrip("."), functions) for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return [
            _to_json_types(item, f"{field}.{index}", functions) for index, item in enumerate(value)
        ]
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value) and (is_input or field in _FUNCTION_FIELDS):
        role = f"step{len(functions)}" if is_input else field.rpartition(".")[2]
        functions[role] = value
        return f"sent:{role}"
    if isinstance(value, range) and len(value) <= size_limits.SPEC_VALUES:
        return list(value)
    if hasattr(value, "tolist") and not isinstance(value, type):  # NumPy's numbers and arrays
        return _to_json_types(value.tolist(), field, functions)
    raise SpecError(
        Fault(field, f"is {value!r:.60}, which cannot be stored; use text, numbers and lists")
    )


def _locate_inputs(spec: Spec, document: dict[str, Any], base: Path, is_local: bool) -> set[Path]:
    """Make the paths of the inputs and data absolute in `document`, and return them."""
    found = set()

    def locate(field: str, source: str) -> str:
        if "://" in source:
            return source
        located = base / os.path.expanduser(source)
        if is_local and not located.exists():
            is_function = field.startswith("inputs.") and re.fullmatch(r"[\w.]+:\w+", source)
            fix = f'for a preparation step, write {{function: "{source}"}}'
            fix = fix if is_function else "paths are relative to the spec"
            raise SpecError(Fault(field, f"{located} does not exist; {fix}"))
        found.add(located.resolve())
        return os.path.normpath(located)

    for name, source in spec.inputs.items():
        if isinstance(source, str):
            document["inputs"][name] = locate(f"inputs.{name}", source)
    recipe = spec.trial.recipe
    paths = recipe.paths if recipe else {}
    if isinstance(recipe, FinetuneRecipe) and (base / recipe.model).is_dir():
        paths["model"] = recipe.model  # As in transformers, a folder comes before a hub id.
    for key, path in paths.items():
        if path.partition("/")[0] not in spec.inputs:
            document["trial"]["recipe"][key] = locate(f"trial.recipe.{key}", path)
    return found


def _named_modules(spec: Spec) -> set[str]:
    """Return the top-level modules that the trial names as `module:function`."""
    trial = spec.trial
    references = (
        trial.recipe.functions if trial.recipe else [trial.function or trial.objective or ""]
    )
    references = [*references, *(step.function for step in spec.preparation_steps.values())]
    return {each.partition(":")[0].partition(".")[0] for each in references if ":" in each}


def _pack_with_functions(
    functions: dict[str, Callable[..., object]], files: dict[str, Path], document: dict[str, Any]
) -> bytes:
    """Pack the files with the pickled functions, and point `document` at their module."""
    from rungway.submission.functions import write_module

    with tempfile.TemporaryDirectory() as scratch:
        module = write_module(functions, Path(scratch), salt=archive.pack(files))
        steps = (each for each in document["inputs"].values() if isinstance(each, dict))
        sent = {f"sent:{role}": f"{module}:{role}" for role in functions}
        for block in (document["trial"].get("recipe", document["trial"]), *steps):
            block |= {k: sent[v] for k, v in block.items() if isinstance(v, str) and v in sent}
        return archive.pack(files | {path.name: path for path in Path(scratch).iterdir()})
