"""Decimal commas and thousands separators, as spreadsheets write them."""

from dataclasses import dataclass

import polars as pl

from bidsight_models.spelling import NO_NUMBER

_ROWS_SAMPLED = 2000
_SPACES = " \u00a0\u202f"
_WITH_COMMA = rf"^[+-]?([1-9]\d{{0,2}}([.{_SPACES}]\d{{3}})+|\d+)(,\d+)?([eE][+-]?\d+)?$"
_WITH_POINT = rf"^[+-]?([1-9]\d{{0,2}}([,{_SPACES}]\d{{3}})+|\d+)(\.\d+)?$"
# `101,205` may be a list of two codes. These can't be.
_SURELY_THOUSANDS = rf"[,{_SPACES}]0|[,{_SPACES}]\d{{3}}\.|^[+-]?\d\d?[,{_SPACES}]"


@dataclass(frozen=True)
class Notation:
    """How one file writes its numbers, and in which columns."""

    decimal_comma: bool
    columns: list[str]

    @classmethod
    def of(cls, frame: pl.DataFrame, separator: str) -> Notation:
        """Tell the notation from a file's first rows."""
        cells = {column.name: _filled(column) for column in frame.head(_ROWS_SAMPLED)}
        commas = [name for name in cells if cells[name].str.contains(_WITH_COMMA).all()]
        points = [name for name in cells if cells[name].str.contains(_WITH_POINT).all()]
        for_commas = sum(name not in points for name in commas)
        for_points = sum(name not in commas for name in points)
        # One column of `3,17` may be a list of codes, except in a file that uses semicolons.
        if for_commas > for_points and (for_commas > 1 or separator == ";"):
            return cls(True, commas)
        grouped = [name for name in points if cells[name].str.contains(_SURELY_THOUSANDS).any()]
        # `1,250` is 1.25 to many. Leave it as text unless the file shows which it means.
        return cls(False, grouped if for_points or separator == "," else [])

    def plain(self, frame: pl.DataFrame) -> pl.DataFrame:
        """The frame with its numbers written as `1234.5`."""
        pattern, grouping = (_WITH_COMMA, ".") if self.decimal_comma else (_WITH_POINT, ",")
        cell = pl.col(self.columns).str.strip_chars()
        plain = cell.str.replace_all(f"[{grouping}{_SPACES}]", "").str.replace(",", ".")
        return frame.with_columns(pl.when(cell.str.contains(pattern)).then(plain).otherwise(cell))


def _filled(column: pl.Series) -> pl.Series:
    cells = column.drop_nulls().str.strip_chars()
    return cells.filter(~cells.str.to_lowercase().is_in(NO_NUMBER))
