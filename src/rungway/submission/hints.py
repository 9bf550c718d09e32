"""Warnings about a spec that need the user's shell and files, and so are made at submission."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from rungway.common import size_limits
from rungway.common.templates import placeholders
from rungway.common.variables import TRACKER_PREFIXES, is_credential, is_inherited
from rungway.spec.experiment import Spec
from rungway.spec.space import Parameter

_LARGEST_SOURCE = size_limits.MIB
_READ = re.compile(
    r"""(?:environ(?:\.get\(|\[)|getenv\()\s*['"](\w+)|\$\{?(?:oc\.)?(?:env:)?([A-Z]\w+)"""
)
_SET_ANYWAY = ("RUNGWAY_", "PWD", "OLDPWD", "SHLVL", "HOSTNAME", "TERM", "OMP_NUM_THREADS")
_SOURCES = (".py", ".sh", ".yaml", ".yml")


def _texts(files: Iterable[Path]) -> Iterator[str]:
    for path in files:
        if path.stat().st_size <= _LARGEST_SOURCE:
            yield path.read_text(errors="replace")


def dropped_variables(
    spec: Spec, files: Mapping[str, Path], env: Mapping[str, str], inherited: Mapping[str, str]
) -> Iterator[str]:
    """Warn of shell variables that the code or a tracker reads, but that trials do not get.

    `inherited` is what is known of the environment that the workers were started in.
    """
    if spec.trial.is_built_in and not spec.preparation_steps:
        return
    sources = _texts(path for name, path in files.items() if name.endswith(_SOURCES))
    read = {"".join(names) for text in sources for names in _READ.findall(text)}
    wanted = {name for name in env if name in read or name.startswith(TRACKER_PREFIXES)}
    passed = {
        name
        for name in filter(is_inherited, wanted)
        if inherited.get(name) == env[name] or not name.startswith(TRACKER_PREFIXES)
    }
    named = {*spec.env, *spec.secrets}
    dropped = sorted(name for name in wanted - passed - named if not name.startswith(_SET_ANYWAY))
    secrets = [name for name in dropped if is_credential(name)]
    for names, key in (([n for n in dropped if n not in secrets], "env"), (secrets, "secrets")):
        if names:
            listed = ", ".join(names)
            yield f"trials may not get this shell's {listed}; add that to the spec's `{key}`"


def unused_parameters(spec: Spec, files: Mapping[str, Path]) -> Iterator[str]:
    """Warn of parameters that a command is not given, unless its code reads RUNGWAY_PARAMS."""
    command = spec.trial.command or []
    given = {each.name for argument in command for each in placeholders(argument)}
    conditions = {name for each in spec.parameters.values() for name in each.when or ()}
    unused = [
        name
        for name, entry in spec.space.items()
        if isinstance(entry, Parameter)
        and entry.size != 1
        and name not in {*given, *conditions, *spec.apply, *spec.preparation_parameters}
    ]
    texts = (
        (*command, *_texts(files.values())) if command and unused and not spec.trial.wandb else None
    )
    if texts and not any("RUNGWAY_PARAMS" in text for text in texts):
        yield (
            f"the command is not given {', '.join(unused)}, and no uploaded file reads "
            f'RUNGWAY_PARAMS; add an argument such as "--{unused[0]}={{{unused[0]}}}"'
        )
