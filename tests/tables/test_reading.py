"""A file as people save it gives the rows of a clean one, or a message that names the cause."""

import gzip

import numpy as np
import pandas as pd
import pytest
from sample_tables import customers, encoded

from rungway.trainers.recipes.tables import files
from rungway.trainers.recipes.tables.files import TableError
from rungway.trainers.recipes.tables.fitting import is_held_out

FRAME = customers(60)
CLEAN = FRAME.to_csv(index=False)
HEADER, *LINES = CLEAN.splitlines(keepends=True)


def written(frame=FRAME, **options):
    return frame.to_csv(**{"index": False} | options)


def with_cell(column, value, row=7):
    frame = FRAME.astype({column: object})
    frame.loc[row, column] = value
    return written(frame)


def grouped(text):
    return written(FRAME.assign(income=FRAME.income.map(text, "ignore")))


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    FRAME.to_parquet(path := tmp_path_factory.mktemp("clean") / "t.parquet")
    return encoded(path)[1]


SAME = {
    "plain": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": written(sep="\t"),
    "german": "sep=;\n" + written(sep=";", decimal=","),
    "titles": f"Customers by plan\nchurned\n,,,,,,\n{CLEAN}\n\n,,,,,,\n",
    "row numbers": written(index=True),
    "other order": written(FRAME[FRAME.columns[::-1]]),
    "shouted header": HEADER.upper().replace(",", " , ") + "".join(LINES),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "joined files": "".join([HEADER, *LINES[:9], "\ufeff" + HEADER, *LINES[9:]]),
    "all quoted": written(quoting=1),
    "decomposed": CLEAN.replace("ü", "u\u0308"),
    "excel's booleans": CLEAN.replace("True", "TRUE").replace("False", "FALSE"),
    "times": written(date_format="%Y-%m-%dT%H:%M:%S.000+00:00"),
    "thousands": grouped("{:,.2f}".format),
    "german thousands": grouped(lambda x: f"{x:_.2f}".replace(".", ",").replace("_", ".")),
    **{f"missing as {each}": written(na_rep=each) for each in ("NA", "NULL", "#N/A", "?", "inf")},
}


@pytest.mark.parametrize("name", SAME)
def test_a_csv_file_gives_the_rows_of_the_parquet_file(tmp_path, clean, name):
    (path := tmp_path / "t.CSV").write_bytes(SAME[name].encode())
    np.testing.assert_allclose(encoded(path)[1], clean, atol=1e-6)


def test_parts_chunks_and_urls_give_the_same_rows(tmp_path, clean, monkeypatch):
    (folder := tmp_path / "parts").mkdir()
    for number in range(12):  # As text, part 10 would come before part 2.
        part = FRAME[5 * number : 5 * number + 5]
        if number % 2:
            part[part.columns[::-1]].to_parquet(folder / f"part-{number}.snappy.parquet")
        else:
            (folder / f"part-{number}.csv.gz").write_bytes(gzip.compress(written(part).encode()))
    for name in ("_SUCCESS", ".part-0.crc", "part-99.csv", "README.md"):
        (folder / name).touch()
    monkeypatch.setattr(files, "_CELLS_AT_ONCE", 21)
    FRAME.astype(str).to_parquet("memory://tables/as-text.parquet")
    for location in (folder, f"file://{folder}/", "memory://tables/as-text.parquet"):
        np.testing.assert_allclose(encoded(location)[1], clean, atol=1e-6)


def test_a_partitioned_folder_has_its_folders_columns(tmp_path):
    FRAME.to_parquet(tmp_path / "t", partition_cols=["churned", "plan"])
    FRAME.sort_values(["churned", "plan"], kind="stable").to_parquet(tmp_path / "t.parquet")
    np.testing.assert_allclose(
        encoded(tmp_path / "t")[1], encoded(tmp_path / "t.parquet")[1], atol=1e-6
    )


