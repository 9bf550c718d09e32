import gzip
import io
import os
import tarfile

import pytest

from rungway.common import archive, size_limits


def tar(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as made:
        for name, kind in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, "elsewhere"
            made.addfile(member)
    return buffer.getvalue()


def test_packing_is_repeatable_and_keeps_the_execute_bit(tmp_path):
    script = tmp_path / "run.sh"
    script.write_text("echo")
    script.chmod(0o700)
    packed = archive.pack({"bin/run.sh": script})
    os.utime(script, (1, 1))
    assert archive.pack({"bin/run.sh": script}) == packed
    archive.unpack(gzip.compress(packed), tmp_path / "out")
    assert (tmp_path / "out/bin/run.sh").read_text() == "echo"
    assert os.access(tmp_path / "out/bin/run.sh", os.X_OK)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([("../escape", tarfile.REGTYPE)], "outside"),
        ([("a/../../escape", tarfile.REGTYPE)], "outside"),
        ([("/escape", tarfile.REGTYPE)], "outside"),
        ([("link", tarfile.SYMTYPE)], "a link"),
        ([("link", tarfile.LNKTYPE)], "a link"),
        ([("pipe", tarfile.FIFOTYPE)], "a device"),
        (
            [(f"f{n}", tarfile.REGTYPE) for n in range(size_limits.CODE_FILES + 1)],
            "more than 10,000",
        ),
    ],
)
def test_unsafe_archives_are_refused(members, cause):
    with pytest.raises(archive.ArchiveError, match=cause):
        archive.inspect(tar(*members))


def test_unpacking_checks_again(tmp_path):
    with pytest.raises(archive.ArchiveError):
        archive.unpack(tar(("../escape", tarfile.REGTYPE)), tmp_path / "in")
    assert not (tmp_path / "escape").exists()


def test_a_small_archive_cannot_unpack_to_a_large_one():
    with pytest.raises(archive.ArchiveError, match="unpacks to more"):
        archive.inspect(gzip.compress(bytes(size_limits.ARCHIVE_BYTES + size_limits.MIB), 1))


@pytest.mark.parametrize(
    "content",
    [b"", b"PK\3\4zip", gzip.compress(tar(("a", b"0")))[:-20]],
    ids=["empty", "zip", "cut"],
)
def test_other_bytes_are_refused(content):
    with pytest.raises(archive.ArchiveError, match="not a whole"):
        archive.inspect(content)
