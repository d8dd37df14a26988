"""What training found out, for its checks, its summary and its report."""

from dataclasses import dataclass

from bidsight_models.arrays import Floats

MAX_CORRECTION = 10.0
"""No request's odds are corrected by more than this factor, either way."""


@dataclass(frozen=True)
class Bias:
    """The evidence for κ, β and the bend: how outcomes go with rival bids, and with our own."""

    estimate: Floats
    covariance: Floats
    slopes: Floats
    """The estimate as it is used: shrunk and capped."""
    bend_trust: float
    """From 0, while a straight line is the likelier, to 1 where a bend is certain."""
    gap: float
    """ln of the factor by which the market's summaries alone move the plain model's mean rate."""
    gap_error: float
    kept_gap: float
    """The gap as it is used."""

    @property
    def found(self) -> bool:
        """Whether there is enough evidence to correct anything."""
        return bool(self.slopes.any())


@dataclass(frozen=True)
class HeldOut:
    """Outcomes on held-out wins, against a model that had not seen them, and what was mended."""

    predicted: float
    observed: float
    slope: float = 1.0
    """The factor applied to the log-odds."""
    drift: float = 0.0
    """The log-odds added because the latest wins differed from the rest."""


@dataclass(frozen=True, kw_only=True)
class Findings:
    """Rates are means over all of the log's auctions, and honour `sample_weight`."""

    rows: int
    wins: int
    outcomes: int
    rate_plain: float
    """The mean `utility_won`."""
    rate_debiased: float
    """The mean `utility`."""
    correction_interval: tuple[float, float] | None
    """The 95% interval of `correction`, or None where the bias could not be measured."""
    unmeasured: str | None
    """Why it could not."""
    bias: Bias | None
    held_out: HeldOut
    effective_share: float
    """The weights' effective sample size, as a share of that of the unweighted wins."""
    extrapolated_share: float
    notes: tuple[str, ...]

    @property
    def correction(self) -> float:
        """The factor by which debiasing changes the mean rate."""
        return self.rate_debiased / self.rate_plain
