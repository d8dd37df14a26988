import pytest

from bidsight_models.durations import parse_duration
from bidsight_models.errors import InputError


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30m", 1800), ("1h30m", 5400), ("500ms", 0.5), ("7D", 604800), ("1.5 h", 5400), ("0", 0)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "-5m", "1h30", "nan", "1.2.3", "5 weeks"])
def test_anything_else_is_refused(text):
    with pytest.raises(InputError, match="not a length of time"):
        parse_duration(text)
