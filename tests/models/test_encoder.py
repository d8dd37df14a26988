"""The row encoder, and the column encoder's agreement with it."""

from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bidsight_models import spelling
from bidsight_models.encoder import MANY_ROWS, Encoder
from bidsight_models.errors import InputError, RequestError
from bidsight_models.features import FIRST_VALUE, MISSING, PADDING, RARE, UNSEEN, Feature
from bidsight_models.frames import encode_frame
from bidsight_models.reading import cells
from bidsight_models.reading.batch import series

BIG = 2**53 + 1
SITE = Feature("site", "category", ("7", "007", "NA", str(BIG), "1", "2.5", "Café"), ("seldom",))
APP = Feature("is_app", "category", ("0", "1"))
AGE = Feature("age", "number", rare=("unknown",), edges=(0.5, 10.5), centres=(0, 5, 20))
TAGS = Feature("tags", "list", ("a", "7", "b", "c"), ("x", "y"), slots=3)
ENCODER = Encoder([SITE, TAGS, APP, AGE])


def places(feature, value):
    """Where a value lies within its feature's block."""
    return [row - 1 for row in Encoder([feature]).encode([value]) if row != PADDING]


@pytest.mark.parametrize(
    ("category", "spellings"),
    [
        ("7", [7, 7.0, "7", "7.0", " 7 ", np.int64(7), np.float32(7)]),
        ("007", ["007"]),
        ("NA", ["NA"]),
        (str(BIG), [BIG, str(BIG)]),
        ("1", [True, "true", "TRUE", 1]),
        ("2.5", [2.5, "2.5"]),
        ("Café", ["Cafe\u0301", "Café\u00a0"]),
    ],
)
def test_spellings_of_one_category(category, spellings):
    for value in spellings:
        assert places(SITE, value) == [FIRST_VALUE + SITE.values.index(category)]


@pytest.mark.parametrize(
    ("feature", "value", "expected"),
    [
        (SITE, None, [MISSING]),
        (SITE, "", [MISSING]),
        (SITE, float("nan"), [MISSING]),
        (SITE, "seldom", [RARE]),
        (SITE, "na", [UNSEEN]),
        (SITE, "yes", [UNSEEN]),
        (SITE, BIG - 1, [UNSEEN]),
        (APP, "Yes", [FIRST_VALUE + 1]),
        (APP, "no", [FIRST_VALUE]),
        (AGE, "3", [FIRST_VALUE + 1]),
        (AGE, 10**400, [FIRST_VALUE + 2]),
        (AGE, -1e308, [FIRST_VALUE]),
        (AGE, "n/a", [MISSING]),
        (AGE, "unknown", [RARE]),
        (TAGS, None, [MISSING]),
        (TAGS, "null", [MISSING]),
        (TAGS, [], []),
        (TAGS, ["new", "y", "x", "newer", "b", "b"], [FIRST_VALUE + 2, RARE, UNSEEN]),
        (TAGS, ["c", "b", 7, "a"], [FIRST_VALUE, FIRST_VALUE + 1, FIRST_VALUE + 2]),
    ],
)
def test_fallbacks_bins_and_lists(feature, value, expected):
    assert places(feature, value) == expected


@pytest.mark.parametrize("text", ["a,7", "7 | a", "a;7.0", '["a", 7]', "['a', '7']", "{a,7}"])
def test_lists_as_text(text):
    assert places(TAGS, text) == places(TAGS, ["a", 7])


def test_names_match_whatever_their_case_but_the_exact_one_wins():
    picked = ENCODER.pick({"SITE ": "a", "site": "b", "Is App": 1, "other": 2})
    assert picked == ["b", None, 1, None]


@pytest.mark.parametrize("features", [{"age": "old"}, {"age": [1]}, {"site": ["a"]}])
def test_a_wrong_type_is_named(features):
    (name,) = features
    with pytest.raises(RequestError, match=f"features.{name}: expected"):
        ENCODER.encode(ENCODER.pick(features))
    with pytest.raises(InputError, match=f"row 1, column '{name}'"):
        encode_frame(ENCODER, pl.DataFrame([features]))


