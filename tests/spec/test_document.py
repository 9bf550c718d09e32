import json

import pytest

from rungway.common import size_limits
from rungway.spec.document import read_document
from rungway.spec.errors import SpecError


def test_reads_yaml_1_2():
    text = b"lr: 1e-3\nflag: no\nname: 2024-05-01\nat: 1:30\n"
    assert read_document(text) == {"lr": 0.001, "flag": "no", "name": "2024-05-01", "at": "1:30"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("is_json", [False, True])
def test_reads_files_as_windows_saves_them(encoding, is_json):
    text = '{\r\n\t"name": "é"\r\n}' if is_json else "name: é\r\n"
    assert read_document(text.encode(encoding), is_json=is_json) == {"name": "é"}


def test_aliases_and_merges_work():
    text = b"a: &unit {type: float, low: 0}\nb: {<<: *unit, low: 1}"
    assert read_document(text)["b"] == {"type": "float", "low": 1}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BOMB, "aliases"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]", "aliases"),
        ("a: &a [*a]", "its own anchor"),
        ("a: " + "[" * 50_000, "levels deep"),
        ("a: " + "x" * size_limits.SPEC_BYTES, "larger than"),
        ("a: 1\na: 2", "duplicate key"),
        ("a:\n\tb: 1", "not tabs"),
        ("a:\xa01\nb: 2", "no-break spaces"),
        ("a: [1\nb: 2", "line 2"),
        ("a: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("a: !!binary aGk=", "a: is a bytes"),
        ("a: {b: .nan}", "a.b: must be a finite"),
        ('a: "\\0"', "NUL"),
        ("1: a", "put it in quotes"),
        ("", "must be a mapping"),
        ("a: 1\n---\nb: 2", "single document"),
    ],
    ids=lambda value: value[:16],
)
def test_bad_yaml_names_its_cause(text, cause):
    with pytest.raises(SpecError, match=cause):
        read_document(text.encode())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[" * 50_000, "levels deep"),
        ('{"a": 1, "a": 2}', "twice"),
        ('{"a": 1,}', "line 1"),
        (json.dumps({"a": [0] * size_limits.SPEC_VALUES}), "more than"),
    ],
    ids=lambda value: value[:16],
)
def test_bad_json_names_its_cause(text, cause):
    with pytest.raises(SpecError, match=cause):
        read_document(text.encode(), is_json=True)


def test_a_legacy_encoding_is_named():
    with pytest.raises(SpecError, match="save it as UTF-8"):
        read_document("name: café au lait".encode("cp1252"))


@pytest.mark.parametrize("text", ["a: 0x{}", "? 0x{}\n: 1"])
def test_a_number_too_long_to_write_is_refused(text):
    with pytest.raises(SpecError, match="4,300 digits"):
        read_document(text.format("f" * 5000).encode())
