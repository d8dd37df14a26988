"""Reading files as people save them."""

import gzip
import json
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

from bidsight_models.errors import InputError
from bidsight_models.reading import cells, delimited, jsonlines
from bidsight_models.reading.times import times
from bidsight_models.roles import find_column
from bidsight_models.tables import JOINED_LOG_KEY, Batch, read_batches, read_table

CSV = 'site,tags,bid,price\n007,"a,b",1234.5,0.25\nNA,c,2,\n'
FRAME = pl.DataFrame({"site": [f"s{i * 7919 % 1000}" for i in range(3000)], "bid": range(3000)})


def saved(folder, name, content):
    path = folder / name
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def written(folder, form):
    plain = folder / f"log.{form.removesuffix('.gz')}"
    {".csv": FRAME.write_csv, ".jsonl": FRAME.write_ndjson, ".parquet": FRAME.write_parquet}[
        plain.suffix
    ](plain)
    if form.endswith(".gz"):
        return saved(folder, f"log.{form}", gzip.compress(plain.read_bytes()))
    return plain


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        CSV.rstrip(),
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        CSV.replace("\n", "\n\n") + "  \n,,,\n",
        "Weekly report,,,\nExported:,today\n\n" + CSV,
        'site , tags , bid , price\n007, "a,b", 1234.5, 0.25\nNA, c, 2, \n',
        "site\ttags\tbid\tprice\n007\ta,b\t1234.5\t0.25\nNA\tc\t2\t\n",
        "sep=;\nsite;tags;bid;price\n007;a,b;1.234,5;0,25\nNA;c;2;\n",
        'site,tags,bid,price\n007,"a,b","1234,5","0,25"\nNA,c,2,\n',
        'site,tags,bid,price\n007,"a,b","1,234.5",0.25\nNA,c,2,N/A\n',
        '{"site":"007","tags":["a","b"],"bid":1234.5,"price":"0.25"}\n\n'
        '{"features":{"site":"NA","tags":"c"},"bid":2,"price":NaN}',
    ],
)
def test_one_table_however_it_is_saved(tmp_path, text):
    table = read_table(saved(tmp_path, "my [1] log.TXT", text))
    assert table.frame["site"].to_list() == ["007", "NA"]
    assert cells.lists(table.frame["tags"]).to_list() == [["a", "b"], ["c"]]
    assert cells.numbers(table, "bid").tolist() == [1234.5, 2]
    np.testing.assert_equal(cells.numbers(table, "price"), [0.25, np.nan])


@pytest.mark.parametrize("separator", [",", "\t"])
def test_short_lists_of_codes_are_no_decimals(tmp_path, separator):
    frame = pl.DataFrame({"a": ["3,17", "5"], "b": ["101,205", "333"], "bid": ["1.5", "2"]})
    path = saved(tmp_path, "log.csv", frame.write_csv(separator=separator))
    assert read_table(path).frame.equals(frame)


def test_a_number_that_may_be_one_or_a_thousand_is_refused(tmp_path):
    table = read_table(saved(tmp_path, "log.csv", "site;bid\na;1,250\nb;2\n"))
    with pytest.raises(InputError, match=r"row 1 \(line 2\), column 'bid': '1,250'"):
        cells.numbers(table, "bid")


def test_a_single_column_keeps_its_empty_rows(tmp_path):
    (batch,) = read_batches(saved(tmp_path, "log.csv", "tags\na|b\n\nc|d\n"))
    assert batch.frame["tags"].to_list() == ["a|b", None, "c|d"]


def test_blocks_end_between_rows_and_errors_count_lines_across_them(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 64)
    notes = ['two\nlines, "quoted"' if i % 7 == 0 else "plain" for i in range(200)]
    frame = pl.DataFrame({"note": notes, "bid": ["1"] * 199 + ["x"]})
    path = saved(tmp_path, "log.csv", frame.write_csv())
    batches = list(read_batches(path))
    assert len(batches) > 10
    assert read_table(path).frame.equals(frame)
    with pytest.raises(InputError, match=r"log.csv, row 200 \(line 230\), column 'bid': 'x'"):
        cells.numbers(batches[-1], "bid")


@pytest.mark.parametrize("form", ["csv", "csv.gz", "jsonl", "jsonl.gz", "parquet", "parquet.gz"])
def test_each_format_is_read_whole_and_refused_when_cut_off(tmp_path, form, monkeypatch):
    monkeypatch.setattr(jsonlines, "BLOCK_CHARACTERS", 50_000)
    path = written(tmp_path, form)
    assert read_table(path).frame.cast({"bid": pl.Int64}).equals(FRAME)
    whole = path.read_bytes()
    for size in (len(whole) - 7, 0):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=f"log.{form}.*(cut off|empty)"):
            read_table(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,c\n1,2,3\n1,2\n4,5,6\n", "line 3: the row has 2 fields and the header 3"),
        ("a,b,c\n1,2,3\n1,2,3,4\n1,2\n", "line 3: the row has 4 fields"),
        ('a,b\n1,2\n3,"open\n', "line 3: .*cut off"),
        ("a,b,a\n1,2,3\n", "two columns are 'a'"),
        ("\n\n", "no header"),
        ("a,b,c\n,-,$\nx,1,2\n", "line 2 holds units"),
        ("a,b\n1,é\n".encode("latin-1"), "not UTF-8"),
        ('{"a": 1}\n[1]\n', "line 2: this is not one whole JSON object"),
        ('{"a":' * 5000 + "1" + "}" * 5000, "line 1"),
    ],
    ids=range(9),
)
def test_a_broken_file_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(InputError, match=f"log.csv.*{message}"):
        read_table(saved(tmp_path, "log.csv", content))


