"""Reading and tokenizing the `finetune` recipe's files."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from finetuning import ROWS, TEMPLATE, chat, tokenizer, write

from rungway.trainers.common.errors import LoadError
from rungway.trainers.recipes.finetune.options import FinetuneOptions
from rungway.trainers.recipes.finetune.tokenizing import tokenize

TOKENIZER = tokenizer()


def read(path, max_length=100, using=TOKENIZER, known=(), **options):
    options = FinetuneOptions("model", str(path), 1, "float32", **options)
    return tokenize(options, using, max_length, list(known))


def learnt(corpus):
    """Return each example's text, with brackets around what the loss is taken on."""
    examples, texts = corpus.examples, []
    for span in map(examples.span, range(len(examples))):
        pairs = zip(examples.tokens[span], examples.is_label[span], strict=True)
        parts = [
            f"[{TOKENIZER.decode(t)}]" if counts else TOKENIZER.decode(t) for t, counts in pairs
        ]
        texts.append("".join(parts).replace("][", ""))
    return texts


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "red sky is"}, "red[ sky is<end>]"),
        ({"text": "red sky<end>"}, "red[ sky<end>]"),
        ({"prompt": "red sky", "completion": " is blue"}, "red sky[ is blue<end>]"),
        ({"prompt": "red sky ", "completion": "is blue"}, "red sky[ is blue<end>]"),
        ({"prompt": "red  ", "completion": 42, "id": 7}, "red  [42<end>]"),
        ({"Prompt ": "red", "COMPLETION": "  sky "}, "red[  sky <end>]"),
        (
            {"messages": [{"role": "system", "content": "sea"}, *chat("red", "sky", "is", "blue")]},
            "<open>system\nsea<close>\n<open>user\nred<close>\n<open>assistant\n[sky<close>\n]"
            "<open>user\nis<close>\n<open>assistant\n[blue<close>\n]",
        ),
        (
            {"prompt": chat("red", "sky", "is"), "completion": chat("", "blue")[1:]},
            "<open>user\nred<close>\n<open>assistant\nsky<close>\n"
            "<open>user\nis<close>\n<open>assistant\n[blue<close>\n]",
        ),
        (
            {"messages": [{"from": "human", "value": "sky"}, {"from": "gpt", "value": "sky"}]},
            "<open>user\nsky<close>\n<open>assistant\n[sky<close>\n]",
        ),
    ],
)
def test_the_loss_is_on_what_the_model_is_to_write(tmp_path, row, expected):
    assert learnt(read(write(tmp_path / "d.jsonl", [row]))) == [expected]


def test_a_template_that_writes_the_last_turn_differently_still_shows_the_others(tmp_path):
    thinks = "{% if loop.last and m.role == 'assistant' %}the {% endif %}{{ m.content }}"
    path = write(tmp_path / "d.jsonl", [{"messages": chat("sky", "sky", "is", "blue")}])
    assert learnt(read(path, using=tokenizer(TEMPLATE.replace("{{ m.content }}", thinks)))) == [
        "<open>user\nsky<close>\n<open>assistant\n[sky<close>]\n"
        "<open>user\nis<close>\n<open>assistant\n[the blue<close>\n]"
    ]
    with pytest.raises(LoadError, match=r"d\.jsonl, line 1: .*no chat template"):
        read(path, using=tokenizer(None))


