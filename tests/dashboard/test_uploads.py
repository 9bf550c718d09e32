"""However code is picked in the form, the workers get the same files."""

import io
import json
import tarfile
import zipfile

import pytest

from rungway.common.archive import ArchiveError
from rungway.service.dashboard.uploads import archive_of

FILES = {"train.py": b"import lib", "lib/__init__.py": b"", ".gitignore": b"*.log", "a.log": b"x"}
KEPT = {"train.py", "lib/__init__.py", ".gitignore"}


def within(folder):
    return {f"{folder}{name}": content for name, content in FILES.items()}


def tarred(files):
    with tarfile.open(fileobj=(made := io.BytesIO()), mode="w:gz") as tar:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return {"code.tar.gz": made.getvalue()}


def zipped(files):
    with zipfile.ZipFile(made := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return {"Code.ZIP": made.getvalue()}


def stored(files, spec="trial: {function: train:main}"):
    listing = json.dumps({"spec": spec, "files": [(n, len(each)) for n, each in files.items()]})
    made = archive_of(b"".join([listing.encode(), b"\n", *files.values()]))
    with tarfile.open(fileobj=io.BytesIO(made)) as tar:
        return set(tar.getnames())


@pytest.mark.parametrize("pack", [dict, tarred, zipped])
@pytest.mark.parametrize("folder", ["", "./", "my project/"])
def test_files_folders_and_archives_are_the_same_code(pack, folder):
    assert stored(pack(within(folder))) == KEPT


def test_a_single_file_a_package_and_a_zip_of_macos_or_windows():
    assert stored({"train.py": b""}) == {"train.py"}
    assert "pkg/train.py" in stored(within("pkg/"), "trial: {function: pkg.train:main}")
    assert stored(zipped(within("project/") | {"__MACOSX/project/._train.py": b""})) == KEPT
    assert stored(zipped({n.replace("/", "\\"): c for n, c in within("project/").items()})) == KEPT


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"code.zip": b"text"}, "not a zip file"),
        (zipped({"../train.py": b""}), "lies outside"),
        (zipped({}), "holds no file"),
    ],
)
def test_what_cannot_be_used_is_refused_with_its_cause(files, cause):
    with pytest.raises(ArchiveError, match=cause):
        stored(files)
