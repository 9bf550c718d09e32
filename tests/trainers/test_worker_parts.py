import functools
import http.server
import os
import threading

import pytest

from rungway.common import archive, size_limits
from rungway.trainers.common.errors import LoadError
from rungway.trainers.process.environment import Redactor
from rungway.trainers.process.output import Output
from rungway.trainers.process.workspace import Workspace


@pytest.fixture(autouse=True)
def keep_the_working_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def test_each_job_finds_the_workspace_as_new_and_inputs_are_never_touched(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows").write_text("rows")
    (tmp_path / "config").write_text("one")
    code = archive.pack({"config": tmp_path / "config"})
    workspace = Workspace(tmp_path, code, {"data": str(tmp_path / "data")})
    folder = workspace.folder
    (folder / "out").mkdir()
    (folder / "out/left").write_text("")
    workspace.reset()
    assert sorted(os.listdir()) == ["config", "data"]
    (folder / "config").write_text("other")
    workspace.reset()
    assert (folder / "config").read_text() + (folder / "data/rows").read_text() == "onerows"


def test_inputs_come_from_urls(tmp_path):
    (tmp_path / "rows.csv").write_text("1,2")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            inputs = {"web": f"{url}/rows.csv", "fsspec": f"local://{tmp_path}/rows.csv"}
            folder = Workspace(tmp_path, None, inputs).folder
            assert (folder / "web").read_text() == (folder / "fsspec").read_text() == "1,2"
            with pytest.raises(LoadError, match=r"inputs\.web: cannot fetch .* 404"):
                Workspace(tmp_path, None, {"web": f"{url}/missing"})
        finally:
            server.shutdown()


def test_a_secret_or_a_letter_that_is_split_between_reads_is_whole(tmp_path):
    with (tmp_path / "output").open("a+b", buffering=0) as file:
        output = Output(file.fileno(), Redactor(["KEY"], {"KEY": "hunter2"}))
        taken = ""
        for byte in "the key is hunter2, café\n".encode():
            file.write(bytes([byte]))
            taken += output.take(final=False)
    assert taken == "the key is [KEY], café\n"


def test_a_flood_of_output_fills_neither_a_call_nor_the_disk(tmp_path):
    with (tmp_path / "output").open("a+b", buffering=0) as file:
        output = Output(file.fileno(), Redactor([], {}))
        file.write(b"x" * 20 * size_limits.MIB + b"end")
        taken = output.take(final=False)
    assert "dropped" in taken and taken.endswith("end") and len(taken) < size_limits.OUTPUT_BYTES
    assert (tmp_path / "output").stat().st_size == 0
