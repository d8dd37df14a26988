"""Lengths of time, as options and configuration files spell them."""

import re

from bidsight_models.errors import InputError

SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}

_PART = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?) *(ms|min|s|m|h|d) *")


def parse_duration(text: str) -> float:
    """The seconds in `500ms`, `45s`, `30m`, `1h30m` or `7d`. A bare number is seconds."""
    spelled = text.strip().lower()
    if spelled[-1:].isdigit() and spelled.replace(".", "").isdigit():
        spelled += "s"
    if not spelled or _PART.sub("", spelled):
        raise InputError(f"{text!r} is not a length of time. Write it as 45s, 30m, 2h or 7d.")
    return sum(float(amount) * SECONDS[unit] for amount, unit in _PART.findall(spelled))
