import numpy as np
import pytest

from bidsight_models.errors import RequestError
from bidsight_models.schema import ScoreRequest, parse_requests


def test_numpy_values_and_generators_are_welcome():
    features = {"a": np.int64(2**60 + 1), "b": np.array(["x", "y"]), "c": [np.bool_(True)]}
    parsed = parse_requests({"features": features, "bid": np.float32(bid)} for bid in [1.5])
    assert parsed == [ScoreRequest({"a": 2**60 + 1, "b": ["x", "y"], "c": [True]}, bid=1.5)]


@pytest.mark.parametrize(
    ("requests", "field"),
    [
        ([{"features": {"a": np.int8(1), "b": {}}}], "requests[0].features.b"),
        ([{"features": {}}, {"features": {"a": [[1]]}}], "requests[1].features.a[0]"),
        ([{"features": {7: 1}}], "requests[0].features"),
        ([{"features": {}, "bid": np.nan}], "requests[0].bid"),
        ([{"hour": 7}], "requests[0]"),
        ({"features": {}}, "requests"),
    ],
)
def test_an_error_begins_with_its_field(requests, field):
    with pytest.raises(RequestError) as raised:
        parse_requests(requests)
    assert str(raised.value).startswith(f"{field}: ")
