"""Archives of a user's code: tar files that hold only plain files inside their own folder."""

import io
import shutil
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO

from rungway.common import size_limits


class ArchiveError(ValueError):
    pass


def pack(files: Mapping[str, Path]) -> bytes:
    """Pack files into a tar. Equal files give equal bytes, so the digest identifies the code."""
    sizes = {name: path.stat().st_size for name, path in files.items()}
    if sum(sizes.values()) > size_limits.CODE_BYTES:
        largest = sorted(sizes, key=lambda name: -sizes[name])[:5]
        listing = ", ".join(f"{name} ({sizes[name] / size_limits.MIB:.1f} MiB)" for name in largest)
        raise ArchiveError(
            f"the code is over {size_limits.CODE_BYTES // size_limits.MIB} MiB; its largest "
            f"files are {listing}. "
            "List them in .rungwayignore, and give data through `inputs`"
        )
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, path in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size = sizes[name]
            member.mode = 0o755 if path.stat().st_mode & 0o100 else 0o644
            with path.open("rb") as content:
                archive.addfile(member, content)
    return buffer.getvalue()


def inspect(content: bytes) -> int:
    """Check an archive and count its files. Raises ArchiveError if it is unsafe or too large."""
    try:
        with tarfile.open(fileobj=_inflate(content), mode="r:") as archive:
            files = size = 0
            for count, member in enumerate(_members(archive), start=1):
                files += member.isfile()
                size += member.size
                if size > size_limits.CODE_BYTES:
                    raise _too_large()
                if count > size_limits.CODE_FILES:
                    raise ArchiveError(f"the code has more than {size_limits.CODE_FILES:,} entries")
            return files
    except (tarfile.TarError, zlib.error) as error:
        raise ArchiveError(f"the code is not a whole .tar or .tar.gz archive: {error}") from None


def unpack(content: bytes, folder: Path) -> None:
    extract(_inflate(content), folder)


def read(content: bytes, suffixes: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each file that has one of these suffixes."""
    with tarfile.open(fileobj=_inflate(content), mode="r:") as archive:
        for member in _members(archive):
            if member.name.endswith(suffixes) and (file := archive.extractfile(member)):
                yield PurePosixPath(member.name).as_posix(), file.read()


def extract(file: IO[bytes], folder: Path) -> None:
    """Extract an uncompressed tar of any size, such as a checkpoint's, as it is read."""
    with tarfile.open(fileobj=file, mode="r|", bufsize=64 * size_limits.KIB) as archive:
        for member in _members(archive):
            target = folder / member.name
            (target if member.isdir() else target.parent).mkdir(parents=True, exist_ok=True)
            if source := archive.extractfile(member):
                with target.open("wb") as written:
                    shutil.copyfileobj(source, written)
                target.chmod(0o755 if member.mode & 0o100 else 0o644)


def _inflate(content: bytes) -> io.BytesIO:
    # Inflating here, with a cap, also bounds the headers that tarfile would read into memory.
    if content.startswith(b"\x1f\x8b"):
        inflater = zlib.decompressobj(wbits=31)
        content = inflater.decompress(content, size_limits.ARCHIVE_BYTES)
        if inflater.unconsumed_tail:
            raise _too_large()
        if not inflater.eof:
            raise zlib.error("it is cut short")
    return io.BytesIO(content)


def _too_large() -> ArchiveError:
    return ArchiveError(
        f"the code unpacks to more than {size_limits.CODE_BYTES // size_limits.MIB} MiB"
    )


def _members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    for member in archive:
        path = PurePosixPath(member.name)
        if path.is_absolute() or ".." in path.parts:
            raise ArchiveError(f"{member.name!r} would be written outside the archive's folder")
        if not (member.isfile() or member.isdir()):
            raise ArchiveError(f"{member.name!r} is a link or a device; pack with `tar -h`")
        yield member
