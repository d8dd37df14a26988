"""How names and values may be spelled. Files, frames and requests all follow these rules."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress

import msgspec
import numpy as np

FLAGS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y"), "1"),
    **dict.fromkeys(("0", "false", "f", "no", "n"), "0"),
}
NO_NUMBER = frozenset(("", "-", "na", "n/a", "#n/a", "nan", "none", "null", "<na>", "\\n"))
"""What stands for an absent number, in lower case. In a category these are ordinary values."""
ITEM_GAP = "[,;|]"
UNUSUAL = r"^$|^[^!-~]|[^!-~]$|[^ -~]|\.0+$|^(?i:true|false)$"
"""Matches every text that `category` would change."""

_NUMBER = re.compile(r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity|nan)", re.I)
_WHOLE_DECIMAL = re.compile(r"(0|-?[1-9][0-9]*)\.0+")
_ITEM_GAP = re.compile(ITEM_GAP)
_PRINTED_ITEM_GAP = re.compile(r"""[,;|]|(?<=['"0-9])\s+(?=['"0-9])""")


def fold(name: str) -> str:
    """What is compared of a column's name: `Slot Width` matches `slot_width`."""
    return "".join(name.split()).replace("_", "").replace("-", "").casefold()


def column_name(name: str) -> str:
    """A name that Polars can work with. It would take `^a$` for a pattern, but not `^a$_`."""
    return f"{name}_" if name.startswith("^") and name.endswith("$") else name


def category(value: object) -> str | None:
    """The one spelling of a category, or None for a missing one.

    `7`, `7.0` and `"7"` give `"7"`, and `true` gives `"1"`. `007` and `NA` stay as they are.
    """
    if isinstance(value, str):
        text = (value if value.isascii() else unicodedata.normalize("NFKC", value)).strip()
        if text[-1:] == "0" and (whole := _WHOLE_DECIMAL.fullmatch(text)):
            return whole[1]
        if len(text) in (4, 5) and text.lower() in ("true", "false"):
            return FLAGS[text.lower()]
        return text or None
    if isinstance(value, np.generic):
        return category(value.item())
    if isinstance(value, int):
        return str(int(value))
    if isinstance(value, float):
        return None if value != value else str(int(value) if value.is_integer() else value)
    if value is None:
        return None
    raise ValueError(f"expected a category (text or a number), got {type(value).__name__}")


def number(text: str) -> float:
    """The number that a text spells, or NaN where it says that there is none."""
    if _NUMBER.fullmatch(text):
        return float(text)
    if text.lower() in NO_NUMBER:
        return np.nan
    raise ValueError(f"expected a number, got {text[:40]!r}")


def items(value: object) -> list[str] | None:
    """The categories in a list, a JSON array or text such as `a,b` or `a|b`. None if missing."""
    parts: Iterable[object]
    if isinstance(value, list | tuple | np.ndarray):
        parts = value
    elif (text := category(value)) is None or text.lower() == "null":
        return None
    else:
        parts = _split(text)
    return [item for item in map(category, parts) if item is not None]


def _split(text: str) -> Iterable[object]:
    if text[0] + text[-1] not in ("[]", "{}"):
        return _ITEM_GAP.split(text)
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=list[str | int | float | bool | None])
    # As Python, NumPy or a database prints a list.
    return [part.strip(" '\"") for part in _PRINTED_ITEM_GAP.split(text[1:-1])]
