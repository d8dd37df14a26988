"""Flattening OpenRTB requests, for scoring and in logs."""

import json
from pathlib import Path

import pytest

from bidsight_models.encoder import Encoder
from bidsight_models.errors import InputError, RequestError
from bidsight_models.features import Feature
from bidsight_models.frames import encode_frame
from bidsight_models.openrtb import Flattener, is_test
from bidsight_models.tables import read_table
from bidsight_training.config import Config
from bidsight_training.loading import load_log

SAMPLES = sorted((Path(__file__).parents[3] / "shared/data/openrtb").glob("*/*.json"))
needs_samples = pytest.mark.skipif(not SAMPLES, reason="the sample requests are not here")

CATEGORIES = ("site.domain", "app.bundle", "device.geo.country", "imp.banner.w", "device.ifa")
LISTS = ("site.cat", "imp.banner.format.h", "user.data.segment.id")
ENCODER = Encoder(
    [Feature(name, "category") for name in CATEGORIES]
    + [Feature(name, "list") for name in LISTS]
    + [Feature("user.yob", "number", centres=(1990,))]
)
FLATTENER = Flattener(ENCODER, "USD")


def one(imp=(), **request):
    (scored,) = FLATTENER.requests({"id": "r", "imp": [{"id": "1", **dict(imp)}], **request}, 0.5)
    return scored


def own(**fields):
    return {"bidsight": fields}


def jsonl(folder, records):
    path = folder / "log.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@needs_samples
def test_features_floors_and_auction_types_of_real_requests():
    assert len(SAMPLES) == 123
    for path in SAMPLES:
        request = json.loads(path.read_bytes())
        scored = FLATTENER.requests(request)
        assert len({each.id for each in scored}) == len(request["imp"])
        site, user = request.get("site", {}), request.get("user", {})
        for imp, each in zip(request["imp"], scored, strict=True):
            banner = imp.get("banner", {})
            segments = [s for data in user.get("data", []) for s in data.get("segment", [])]
            expected = {
                "site.domain": site.get("domain"),
                "site.cat": site.get("cat"),
                "app.bundle": request.get("app", {}).get("bundle"),
                "device.geo.country": request.get("device", {}).get("geo", {}).get("country"),
                "imp.banner.w": banner.get("w"),
                "imp.banner.format.h": [size["h"] for size in banner.get("format", [])] or None,
                "user.data.segment.id": [s["id"] for s in segments if "id" in s] or None,
                "user.yob": user.get("yob"),
            }
            assert {name: each.features.get(name) for name in expected} == expected, path.name
            assert each.id.startswith(f"{request['id']}:{imp['id']}")
            if "pmp" not in imp:
                assert each.floor == (imp.get("bidfloor") or None), path.name
                assert each.auction == ("first" if request.get("at") == 1 else "second")


@needs_samples
@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("2.5-pmp-with-direct-deal.json", [(2, "second")]),
        ("2.6-pmp-with-direct-deal.json", [(2, "second")]),
        ("breq.video.json", [(5.3, "first"), (2.5, "first")]),
    ],
)
def test_real_private_auctions(name, terms):
    request = json.loads(next(path for path in SAMPLES if path.name == name).read_bytes())
    pairs = zip(request["imp"], FLATTENER.requests(request), strict=True)
    assert [(each.floor, each.auction) for imp, each in pairs if "pmp" in imp] == terms


@needs_samples
def test_a_log_of_real_requests_encodes_as_the_route_does(tmp_path):
    requests = [json.loads(path.read_bytes()) for path in SAMPLES]
    singles = [r | {"imp": [imp], "test": 0} for r in requests for imp in r["imp"]] * 3
    records = [
        {"request": request, "bid": 9, "price": 1 + i % 5, "outcome": i % 2}
        for i, request in enumerate(singles)
    ]
    log = load_log(jsonl(tmp_path, records), Config())
    encoder, flattener = log.encoder, Flattener(log.encoder, "USD")
    assert {"site.domain", "imp.banner.w", "site.cat", "user.data.segment.id"} <= {*encoder.names}
    personal = {"device.ip", "device.ifa", "device.didsha1", "user.id", "user.buyeruid", "user.uid"}
    assert personal <= log.facts.left_out.keys()
    assert not [name for name in encoder.names if name.startswith(("user.ext", "user.eids"))]
    scored = [each for request in singles for each in flattener.requests(request)]
    assert log.ids.tolist() == [encoder.encode(encoder.pick(each.features)) for each in scored]
    assert log.floor.tolist() == [each.floor or 0 for each in scored]
    bare = read_table(jsonl(tmp_path, requests)).frame
    assert encode_frame(encoder, bare).tolist() == log.ids[: len(bare)].tolist()


DEALS = [
    {"id": "dear", "bidfloor": 5, "at": 1},
    {"id": 7, "bidfloor": "2"},
    {"id": "fixed", "bidfloor": 3, "at": 3},
    {"id": "euro", "bidfloor": 1, "bidfloorcur": "EUR"},
]


