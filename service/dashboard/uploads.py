"""Turns what a user picks in the browser into an archive of code: files, a folder or an archive."""

import io
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import BaseModel, Field

from rungway.common import archive, size_limits
from rungway.common.code_files import files_in

_TARS = (".tar", ".tar.gz", ".tgz")
_MACOS_FILES = re.compile(r"(^|/)(__MACOSX/|\._)")


class _Listing(BaseModel):
    """The first line of an upload. The files' contents follow it, one after another."""

    spec: str
    files: Annotated[list[tuple[str, int]], Field(min_length=1, max_length=size_limits.CODE_FILES)]


def archive_of(upload: bytes) -> bytes:
    """Return the tar that `rungway run` would make of the uploaded files."""
    body = io.BytesIO(upload)
    listing = _Listing.model_validate_json(body.readline())
    contents = [(name, body.read(max(size, 0))) for name, size in listing.files]
    name, content = contents[0] if len(contents) == 1 else ("", b"")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            if name.lower().endswith(_TARS):
                archive.inspect(content)
                archive.unpack(content, folder)
            else:
                _write(_unzipped(content) if name.lower().endswith(".zip") else contents, folder)
        except (OSError, ValueError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise archive.ArchiveError(f"the code cannot be read: {cause}") from None
        files = files_in(_top_of(folder, listing.spec), ())
        if not (files := {n: path for n, path in files.items() if not _MACOS_FILES.search(n)}):
            raise archive.ArchiveError("the upload holds no file, or only ignored ones")
        return archive.pack(files)


def _unzipped(content: bytes) -> Iterable[tuple[str, bytes]]:
    with zipfile.ZipFile(io.BytesIO(content)) as zipped:
        members = [each for each in zipped.infolist() if not each.is_dir()]
        if sum(each.file_size for each in members) > size_limits.CODE_BYTES:
            raise ValueError(f"it unpacks to over {size_limits.CODE_BYTES // size_limits.MIB} MiB")
        if len(members) > size_limits.CODE_FILES:
            raise ValueError(f"it has over {size_limits.CODE_FILES:,} files")
        yield from ((each.filename.replace("\\", "/"), zipped.read(each)) for each in members)


def _write(files: Iterable[tuple[str, bytes]], folder: Path) -> None:
    for name, content in files:
        if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
            raise ValueError(f"{name!r} lies outside its folder")
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
        if content.startswith(b"#!"):  # A browser does not say which files are programs.
            (folder / path).chmod(0o755)


def _top_of(folder: Path, spec: str) -> Path:
    """Return the one folder that holds all the code, unless the spec refers to it by name."""
    entries = [each for each in folder.iterdir() if not _MACOS_FILES.search(f"{each.name}/")]
    if len(entries) != 1 or not (only := entries[0]).is_dir():
        return folder
    # In `package.train:main` or `scripts/train.py`, it is a part of the path.
    name = re.escape(only.name)
    is_named = re.search(rf"(?<![\w/.-])(\./)?{name}(\.[\w.]+:\w|:\w|/\w)", spec)
    is_inside = (only / only.name).is_dir() or (only / f"{only.name}.py").exists()
    return folder if is_named and not is_inside else only
