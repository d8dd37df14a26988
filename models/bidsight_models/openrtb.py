"""OpenRTB 2.5 and 2.6 bid requests as scoring requests, for the service and for logs alike.

What the exchange wrote is read leniently. What the bidder added in `ext.bidsight` is checked.
"""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import msgspec

from bidsight_models import spelling
from bidsight_models.encoder import Block, Encoder
from bidsight_models.errors import RequestError
from bidsight_models.privacy import is_personal
from bidsight_models.schema import (
    MAX_AMOUNT,
    Amount,
    Auction,
    FeatureValue,
    ScoreRequest,
    name_field,
)

Object = dict[str, Any]

MAX_ID_LENGTH = 256
_KINDS: dict[str | None, Auction] = {"1": "first", "2": "second", "3": "first"}
_FIXED_PRICE = "3"
_PRIVACY_FLAGS = ("regs.coppa", "regs.gdpr", "regs.ext.gdpr", "device.dnt", "device.lmt")
_TERMS = {"id", "at", "test", "imp", "imp.id", "imp.bidfloor", "imp.bidfloorcur"}
_NO_FEATURES = {*_TERMS, "ext.bidsight", "imp.ext.bidsight", "imp.pmp.deals.bidfloor"}


class Own(msgspec.Struct, omit_defaults=True):
    """`ext.bidsight`. An impression's fields override the request's."""

    features: dict[str, FeatureValue] = {}
    id: str | int | None = None
    exchange: str | int | None = None
    deal: str | int | None = None
    bid: Amount | None = None
    value: Amount | None = None
    max_bid: Amount | None = None
    floor: Amount | None = None
    auction: Auction | None = None
    rates: dict[str, Annotated[float, msgspec.Meta(gt=0, le=MAX_AMOUNT)]] = {}
    """What one unit of each other currency is worth in the model's."""


_NOTHING = Own()


class Impression(NamedTuple):
    """One impression with its terms worked out."""

    imp: Object
    own: Own
    id: str | None
    floor: float | None
    """In the model's currency. None where it is in another, and no rate was given."""
    at: str | None
    """The auction type, as stated."""

    @property
    def auction(self) -> Auction | None:
        return self.own.auction or _KINDS.get(self.at)


def is_test(request: Object) -> bool:
    """Whether the request is test traffic, which must not be learned from."""
    return _is_set(request.get("test"))


class Flattener:
    """Reads one model's features from bid requests."""

    def __init__(self, encoder: Encoder, currency: str) -> None:
        self._currency = currency
        self._personal = [name for name in encoder.names if is_personal(name)]
        self._request_paths: list[tuple[str, list[str], Block]] = []
        self._imp_paths: list[tuple[str, list[str], Block]] = []
        for name, block in zip(encoder.names, encoder.blocks, strict=True):
            if name.startswith("imp."):
                self._imp_paths.append((name, name.split(".")[1:], block))
            else:
                self._request_paths.append((name, name.split("."), block))

    def requests(
        self, request: Any, value: float | None = None, exchange: str | None = None
    ) -> list[ScoreRequest]:
        """A scoring request for each impression. `ext.bidsight` overrides the two defaults."""
        found = impressions(request, self._currency, exchange)
        shared = _read(request, self._request_paths)
        withheld = self._personal if self._personal and _wants_privacy(request) else ()
        scored = []
        for impression in found:
            imp, own, name, floor, at = impression
            features = shared | _read(imp, self._imp_paths)
            if "imp.bidfloor" in features:
                features["imp.bidfloor"] = _floor(imp, "imp", self._currency, own)
            for personal in withheld:
                features.pop(personal, None)
            features |= own.features
            # Shading as at first price is the safe way to bid under rules that we don't know.
            auction = impression.auction or ("first" if at else "second")
            if floor is None:
                scored.append(ScoreRequest(features, name, auction=auction))
                continue
            max_bid = own.max_bid
            if at == _FIXED_PRICE and floor:
                max_bid = floor if max_bid is None else min(floor, max_bid)
            worth = value if own.value is None else own.value
            scored.append(
                ScoreRequest(features, name, own.bid, worth, floor or None, max_bid, auction)
            )
        return scored