@pytest.mark.parametrize(
    ("private", "added", "expected"),
    [
        (0, {}, (0.5, "second", None)),
        (1, {}, (2, "second", None)),
        (0, {"deal": "dear"}, (5, "first", None)),
        (1, {"deal": "fixed"}, (3, "first", 3)),
        (1, {"rates": {"EUR": 1.25}}, (1.25, "second", None)),
    ],
)
def test_deals(private, added, expected):
    pmp = {"private_auction": private, "deals": DEALS}
    scored = one({"bidfloor": 0.5, "pmp": pmp}, ext=own(**added))
    assert (scored.floor, scored.auction, scored.max_bid) == expected


def test_a_foreign_floor_is_converted_or_gives_no_bid():
    imp = {"bidfloor": 200, "bidfloorcur": "jpy", "ext": own(bid=1)}
    assert one(imp, ext=own(rates={"JPY": 0.005})).floor == 1
    assert (one(imp).floor, one(imp).value, one(imp).bid) == (None, None, None)
    assert one({"bidfloor": 0, "bidfloorcur": "JPY"}).value == 0.5


def test_floors_are_dollars_by_default_even_in_a_deal_under_another_currency():
    pmp = {"private_auction": 1, "deals": [{"id": "d", "bidfloor": 2}]}
    imps = [{"bidfloor": 1}, {"bidfloor": 1, "bidfloorcur": "EUR"}]
    scored = Flattener(ENCODER, "EUR").requests({"imp": [*imps, imps[1] | {"pmp": pmp}]})
    assert [each.floor for each in scored] == [None, 1, None]


def test_type_slips_are_tolerated():
    scored = one(
        {"id": 2, "bidfloor": "0.5", "banner": {"w": [300]}, "pmp": "none"},
        id=17,
        at="1",
        site={"cat": "IAB1", "domain": {"odd": 1}},
        user={"yob": "secret"},
        device=None,
        ext=[],
    )
    assert (scored.id, scored.floor, scored.auction) == ("17:2", 0.5, "first")
    assert scored.features == {"site.cat": "IAB1", "imp.banner.w": 300}
    assert one(at=501).auction == "first"
    assert [is_test({"test": flag}) for flag in (1, "1", True, 0, None)] == [1, 1, 1, 0, 0]


def test_the_bidders_own_fields():
    scored = one(
        {"ext": own(features={"ad": 2}, bid=1.5)},
        site={"domain": "theirs"},
        ext=own(features={"ad": 1, "site.domain": "ours"}, campaign=9, value=2, exchange="x"),
    )
    assert scored.features == {"ad": 2, "site.domain": "ours", "campaign": 9}
    assert (scored.id, scored.bid, scored.value) == ("x:r:1", 1.5, 2)
    assert one({"ext": own(id="mine")}).id == "mine"


@pytest.mark.parametrize("regs", [{"coppa": 1}, {"gdpr": 1}, {"ext": {"gdpr": "1"}}])
def test_a_privacy_flag_withholds_even_an_id_that_the_model_asks_for(tmp_path, regs):
    device = {"ifa": "abc", "geo": {"country": "DEU"}}
    assert one(device=device).features["device.ifa"] == "abc"
    assert one(device=device, regs=regs).features == {"device.geo.country": "DEU"}
    logged = read_table(jsonl(tmp_path, [{"imp": [{}], "device": device, "regs": regs}]))
    assert "device.ifa" not in logged.frame.columns


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ([], "body"),
        ({}, "imp"),
        ({"imp": [{}, 1]}, r"imp\[1\]"),
        ({"imp": [{"bidfloor": "free"}]}, r"imp\[0\].bidfloor"),
        ({"imp": [{"bidfloor": 10**400}]}, r"imp\[0\].bidfloor"),
        ({"imp": [{"ext": own(bid=-1)}]}, r"imp\[0\].ext.bidsight.bid"),
        ({"imp": [{}], "ext": own(features={"ad": {}})}, "ext.bidsight.features.ad"),
        ({"imp": [{}], "ext": own(deal="gone")}, r"imp\[0\].pmp.deals"),
        ({"imp": [{}], "id": "x" * 300}, r"imp\[0\].id"),
    ],
)
def test_errors_name_the_field(body, field):
    with pytest.raises(RequestError, match=f"^{field}:"):
        FLATTENER.requests(body)


def test_log_records_choose_their_impression_and_leave_out_tests(tmp_path):
    imps = [{"id": 1, "bidfloor": 1}, {"id": 2, "bidfloor": 2}, {"id": 3, "bidfloor": 9}]
    imps[2]["bidfloorcur"] = "EUR"
    request, result = {"id": "r", "at": 1, "imp": imps}, {"bid": 3, "price": 2.5}
    records = [
        {"request": json.dumps(request), "impid": "2", "outcome": 1, **result},
        {**request, "id": "s", "imp_id": 1, "click": 0, **result, "outcome": 0},
        {"bid_request": request, "impid": 3, "outcome": 0, **result},
        {"request": request | {"test": 1}, "impid": 1, "outcome": 1, **result},
    ]
    log = load_log(jsonl(tmp_path, records), Config())
    assert (log.floor.tolist(), log.facts.auction) == ([2, 1, 0], "first")
    assert log.facts.oddities == {
        "test requests (left out)": 1,
        "floors in another currency than USD, with no rate (left out)": 1,
    }
    with pytest.raises(InputError, match=r"line 1: .*several impressions"):
        read_table(jsonl(tmp_path, [{"request": request, **result}]))