REFUSED = {
    "t.csv: it is not UTF-8": CLEAN.encode("cp1252"),
    "holds NUL characters": "age,churned\n1,no".encode("utf-16-le"),
    "t.csv is empty": "",
    "t.csv has no rows": HEADER,
    "has no column 'churned'; did you mean 'churn'": CLEAN.replace("churned", "churn"),
    "the header of t.csv has no column": "".join(LINES),
    "two columns named 'age'": CLEAN.replace("income", "age"),
    "has 7 cells, but the row '1,2' has 2": CLEAN + "1,2\n",
    "column 2 has values but no name": CLEAN.replace("income", ""),
    "never closed": written(FRAME.assign(plan="a")).replace(",yes\n", ',"yes\n', 1),
    "data row 8: age is 'forty', in a column that seems to hold numbers": with_cell("age", "forty"),
    "data row 8: income is 'ca": SAME["german"].replace(
        str(FRAME.income[7]).replace(".", ","), "ca. 7"
    ),
    r"data row 1: income is '\$": grouped("${:.2f}".format),
    "the comma may mark decimals or thousands": written(FRAME.assign(income="1,234", spend=1)),
    "joined is '../../2024', in a column that seems to hold dates": written(date_format="%d/%m/%Y"),
    "column 'joined'.*2024-13-45": with_cell("joined", "2024-13-45"),
    "data row 61 is a row of totals": CLEAN + "3000,9e6,Total,,,3e6,\n",
    "has only one value": written(FRAME.assign(churned="no")),
    "too few rows": HEADER + LINES[0],
    "is empty in every row": written(FRAME.assign(churned=None)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, cause):
    content = REFUSED[cause]
    (path := tmp_path / "t.csv").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    with pytest.raises(TableError, match=cause):
        encoded(path)


def test_other_files_and_columns_are_named(tmp_path):
    (tmp_path / "t.xlsx").write_bytes(b"PK\3\4" * 9)
    (tmp_path / "none").mkdir()
    FRAME.assign(tags=[[1]] * 60).to_parquet(tmp_path / "lists.parquet")
    (tmp_path / "mixed").mkdir()
    FRAME.to_parquet(tmp_path / "mixed/0.parquet")
    FRAME.assign(age="old").to_parquet(tmp_path / "mixed/1.parquet")
    causes = {"t.xlsx": "must be Parquet, or a text file", "none": "holds no .parquet or .csv"}
    causes |= {"absent.csv": "does not exist", "lists.parquet": "'tags' holds list.*`ignore`"}
    for name, cause in (causes | {"mixed": "'age' is number in mixed/0.parquet and text"}).items():
        with pytest.raises(TableError, match=cause):
            encoded(tmp_path / name)


def test_only_training_rows_are_fitted_to(tmp_path):
    frame, is_held = customers(), is_held_out(0, 300, 0)
    assert is_held.sum() == 60 and (is_held != is_held_out(0, 300, 1)).any()
    frame.loc[is_held, ["age", "plan"]] = [1000, "unseen"]
    frame.to_parquet(tmp_path / "t.parquet")
    fitted, rows = encoded(tmp_path / "t.parquet")
    age, income, _, _, plan = fitted.encoding.features
    own = frame[~is_held]
    assert (age.mean, age.scale) == pytest.approx((own.age.mean(), own.age.std(ddof=0)))
    assert income.mean == pytest.approx(own.income.mean()) and income.has_missing
    assert plan.values == ("basic", "für Teams", "pro, max")
    assert (rows[:, -1] == is_held).all() and (rows[:, 2] == frame.income.isna()).all()


def test_columns_and_rows_that_are_left_out_are_said(tmp_path):
    frame = FRAME.assign(id=[f"c{n}" for n in range(60)], year=2024, zip=["01234", "98765"] * 30)
    frame = frame.assign(shop=[1.0, 2.0, None] * 20, size=pd.Categorical([1, 2] * 30).astype(str))
    frame.loc[:2, "churned"] = None
    frame.to_csv(tmp_path / "t.csv")
    fitted, rows = encoded(tmp_path / "t.csv", categorical=["shop"])
    assert len(rows) == 57 and ": id, year" in fitted.warnings[0] and "3 of" in fitted.warnings[1]
    values = {each.name: each.values for each in fitted.encoding.features}
    assert (values["zip"], values["shop"], values["size"]) == (("01234", "98765"), ("1", "2"), None)


@pytest.mark.parametrize(
    ("values", "is_class", "classes", "is_said"),
    [
        ([0, 1], None, ("0", "1"), False),
        ([2.0, 10.0, 1.0], None, ("1", "2", "10"), True),
        ([1, 2, 3], False, None, False),
        (range(30), None, None, True),
        (range(30), True, tuple(map(str, range(30))), False),
        ([0.5, 1.5], None, None, False),
        ([True, False], None, ("false", "true"), False),
    ],
)
def test_the_target_is_a_class_or_a_number(tmp_path, values, is_class, classes, is_said):
    FRAME.assign(churned=list(values) * (60 // len(values))).to_csv(tmp_path / "t.csv")
    fitted, rows = encoded(tmp_path / "t.csv", is_class=is_class)
    assert (fitted.encoding.target.values, bool(fitted.warnings)) == (classes, is_said)
    assert not classes or rows[:, -2].min() == 0
