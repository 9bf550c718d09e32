"""Saying in one line why a trial failed."""

import os
import re

from rungway.trainers.common.errors import LoadError
from rungway.trainers.common.terminal import without_colours

_FRAME = re.compile(r'\s*File ".*", line \d+')
_GUTTER = re.compile(r"^\[rank\d+\]: ")  # Under torch.distributed, each line of a traceback has it.
_LAUNCHERS = re.compile(r"ChildFailedError|CalledProcessError")
_COMPLAINT = re.compile(r"\b(error|fatal|panic|panicked)\b|\wError\b|\wException\b", re.I)
_MISSING = re.compile(
    r"can't open file '(.+?)'|No such file or directory: ['\"]?([^'\"]+)"
    r"|(\S+): No such file or directory|FileNotFoundError: (\S+) not found"
    r"|FileNotFoundError: .*?['\"](.+?)['\"]"
)
_ONCE_A_PROCESS = re.compile(
    r"already (been )?(set|init|regist|defin|start|creat|active|instant)|twice|closed file"
    r"|cannot set number of interop|only be (called|set|initialized) once|duplicate",
    re.I,
)


def reason_for(error: BaseException) -> str:
    """Return the error's type and the first line of its message."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    usage = _usage_error(error)
    is_bare_exit = isinstance(error, SystemExit) and isinstance(error.code, int) and not usage
    if is_bare_exit and error.__context__:  # Hydra and Click print an error, and then exit.
        return reason_for(error.__context__)
    message = without_colours(usage or str(error))
    if isinstance(error, LoadError):
        return _opening(message.splitlines())
    if inner := _last_exception(message.splitlines()):  # as from a data loader's process
        return inner
    return f"{type(error).__name__}: {_opening(message.splitlines())}".removesuffix(": ")


def reason_in(output: str) -> str:
    """Return the line of a failed program's output that best explains the failure."""
    lines = [_GUTTER.sub("", line) for line in without_colours(output).splitlines() if line.strip()]
    complaints = [line for line in lines[-10:] if _COMPLAINT.search(line)]
    return (_last_exception(lines) or (complaints or lines or [""])[-1]).strip()[:300]


def _opening(lines: list[str]) -> str:
    """Return the first line, and the next too if the first ends in a colon."""
    first, second, *_ = [*filter(None, map(str.strip, lines)), "", ""]
    return f"{first} {second}".strip() if first.endswith(":") else first


def _last_exception(lines: list[str]) -> str | None:
    found, is_in_traceback = [], False
    for at, line in enumerate(lines):
        if _FRAME.match(line):
            is_in_traceback = True
        elif is_in_traceback and line[:1].strip():
            found.append(_opening(lines[at : at + 2]))
            is_in_traceback = False
    own = [line for line in found if not _LAUNCHERS.search(line)]
    return (own or found)[-1] if found else None


def _usage_error(error: BaseException) -> str | None:
    """Return argparse's message, which it only prints before it exits with a bare code."""
    frames = error.__traceback__ if isinstance(error, SystemExit) else None
    while frames:
        frame, frames = frames.tb_frame, frames.tb_next
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("argparse", "error"):
            return f"{frame.f_locals['message']} (a function has no command line; use trial.params)"
    return None


def with_advice(reason: str, working_folder: str, is_resumed: bool) -> str:
    """Add advice on providing a file, if the trial missed one in its working folder."""
    match = _MISSING.search(reason)
    if match is None:
        return reason
    path = os.path.realpath(os.path.join(working_folder, next(filter(None, match.groups()))))
    name = os.path.relpath(path, os.path.realpath(working_folder))
    is_outside = name.startswith("..") and os.path.isabs(next(filter(None, match.groups())))
    if is_outside or os.path.exists(path):
        return reason
    if is_resumed:
        return f"{reason}. If the trial wrote {name} before its pause, list it under `outputs`"
    return (
        f"{reason}. {name} is not among the uploaded files, which leave out what .gitignore "
        "matches; give data through `inputs`"
    )


def needs_new_process(reason: str) -> bool:
    """Whether the reason suggests a set-up that can run only once in a process."""
    return bool(_ONCE_A_PROCESS.search(reason))
