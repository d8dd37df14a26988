"""The settings of simulated markets."""

from dataclasses import dataclass

from bidsight_models.schema import Auction


@dataclass(frozen=True, kw_only=True)
class World:
    """A market in which a signal z, missing from the log, moves both outcomes and rival bids."""

    about: str
    outcome_rate: float = 0.018
    signal: float = 0.9
    """The outcome's log-odds gained for each standard deviation of z."""
    rivals_know: float = 0.6
    """The correlation of z with the log price, given the features."""
    we_know: float = 0.0
    """The correlation of z with our own bid's jitter."""
    signal_share: float | None = None
    """If set, z is on for this share of users and off for the others. Otherwise it is normal."""
    skewed: bool = False
    """Whether the log price has a long upper tail."""
    price_spread: float = 0.65
    jitter: float = 0.6
    """The standard deviation of our log bid, given the features."""
    win_rate: float = 1 / 3
    feature_prices: float = 1.0
    """How strongly the features move prices and bids. At 0 they don't."""
    floor_share: float = 0.0
    auction: Auction = "second"
    """At first price the log holds no market prices."""


WORLDS = {
    "informed": World(about="Rivals know something"),
    "unbiased": World(about="They know nothing", rivals_know=0),
    "opposite": World(about="Their signal points the other way", rivals_know=-0.6),
    "skewed": World(about="Skewed prices", skewed=True),
    "retargeting": World(about="An on/off signal", signal_share=0.25),
    "first-price": World(about="First price, no prices seen", auction="first"),
    "rare": World(about="Rare clicks", outcome_rate=0.003),
    "own-signal": World(about="Our own bid used a hidden signal", we_know=0.5),
    "floors": World(
        about="Rivals know something, and half the auctions have a floor", floor_share=0.5
    ),
    "random-wins": World(about="Wins are drawn at random", rivals_know=0, feature_prices=0),
}


@dataclass(frozen=True, kw_only=True)
class Shift:
    """A change of the market in the segment where `feature` has `value`."""

    feature: str
    value: str
    odds: float = 1.0
    """The factor on the outcome's odds."""
    price: float = 1.0
    """The factor on rival bids."""