def test_folders_and_globs_give_each_visible_file_once_in_order(tmp_path):
    for name, text in {
        "day=2/b.csv": "Site Name\nsecond\n",
        "day=1/a.jsonl": '{"site_name": "first"}\n',
        "day=1/.a.csv": "half",
        "_tmp/c.csv": "half",
        "README.md": "notes",
    }.items():
        saved(tmp_path, name, text)
    for sources in (tmp_path, f"{tmp_path}/day*/*", [tmp_path, tmp_path / "day=2/b.csv"]):
        assert read_table(sources).frame.to_dict(as_series=False) == {
            "site_name": ["first", "second"]
        }
    with pytest.raises(InputError, match="no such file"):
        read_table(tmp_path / "*.parquet")


def test_large_integers_stay_exact_beside_other_types(tmp_path):
    values = [2**53 + 1, 1.5, 2**70, None]
    text = "".join(json.dumps({"ad": {"id": value}, "bid": 1}) + "\n" for value in values)
    expected = [str(2**53 + 1), "1.5", str(2**70), None]
    assert read_table(saved(tmp_path, "log.jsonl", text)).frame["ad.id"].to_list() == expected
    mixed = pd.DataFrame({"ad": pd.Series(values, dtype=object)})
    assert read_table(mixed).frame["ad"].to_list() == expected


def test_structs_become_dotted_columns():
    frame = pl.DataFrame([{"site": {"publisher": {"id": 3}, "domain": "a"}}])
    assert read_table(frame).frame.to_dicts() == [{"site.publisher.id": 3, "site.domain": "a"}]


def test_a_newer_joined_log_is_refused(tmp_path):
    FRAME.write_parquet(tmp_path / "log.parquet", metadata={JOINED_LOG_KEY: "2"})
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        read_table(tmp_path)


MOMENT = datetime(2024, 1, 31, 15, 30, tzinfo=UTC)


@pytest.mark.parametrize(
    "value",
    [
        MOMENT,
        MOMENT.replace(tzinfo=None),
        *(int(MOMENT.timestamp()) * scale for scale in (1, 10**3, 10**6, 10**9)),
        str(MOMENT.timestamp()),
        20240131153000000,
        "20240131153000",
        "2024-01-31T15:30:00Z",
        "2024-01-31 15:30:00.000 UTC",
        "2024-01-31T17:30:00+02:00",
        "2024-01-31 10:30:00-05",
        "2024/01/31 15:30",
        "31/01/2024 15:30:00",
        "1/31/2024 3:30 PM",
        "31.01.2024 15:30",
        "31 Jan 2024 15:30:00",
    ],
)
def test_spellings_of_a_time(value):
    found = times(Batch(pl.DataFrame({"t": [value, None]})), "t")
    np.testing.assert_allclose(found, [MOMENT.timestamp(), np.nan], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2024"], "day first or month first"),
        (["13/01/2024", "01/13/2024"], "not a time"),
        (["05/03/24"], "not a time"),
        (["2024-01-31", "noon"], "row 2.*not a time"),
    ],
)
def test_a_doubtful_time_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        times(Batch(pl.DataFrame({"t": values})), "t")


@pytest.mark.parametrize("form", ["csv", "parquet", "ndjson"])
def test_a_name_that_looks_like_a_pattern_is_only_a_name(tmp_path, form):
    getattr(pl.DataFrame({"^a$": ["x", "y"], "a": [1.5, 2]}), f"write_{form}")(tmp_path / "log")
    frame = read_table(tmp_path / "log").frame
    assert cells.categories(frame[find_column("^a$", frame.columns)]).to_list() == ["x", "y"]


def test_the_types_that_pandas_adds_are_read(tmp_path):
    frame = pd.DataFrame({"age": pd.cut([10, 40], [0, 18, 65])})
    assert read_table(frame).frame["age"].to_list() == ["(0, 18]", "(18, 65]"]
    pd.DataFrame({"week": pd.period_range("2024", periods=2, freq="W")}).to_parquet(tmp_path / "a")
    assert cells.categories(read_table(tmp_path / "a").frame["week"]).n_unique() == 2


@pytest.mark.parametrize("source", [None, {"bid": [1]}, pd.Series([1.5])])
def test_what_is_no_table_is_refused(source):
    with pytest.raises(InputError, match="Expected paths, or Polars or pandas frames"):
        read_table(source)
