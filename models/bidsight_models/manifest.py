"""The manifest: everything in a bundle that is neither the graph nor the feature vocabulary."""

import msgspec

from bidsight_models.schema import Auction

FORMAT_VERSION = 1
RARE_LABEL, UNSEEN_LABEL = "(rare)", "(unseen)"


class Segment(msgspec.Struct, frozen=True):
    """A slice of traffic that online learning may correct on its own."""

    feature: str
    label: str
    start: int
    stop: int
    """A request is in the segment when one of its encoded ids lies in `range(start, stop)`."""
    share: float
    """The segment's share of the training log."""


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `manifest.json`."""

    format_version: int = FORMAT_VERSION
    version: str = ""
    """A digest of all other fields, so equal bundles have equal versions and edits show."""
    checksums: dict[str, str] = {}
    """SHA-256 of each file."""
    currency: str
    auction: Auction | None
    """The kind of auction in the log, or null where it is unknown or mixed."""
    attribution_window: float
    """Seconds after a win in which its outcome may come."""
    columns: dict[str, str]
    """The log's column for each role (`bid`, `won`, ...) that it had."""
    debiased: bool
    """Whether the log could measure the selection bias."""
    losses_known: bool
    """False for a log of wins alone that was not declared complete."""
    price_knots: tuple[float, ...]
    """The prices, CPM, at which the graph gives the market price's normal score."""
    tie_edge: float = 0.0
    """A bid beats rivals up to its amount plus this: up to half a tick, as ties are won or lost."""
    kappa: float
    """The outcome's log-odds gained for each unit of that normal score."""
    bend: tuple[float, ...] = ()
    """Log-odds on top of that at scores from −3 to 3 in steps of 0.25; empty if there are none."""
    bid_tolerance: float = 0.01
    """The share of the best surplus that `best_bid` gives up for a lower bid."""
    wins: int
    """How many wins the outcome models learned from."""
    outcome_rate: float
    """Outcomes for each win in the log."""
    win_rate: float
    usual_shift: tuple[float, float] = (0.0, 0.0)
    """The shifts of outcome log-odds and log price that online learning sees in the log itself."""
    segments: tuple[Segment, ...]
    outputs: dict[str, str]
    """What each output of the graph means."""