def all_features(request: Object, impression: Impression) -> Object:
    """Every field that could be a feature, by its path. `Flattener` reads the same values."""
    paths = [(path, request, path.split(".")) for path in _paths(request, "")]
    paths += [
        (path, impression.imp, path.split(".")[1:]) for path in _paths(impression.imp, "imp.")
    ]
    private = _wants_privacy(request)
    features = {
        path: _at(root, keys) for path, root, keys in paths if not (private and is_personal(path))
    }
    return features | impression.own.features


def impressions(
    request: Any, currency: str, exchange: str | None = None, deal: Any = None
) -> list[Impression]:
    """The request's impressions. `exchange` and `deal` apply where `ext.bidsight` names none."""
    if not isinstance(request, dict):
        raise RequestError("body: expected an OpenRTB bid request, which is a JSON object")
    imps = request.get("imp")
    imps = [imps] if isinstance(imps, dict) else imps
    if not isinstance(imps, list) or not imps:
        raise RequestError("imp: expected a list of one or more impressions")
    shared = _own(request, "")
    found, taken = [], set()
    for number, imp in enumerate(imps):
        place = f"imp[{number}]"
        if not isinstance(imp, dict):
            raise RequestError(f"{place}: expected an object")
        added = _own(imp, f"{place}.")
        own = _merged(shared, added)
        imp_id = _text(imp.get("id")) or str(number + 1)
        imp_id = f"{imp_id}.{number + 1}" if imp_id in taken else imp_id
        taken.add(imp_id)
        name = _text(added.id)
        if name is None and (request_id := _text(shared.id) or _text(request.get("id"))):
            prefix = _text(own.exchange) or exchange
            name = f"{prefix}:{request_id}:{imp_id}" if prefix else f"{request_id}:{imp_id}"
        if name is not None and len(name) > MAX_ID_LENGTH:
            raise RequestError(f"{place}.id: the result's id would pass {MAX_ID_LENGTH} characters")
        floor, at = _floor(imp, place, currency, own), _code(request.get("at"))
        if "pmp" in imp or own.deal is not None:
            terms = _deal_terms(imp, place, currency, own, _text(own.deal) or _text(deal), floor)
            floor, at = terms[0], terms[1] or at
        found.append(Impression(imp, own, name, floor if own.floor is None else own.floor, at))
    return found


def _own(holder: Object, place: str) -> Own:
    ext = holder.get("ext")
    given = ext.get("bidsight") if isinstance(ext, dict) else None
    if given is None:
        return _NOTHING
    if not isinstance(given, dict):
        raise RequestError(f"{place}ext.bidsight: expected an object")
    loose = {key: value for key, value in given.items() if key not in Own.__struct_fields__}
    if loose and isinstance(features := given.get("features", {}), dict):
        given = given | {"features": loose | features}
    try:
        return msgspec.convert(given, Own)
    except msgspec.ValidationError as error:
        raise RequestError(f"{place}ext.bidsight.{name_field(error, Own, given)}") from None


def _merged(shared: Own, added: Own) -> Own:
    if added is _NOTHING:
        return shared
    changes = {k: v for k, v in msgspec.structs.asdict(added).items() if v is not None}
    changes |= {"features": shared.features | added.features, "rates": shared.rates | added.rates}
    return msgspec.structs.replace(shared, **changes)


