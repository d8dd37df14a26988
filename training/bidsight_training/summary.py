"""How a log was read and what training found, in plain words."""

import numpy as np

from bidsight_training.bidlog import BidLog
from bidsight_training.findings import Findings


def describe_log(log: BidLog) -> str:
    """The decisions that reading the log took, one to a line."""
    facts, wins = log.facts, np.count_nonzero(log.won)
    lines = [
        f"Read {len(log):,} bids: {wins:,} won ({wins / len(log):.1%}), "
        f"{np.count_nonzero(log.outcome == 1):,} with an outcome.",
        "Columns: "
        + ", ".join(
            role if role == name else f"{role} = {name}" for role, name in facts.columns.items()
        ),
        f"Auction: {facts.auction} price"
        if facts.auction
        else "Auction: unknown or mixed, so a request with `value` must give `auction`",
    ]
    if ticks := facts.ticks:
        lines.append(f"Prices: in steps of {ticks.size:g}, with {ticks.ties_won:.0%} of ties won")
    for kind, title in (("category", "Categories"), ("number", "Numbers"), ("list", "Lists")):
        if names := [feature.name for feature in log.encoder.features if feature.kind == kind]:
            lines.append(f"{title}: {', '.join(names)}")
    lines += [f"Left out: {name} ({reason})" for name, reason in facts.left_out.items()]
    lines += [f"Counted: {count:,} {phrase}" for phrase, count in facts.oddities.items()]
    lines += [f"Warning: {doubt}" for doubt in facts.doubts]
    return "\n".join(lines)


def describe_findings(findings: Findings) -> str:
    """The verdict, then the checks, one to a line."""
    held = findings.held_out
    lines = [
        verdict(findings),
        f"Held-out wins had {held.observed:,.0f} outcomes, and the model expected "
        f"{held.predicted:,.0f}.",
    ]
    if held.drift:
        lines.append(
            f"The latest wins differ from the rest, so all rates follow them: "
            f"{np.expm1(held.drift):+.0%}."
        )
    lines += [
        f"The importance weights keep {findings.effective_share:.0%} of the wins' sample size.",
        f"For {findings.extrapolated_share:.0%} of the auctions, the top of the price interval "
        "lies above the bids in the log.",
        *findings.notes,
    ]
    return "\n".join(lines)


def verdict(findings: Findings) -> str:
    """How large the selection bias was."""
    plain, debiased = _percent(findings.rate_plain), _percent(findings.rate_debiased)
    if findings.correction_interval is None:
        return (
            f"The selection bias could not be measured: {findings.unmeasured}. "
            f"`utility` is the plain model's, {plain} on average, and `debiased` is false."
        )
    low, high = (end - 1 for end in findings.correction_interval)
    correction = f"{findings.correction - 1:+.1%} (95% interval {low:+.1%} to {high:+.1%})"
    if findings.bias is None or not findings.bias.found:
        return (
            f"The log shows no clear selection bias, so the outcome rate stays at {plain}: "
            f"a correction of {correction}."
        )
    error = findings.rate_plain / findings.rate_debiased - 1
    verb = "may be" if low < 0 < high else "is"
    return (
        f"A model trained on wins alone {verb} {abs(error):.0%} too "
        f"{'low' if error < 0 else 'high'} here. Over all auctions it predicts an outcome rate of "
        f"{plain}, and the debiased rate is {debiased}: a correction of {correction}."
    )


def _percent(rate: float) -> str:
    return f"{np.format_float_positional(100 * rate, 3, fractional=False, trim='-')}%"
