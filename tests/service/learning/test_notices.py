import hashlib
import hmac

import pytest

from bidsight_models.errors import RequestError
from bidsight_service.learning.events import Event
from bidsight_service.learning.notices import read_notice
from bidsight_service.wire import HttpError


def read(token=None, **query):
    return read_notice({"id": "007", "type": "win", **query}, "USD", token)


def test_macros_become_an_event_and_other_parameters_are_ignored():
    event = read(type="loss", bid="1.8", price="2", min_to_win="2.1", loss="102", cb="123")
    assert event == Event("007", "loss", bid=1.8, paid=2, min_to_win=2.1, loss_code=102)


@pytest.mark.parametrize("text", ["", "AUDIT", "${AUCTION_PRICE}", "%24%7BAUCTION_PRICE%7D"])
def test_a_macro_that_was_not_filled_in_is_unknown(text):
    assert read(price=text, min_to_win=text, loss=text, currency=text) == Event("007", "win")


def test_prices_in_another_currency_are_left_out():
    assert read(bid="2", price="150", currency="JPY") == Event("007", "win", bid=2)
    assert read(price="1.5", currency="usd").paid == 1.5


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("id", "${AUCTION_ID}"),
        ("id", ""),
        ("id", "x" * 257),
        ("type", "click"),
        ("price", "1,5"),
        ("price", "nan"),
        ("price", "-1"),
        ("bid", "inf"),
        ("loss", "1.5"),
    ],
)
def test_a_malformed_notice_names_its_parameter(name, text):
    with pytest.raises(RequestError, match=f"^{name}: "):
        read(**{name: text})


def test_a_signature_is_good_for_one_type_and_one_id():
    signature = hmac.new(b"secret", b"win:007", hashlib.sha256).hexdigest()[:32]
    assert read("secret", sig=signature).id == "007"
    for query in ({"type": "outcome"}, {"id": "008"}, {"sig": ""}, {"sig": "é"}):
        with pytest.raises(HttpError) as refusal:
            read("secret", **{"sig": signature, **query})
        assert refusal.value.status == 403