def _floor(holder: Object, place: str, currency: str, own: Own) -> float | None:
    """An impression's or a deal's floor in the model's currency, or None for want of a rate."""
    floor = holder.get("bidfloor")
    if type(floor) is not float:
        try:
            floor = spelling.number(spelling.category(floor) or "")
        except ValueError:
            cause = f"expected a number, got {floor!r:.60}"
            raise RequestError(f"{place}.bidfloor: {cause}") from None
    if not floor > 0:
        return 0.0
    stated = (_text(holder.get("bidfloorcur")) or "USD").upper()
    if stated != currency.upper():
        rate = own.rates.get(stated) or own.rates.get(stated.lower())
        if rate is None:
            return None
        floor *= rate
    if floor > MAX_AMOUNT:
        raise RequestError(f"{place}.bidfloor: expected at most {MAX_AMOUNT:g}")
    return float(floor)


def _deal_terms(
    imp: Object, place: str, currency: str, own: Own, wanted: str | None, floor: float | None
) -> tuple[float | None, str | None]:
    """The floor and auction type under the wanted deal or, in a private auction, the cheapest."""
    pmp = imp.get("pmp")
    pmp = pmp if isinstance(pmp, dict) else {}
    if wanted is None and not _is_set(pmp.get("private_auction")):
        return floor, None
    deals = pmp.get("deals")
    terms = []
    for number, deal in enumerate(deals if isinstance(deals, list) else [deals]):
        if isinstance(deal, dict) and wanted in (None, _text(deal.get("id"))):
            own_floor = deal.get("bidfloor") is not None
            where = f"{place}.pmp.deals[{number}]"
            least = _floor(deal, where, currency, own) if own_floor else floor
            terms.append((least, _code(deal.get("at"))))
    if not terms and wanted is not None:
        raise RequestError(f"{place}.pmp.deals: there is no deal {wanted[:60]!r}")
    return min(terms, key=lambda term: (term[0] is None, term[0] or 0), default=(floor, None))


def _read(root: Object, paths: list[tuple[str, list[str], Block]]) -> Object:
    """The features at these paths. A value of a wrong type is mended or left out."""
    features = {}
    for name, keys, block in paths:
        value: Any = root
        try:
            for key in keys:
                if (value := value.get(key)) is None:
                    break
        except AttributeError:
            value = []  # The path leads through something else than objects.
        if type(value) is list or type(value) is dict:
            value = _at(root, keys)
            if value is not None and block.feature.kind != "list":
                value = value[0] if value else None
        if value is None:
            continue
        if block.feature.kind == "number" and type(value) is str:
            try:
                block.row(value)
            except ValueError:
                continue
        features[name] = value
    return features


def _at(value: Any, keys: list[str]) -> Any:
    """What lies at a path. A path through an array gives a list of all that it leads to."""
    for depth, key in enumerate(keys):
        if type(value) is dict:
            value = value.get(key)
        elif type(value) is list:
            found = [_at(item, keys[depth:]) for item in value if type(item) is dict]
            lists = (item if type(item) is list else [item] for item in found)
            return [item for items in lists for item in items if item is not None] or None
        else:
            return None
    if type(value) is list:
        return [item for item in value if isinstance(item, str | int | float)]
    return None if type(value) is dict else value


def _paths(holder: Object, prefix: str) -> Iterator[str]:
    for key, value in holder.items():
        path = prefix + key
        if path in _NO_FEATURES or "." in key:
            continue
        inner = [item for item in (value if type(value) is list else [value]) if type(item) is dict]
        if not inner:
            yield path
        yield from dict.fromkeys(found for item in inner for found in _paths(item, f"{path}."))


def _wants_privacy(request: Object) -> bool:
    return any(_is_set(_at(request, path.split("."))) for path in _PRIVACY_FLAGS)


def _is_set(flag: Any) -> bool:
    return _code(flag) == "1"


def _code(value: Any) -> str | None:
    return None if value is None or isinstance(value, list | dict) else spelling.category(value)


def _text(value: Any) -> str | None:
    """An id exactly as a notice's macro will give it."""
    return value or None if type(value) is str else _code(value)