@pytest.mark.parametrize("bad", [{"age": "old"}, {"age": [1]}, {"site": ["a"]}])
def test_a_wrong_type_among_many_rows_names_its_row(bad):
    rows = ENCODER.pick_all([{"tags": ["a"]}] * 20 + [bad])
    with pytest.raises(RequestError, match=rf"requests\[20\].features.{next(iter(bad))}: "):
        ENCODER.encode_all(rows)


def test_many_rows_of_large_vocabularies_encode_as_one_does():
    """Words share places in the table, features share words, and Python hashes some alike."""
    numbers = tuple(map(str, range(-3, 5000)))
    encoder = Encoder(
        [
            Feature("a", "category", (*numbers, "314159"), tuple(f"w{n}" for n in numbers)),
            Feature("b", "category", ("0", "-2", *numbers[:9:-1])),
        ]
    )
    values = ["", None, True, np.inf, 0.5, 314159, 2**64 - 1, *range(-9, 5009), *numbers]
    rows = [(value, value) for value in values + [f"w{n}" for n in range(6000)]]
    assert encoder.encode_all(rows).tolist() == list(map(encoder.encode, rows))


WORDS = st.sampled_from(
    [*SITE.values, "seldom", "a", "b", "c", "x", "7.00", " a", "", " ", "True", "no", "null", "７"]
)
TEXT = WORDS | st.text("a7.0,|[]'\" \u00a0", max_size=5)
INTEGERS = st.integers(-1, 12) | st.sampled_from([BIG, BIG - 1])
FLOATS = st.floats() | st.sampled_from([7.0, 2.5, 0.5, 10.5, -0.0])
NUMBERS = st.sampled_from(["unknown", "NA", "", " 3 ", "1e1", "+.5", "-inf", "nan", "true", "７"])
SCALARS = [TEXT, INTEGERS, FLOATS, st.booleans(), TEXT | INTEGERS | FLOATS]
COLUMNS = {
    "site": SCALARS,
    "is_app": SCALARS,
    "age": [NUMBERS, *SCALARS[1:4], NUMBERS | INTEGERS | FLOATS],
    "tags": [*SCALARS, st.lists(WORDS | INTEGERS | st.none()), st.lists(WORDS).map(",".join)],
}


def assert_agrees(frame, rows):
    expected = [ENCODER.encode(ENCODER.pick(row)) for row in rows]
    assert encode_frame(ENCODER, frame).tolist() == expected
    many = ENCODER.pick_all(rows * MANY_ROWS)
    assert ENCODER.encode_all(many).tolist() == expected * MANY_ROWS
    with patch("bidsight_models.columnar._FEW_ROWS", 0):
        assert encode_frame(ENCODER, frame).tolist() == expected


def test_a_number_with_the_hash_of_none_is_not_missing():
    rows = ENCODER.pick_all([{"site": "7"}, {"site": hash(None)}] * MANY_ROWS)
    assert ENCODER.encode_all(rows).tolist() == list(map(ENCODER.encode, rows))


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.data(), st.sampled_from(list(COLUMNS)))
def test_columns_and_rows_encode_alike(data, name):
    kind = data.draw(st.sampled_from(COLUMNS[name]))
    values = data.draw(st.lists(st.none() | kind, min_size=1, max_size=8))
    assert_agrees(series(name, values).to_frame(), [{name: value} for value in values])


@pytest.mark.parametrize(
    "column",
    [
        pl.Series("tags", [["b", None, "a"], [], None, ["new", "x"], [""]]),
        pl.Series("tags", [[7, 8], [7, 7]], pl.Array(pl.Int8, 2)),
        pl.Series("tags", [[], []]),
        pl.Series("tags", [None, None]),
        pl.Series("site", ["NA", None, "7.0"], pl.Categorical),
        pl.Series("site", [BIG, 2**64 - 1], pl.UInt64),
        pl.Series("site", [7, 2.5, None], pl.Float32),
        pl.Series("age", ["3", "unknown"], pl.Categorical),
    ],
)
def test_every_column_type_encodes_as_its_rows(column):
    assert_agrees(column.to_frame(), column.to_frame().to_dicts())


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(TEXT | st.text(max_size=4)))
def test_columns_and_rows_are_spelled_alike(texts):
    spelled = [spelling.category(text) for text in texts]
    assert cells.categories(pl.Series(texts, dtype=pl.String)).to_list() == spelled
    assert [spelling.category(text) for text in spelled] == spelled
