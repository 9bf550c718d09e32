"""Finds the git commit that uploaded files come from."""

import subprocess
from collections.abc import Iterable
from pathlib import Path


def commit_of(folder: Path, files: Iterable[Path]) -> str | None:
    """Return the folder's commit, ending in `-dirty` if an uploaded file differs from it.

    Without git, a repository or a commit, return None.
    """

    def git(*arguments: str) -> str:
        # A repository's own configuration could name a program to run as its monitor.
        command = ["git", "-c", "core.fsmonitor=", "--no-optional-locks", *arguments]
        return subprocess.check_output(
            command, cwd=folder, errors="surrogateescape", timeout=10, stderr=subprocess.DEVNULL
        )

    try:
        commit = git("rev-parse", "HEAD").strip()
        tracked = set(git("ls-files", "-z").split("\0"))
        changed = set(git("diff", "HEAD", "--name-only", "--relative", "-z").split("\0"))
    except (OSError, subprocess.SubprocessError):
        return None
    names = {path.relative_to(folder).as_posix() for path in files if path.is_relative_to(folder)}
    return commit if names <= tracked - changed else f"{commit}-dirty"
