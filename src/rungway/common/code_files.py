"""Choosing the files of a folder that are uploaded as the trial's code."""

import contextlib
import os
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from rungway.common import archive, size_limits

_IGNORE_FILES = (".gitignore", ".rungwayignore")
_ALWAYS_IGNORED = (
    *(".git", ".hg", "__pycache__", ".ipynb_checkpoints", ".*_cache", "node_modules"),
    *(".env", ".DS_Store", "*.swp", "*~", "nohup.out", "slurm-[0-9]*.out", ".rungway"),
)

_Rules = list[tuple[Path, GitIgnoreSpec]]


def files_in(
    folder: Path, left_out: Collection[Path], only: Collection[str] | None = None
) -> dict[str, Path]:
    """Return the files to upload, by their names in the archive.

    `only` restricts them to these entries of the folder itself.
    """
    rules = [(folder, GitIgnoreSpec.from_lines(_ALWAYS_IGNORED)), *_inherited_rules(folder)]
    redirects = _redirect_targets()
    files: dict[str, Path] = {}
    for count, path in enumerate(_walk(folder, rules, left_out, (folder,), only), start=1):
        if count > size_limits.CODE_FILES:
            name, most = Counter(name.partition("/")[0] for name in files).most_common(1)[0]
            raise archive.ArchiveError(
                f"{folder} holds over {size_limits.CODE_FILES:,} files, {most:,} of them in "
                f"{name}. "
                "List what is not code in .rungwayignore, and give data through `inputs`"
            )
        status = path.stat()
        if path.is_file() and (status.st_dev, status.st_ino) not in redirects:
            files[path.relative_to(folder).as_posix()] = path
    return files


def _redirect_targets() -> set[tuple[int, int]]:
    """Identify the files that standard output and standard error go to.

    They are left out, so that `rungway run spec.yaml > log` uploads the same code each time.
    """
    targets = set()
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            targets.add((status.st_dev, status.st_ino))
    return targets


def _rules_in(folder: Path) -> _Rules:
    paths = [folder / name for name in _IGNORE_FILES if (folder / name).is_file()]
    texts = [path.read_text("utf-8-sig", errors="surrogateescape") for path in paths]
    return [(folder, GitIgnoreSpec.from_lines(text.splitlines())) for text in texts]


def _inherited_rules(folder: Path) -> _Rules:
    """Return the ignore rules of the folders above, up to the root of the git repository."""
    rules: _Rules = []
    for ancestor in (folder, *folder.parents):
        if ancestor != folder:
            rules = _rules_in(ancestor) + rules
        if (ancestor / ".git").exists():
            # A spec in an ignored folder, such as scratch/, still needs the code beside it.
            return [] if _is_ignored(folder, rules) else rules
    return []


def _is_ignored(path: Path, rules: _Rules) -> bool:
    suffix = "/" if path.is_dir() else ""
    for base, patterns in reversed(rules):
        verdict = patterns.check_file(path.relative_to(base).as_posix() + suffix).include
        if verdict is not None:
            return verdict
    return False


def _walk(
    folder: Path,
    rules: _Rules,
    left_out: Collection[Path],
    above: tuple[Path, ...],
    only: Collection[str] | None = None,
) -> Iterator[Path]:
    """Yield the paths that are not ignored. It follows links, so linked code is uploaded too."""
    rules = rules + _rules_in(folder)
    for path in folder.iterdir() if only is None else map(folder.joinpath, only):
        if not path.exists() or _is_ignored(path, rules) or (real := path.resolve()) in left_out:
            continue
        if not path.is_dir():
            yield path
        elif real not in above and not _is_environment(path):
            yield path
            yield from _walk(path, rules, left_out, (*above, real))


def _is_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
