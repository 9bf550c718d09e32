import io
import tarfile

import pytest

from rungway.common import archive, size_limits
from rungway.common.archive import ArchiveError
from rungway.common.code_files import files_in


def pack_code(folder, left_out):
    return archive.pack(files_in(folder, left_out))


def packed(root, files, folder=".", left_out=()):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    content = pack_code(root / folder, {root / name for name in left_out})
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return {name for name in archive.getnames() if not name.endswith("ignore")}


def test_ignore_files_work_as_in_git(tmp_path):
    files = dict.fromkeys(
        ["a.py", "a.log", "keep.log", "runs/x", "lib/b.py", "lib/c.tmp", "c.tmp", "big.bin"], ""
    )
    files |= {
        ".gitignore": "\ufeff*.log\r\nruns/\r\n",
        ".rungwayignore": "!keep.log\n*.bin",
        "lib/.gitignore": "*.tmp",
    }
    assert packed(tmp_path, files) == {"a.py", "keep.log", "lib/b.py", "c.tmp"}


def test_the_repositorys_rules_apply_unless_they_ignore_the_spec_itself(tmp_path):
    files = {".git/HEAD": "", ".gitignore": "*.pt\nscratch/", "job/a.py": "", "job/w.pt": ""}
    assert packed(tmp_path, files | {"scratch/b.py": ""}, "job") == {"a.py"}
    assert packed(tmp_path, {}, "scratch") == {"b.py"}


def test_environments_secrets_and_inputs_stay_behind(tmp_path):
    names = ["a.py", ".env", "env/pyvenv.cfg", "env/lib/x.py", "__pycache__/a.pyc", "data/rows"]
    assert packed(tmp_path, dict.fromkeys(names, ""), left_out=["data"]) == {"a.py"}


def test_links_are_followed_but_not_in_circles(tmp_path):
    (tmp_path / "job").mkdir()
    for name, target in {"lib": "../lib", "loop": ".", "broken": "nowhere"}.items():
        (tmp_path / "job" / name).symlink_to(target)
    assert packed(tmp_path, {"lib/shared.py": ""}, "job") == {"lib/shared.py"}


def test_too_much_code_names_its_largest_files(tmp_path):
    with (tmp_path / "weights.bin").open("wb") as file:
        file.truncate(size_limits.CODE_BYTES + 1)
    with pytest.raises(ArchiveError, match=r"largest files are weights.bin \(100.0 MiB\)"):
        pack_code(tmp_path, ())