def as_csv(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    for row in rows:
        writer.writerow({k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()})
    return text.getvalue()


@pytest.mark.parametrize("form", ROWS)
def test_every_format_gives_the_same_examples(tmp_path, form):
    rows = [dict(row) for row in ROWS[form]]
    if form != "chats":
        rows[1][next(iter(rows[1]))] = 'a "red";\n\nsky,\tis'
    clean = read(write(tmp_path / "clean.jsonl", rows))
    lines = (tmp_path / "clean.jsonl").read_text()
    files = {
        "windows.jsonl": ("\ufeff" + lines.replace("\n", "\r\n\r\n")).encode(),
        "lines.json": lines.strip().encode(),
        "array.json": json.dumps(rows, indent=2, ensure_ascii=False).encode(),
        "one line.JSON": json.dumps(rows).encode(),
        "packed.jsonl.gz": gzip.compress(lines.encode()),
        "plain.csv": as_csv(rows).encode(),
        "excel.csv": (
            "\ufeff;\n" + as_csv(rows, delimiter=";") + ";" * (len(rows[0]) - 1)
        ).encode(),
        "tabs.tsv": as_csv(rows, delimiter="\t", quoting=csv.QUOTE_ALL).encode(),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "table.parquet")
    for name in [*files, "table.parquet"]:
        other = read(tmp_path / name)
        assert (other.checksum, other.class_names) == (clean.checksum, clean.class_names), name
    assert read(f"file://{tmp_path}/plain.csv").checksum == clean.checksum
    assert len(clean.examples) == len(rows) and not clean.warnings


GOOD = '{"prompt": "red", "completion": "sky"}\n\n'
CHAT = json.dumps(ROWS["chats"][0]) + "\n"


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("d.jsonl", GOOD + '{"prompt": "red",}', "line 3: this is not JSON"),
        ("d.jsonl", GOOD + '{"prompt": "red"}', "line 3: `completion` is missing"),
        (
            "d.jsonl",
            GOOD + '{"prompt": "red", "completion": null}',
            "line 3: `completion` is empty",
        ),
        ("d.jsonl", GOOD + '{"prompt": {}, "completion": "a"}', "line 3: `prompt` must be text"),
        ("d.jsonl", GOOD + '{"prompt": "\\ud83d", "completion": "a"}', "line 3: it holds half"),
        ("d.jsonl", GOOD + '"red"', "line 3: a row must be an object"),
        ("d.jsonl", json.dumps(chat("a", "b")), "line 1: a row must be an object"),
        ("d.jsonl", GOOD + "[" * 100_000, "line 3: a value is too long or too deep"),
        (
            "d.jsonl",
            GOOD.encode() + '{"prompt": "é"}'.encode("cp1252"),
            "line 3: this is not UTF-8",
        ),
        ("d.jsonl", GOOD.encode("utf-16"), "line 1: this is not UTF-8"),
        ("d.jsonl", '{"question": "a"}', "line 1: a row needs .* its columns are question"),
        ("d.jsonl", '{"text": "a b"}\n{"text": "a", "label": 1}', "line 2: it has a `label`"),
        ("d.jsonl", '{"text": "a", "label": 0.5}', "line 1: .* there is no regression"),
        ("d.jsonl", CHAT + json.dumps({"messages": chat("a")}), "line 2: it has no answer"),
        ("d.jsonl", CHAT + CHAT.replace("user", "usr"), "line 2: message 1 has the role 'usr'"),
        ("d.jsonl", CHAT + json.dumps({"messages": chat("a", "")}), "line 2: message 2, the"),
        ("d.jsonl", "\n", "it is empty"),
        ("d.json", '[\n{"text": "a b"},\n{"text": }]', "line 3: this is not JSON"),
        ("d.json", '[{"text": "a b"}, {}]', "item 2: `text` is missing"),
        ("d.csv", 'text,label\n"a\nb",x\nc,d,y\n', "line 4: it has more cells than the header"),
        ("d.csv", "text,label\na,x\nb\n", "line 3: `label` is missing"),
        ("d.csv", 'text,label\na,x\n"b,y\nc,x\n', "line 3: unexpected end of data"),
        ("d.csv", "text,label\na,Good\nb,good\n", "line 3: its label is 'good', and earlier"),
        ("d.csv", "text,label\na,x\nb,x\n", "every row has the label 'x'"),
        ("d.csv", "My reviews\ntext,label\n", "line 1: the first line must name the columns"),
        ("d.parquet", "text", "as Parquet"),
        ("d.xlsx", "text", "must be a file that ends in"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_row_is_named_by_its_file_and_line(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(LoadError, match=said) as raised:
        read(tmp_path / name)
    assert name in str(raised.value) or "every row" in said


def test_rows_that_are_cut_short_are_counted(tmp_path):
    sizes = [(1, 1), (2, 9), (9, 1), (3, 8)]
    rows = [{"prompt": " red" * one, "completion": " sky" * other} for one, other in sizes]
    corpus = read(path := write(tmp_path / "d.jsonl", rows), max_length=5)
    assert learnt(corpus) == [" red[ sky<end>]", " red red[ sky sky sky]", " red red red[ sky sky]"]
    (warning,) = corpus.warnings
    assert warning.startswith("3 of 4 rows were cut short") and "d.jsonl, line 2. 1 of" in warning
    assert corpus.row_numbers.tolist() == [0, 1, 3]
    write(tmp_path / "d.jsonl", rows[2:3])
    with pytest.raises(LoadError, match="begins past max_length"):
        read(path, max_length=5)


def test_other_columns_are_named_in_the_spec(tmp_path):
    rows = [
        {"text": "red sky", "q": "red", "a": " sea", "stars": stars} for stars in (10, 9.0, "9")
    ]
    path = write(tmp_path / "d.jsonl", rows)
    assert "q, a, stars is not read" in read(path).warnings[0]
    assert not read(path, columns={"label": None}).warnings
    assert learnt(read(path, columns={"prompt": "q", "completion": "a"}))[0] == "red[ sea<end>]"
    classified = read(path, columns={"label": "stars"})
    assert classified.class_names == ["9", "10"] and classified.examples.classes.tolist() == [
        1,
        0,
        0,
    ]
    assert read(path, columns={"label": "stars"}, known=["10", "9"]).class_names == ["10", "9"]
    with pytest.raises(LoadError, match="there is no column rating"):
        read(path, columns={"label": "rating"})


def test_no_example_is_on_both_sides(tmp_path):
    corpus = read(path := write(tmp_path / "d.jsonl", ROWS["text"] * 3))
    for seed in range(20):
        training, validation = corpus.split(None, seed)
        assert (len(training), len(validation)) == (36, 6)
        assert not {at % 14 for at in training} & {at % 14 for at in validation}
    assert len({tuple(corpus.split(None, seed)[1]) for seed in range(20)}) > 10
    with pytest.raises(LoadError, match="too few to hold 42 out"):
        corpus.split(42, 0)
    other = write(tmp_path / "v.jsonl", [*ROWS["text"][:2], {"text": "x y"}])
    given = read(path, validation_data=other)
    assert [each.tolist() for each in given.split(None, 0)] == [list(range(42)), [42, 43, 44]]
    assert given.warnings[0].startswith("2 rows of `validation_data` are also in `data`")


def test_a_label_that_one_row_has_among_many_is_warned_of(tmp_path):
    rows = [{"text": "red", "label": label} for label in [*"ab" * 20, "a."]]
    (warning,) = read(write(tmp_path / "d.jsonl", rows)).warnings
    assert "only one row has the label 'a.'" in warning
