"""From files or a frame to a checked and encoded bid log."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bidsight_models.arrays import Ints
from bidsight_models.columnar import check_features, encode_batch
from bidsight_models.encoder import Encoder
from bidsight_models.errors import InputError
from bidsight_models.reading import cells
from bidsight_models.reading.jsonlines import TEST_COLUMN
from bidsight_models.roles import LOG_ROLES, find_column, find_roles
from bidsight_models.spelling import fold
from bidsight_models.tables import Batch, Sources, read_batches
from bidsight_training.bidlog import BidLog, LogFacts
from bidsight_training.config import Config
from bidsight_training.intake.auctions import Auctions, missing_column, read_rows
from bidsight_training.intake.choosing import choose_features
from bidsight_training.intake.disk import Arrays, Spool, scratch


@dataclass
class _Layout:
    """What the files of a log hold between them."""

    sources: dict[str, None] = field(default_factory=dict)
    names: dict[str, None] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    role_names: set[str] = field(default_factory=set)
    oddities: Counter[str] = field(default_factory=Counter)

    @property
    def source(self) -> str:
        first, *others = self.sources
        return f"{first} (with {len(others)} more)" if others else first

    def add(self, batch: Batch, roles: dict[str, str]) -> None:
        self.sources[batch.source] = None
        self.names |= dict.fromkeys(batch.frame.columns)
        self.roles = roles | self.roles
        self.role_names.update(roles.values())
        self.oddities.update(batch.oddities)

    def column(self, name: str) -> str:
        if (found := find_column(name, self.names)) is None:
            raise InputError(
                f"{self.source} has no column {name!r}; its columns are {', '.join(self.names)}."
            )
        return found


def load_log(
    sources: Sources,
    config: Config,
    *,
    encoder: Encoder | None = None,
    numbers: Sequence[str] = (),
    groups: Sequence[str] = (),
) -> BidLog:
    """Read, check and encode a log, choosing its features unless an `encoder` is given.

    The columns in `numbers` come back in `extra` as floats, and are no features. Those in `groups`
    come back there as codes, and may be features too.
    """
    with scratch() as stack:
        spool, logged, layout = Spool(stack), Arrays(stack), _Layout()
        for batch in read_batches(sources, config.currency):
            batch = _real_rows(batch)
            roles = _roles(batch, config, [*numbers, *(encoder.names if encoder else ())])
            layout.add(batch, roles)
            if batch.frame.height:
                logged.append(read_rows(batch, roles, config))
                spool.append(batch)
        rows = logged.finish()
        if not rows:
            raise InputError(f"{layout.source} has no rows. Export the log again.")
        auctions = Auctions(rows, config, layout.source)
        extras = {name: layout.column(name) for name in (*numbers, *groups)}
        left_out: dict[str, str] = {}
        if encoder is None:
            _check_for_training(auctions, layout, config)
            stated = {layout.column(name): kind for name, kind in config.features.items()}
            taken = {name for name in layout.role_names if stated.get(name, "ignore") == "ignore"}
            taken.update(map(layout.column, numbers))
            names = [name for name in layout.names if name not in taken]
            features, left_out, oddities, doubts = choose_features(spool, names, rows, config)
            auctions.oddities += oddities
            auctions.doubts += doubts
            encoder = Encoder(features)
        else:
            absent = check_features(encoder, layout.source, layout.names)
            auctions.oddities.update(dict.fromkeys(absent, len(rows["bid"])))
        encoded = Arrays(stack)
        codes: dict[str, dict[str, int]] = {name: {} for name in groups}
        for batch in spool:
            parts = {name: _extra(batch, extras[name], codes.get(name)) for name in extras}
            encoded.append({"": encode_batch(encoder, batch), **parts})
        extra = encoded.finish()
    counted, doubted = dict(layout.oddities + auctions.oddities), tuple(auctions.doubts)
    return BidLog(
        encoder=encoder,
        facts=LogFacts(layout.roles, auctions.kind, left_out, counted, doubted, auctions.ticks),
        ids=extra.pop(""),
        bid=rows["bid"],
        won=rows["won"],
        price=rows["price"],
        outcome=rows["outcome"],
        floor=rows["floor"],
        weight=rows["weight"],
        time=rows.get("time"),
        extra=extra,
        labels={name: tuple(labels) for name, labels in codes.items()},
    )


def _real_rows(batch: Batch) -> Batch:
    if TEST_COLUMN in batch.frame.columns:
        batch = batch.without(batch.frame[TEST_COLUMN].is_not_null(), "test requests (left out)")
    terms = [name for name in batch.frame.columns if name.startswith("ext.bidsight.")]
    return replace(batch, frame=batch.frame.drop(terms)).without_empty_rows()


def _roles(batch: Batch, config: Config, features: Collection[str]) -> dict[str, str]:
    if unknown := config.columns.keys() - set(LOG_ROLES):
        raise InputError(f"[columns] takes {', '.join(LOG_ROLES)}, but not {min(unknown)!r}.")
    ignored = {fold(name) for name, kind in config.features.items() if kind == "ignore"}
    names = [name for name in batch.frame.columns if fold(name) not in ignored]
    found = find_roles(names, config.columns, [*config.features, *features])
    return {role: found[role] for role in LOG_ROLES if role in found}


def _check_for_training(auctions: Auctions, layout: _Layout, config: Config) -> None:
    source, rows, window = layout.source, auctions.rows, config.attribution_window
    for name in config.columns.values():
        layout.column(name)
    for name in map(layout.column, config.features):
        late = name in (layout.roles.get(role) for role in ("won", "price", "outcome"))
        if late:
            raise InputError(
                f"{name!r} is known only after the auction. Take it out of [features]."
            )
    if "price" not in layout.roles and auctions.kind != "first":
        remedy = " For a first-price log with no market prices, pass --auction first."
        raise missing_column("price", source, list(layout.names), remedy)
    blank = np.isnan(rows["price"]) & np.isnan(rows["outcome"])
    if "won" not in layout.roles and blank.sum() > auctions.open_windows + len(blank) / 20:
        remedy = " Without it every row is a win, but many have neither a price nor an outcome."
        raise missing_column("won", source, list(layout.names), remedy)
    if not rows["won"].any():
        raise InputError(f"{source} has no wins, so it shows no outcomes. Use a longer log.")
    if auctions.open_windows and not (rows["outcome"] == 1).any():
        span = np.ptp(rows["time"])
        raise InputError(
            f"{source} has no clicks or other outcomes before its last {window}, and the "
            f"{auctions.open_windows:,} wins since then had their attribution window open. "
            f"Its times, in column {layout.roles['timestamp']!r}, span {span:,.0f}s. "
            "Use a longer log or a shorter --attribution-window (0s if all outcomes are in)."
        )
    column = layout.roles["outcome"]
    if not (rows["outcome"] == 1).any():
        raise InputError(
            f"{source} has no clicks or other outcomes: column {column!r} is never 1. "
            "Join the outcomes to the wins, or use a longer log."
        )
    if not (rows["outcome"] == 0).any():
        raise InputError(f"{source}: column {column!r} is 1 on every win. Add the other wins too.")


def _extra(batch: Batch, name: str, codes: dict[str, int] | None) -> np.ndarray:
    """A column as numbers or, given the `codes` so far, as codes."""
    if name not in batch.frame.columns:
        raise InputError(f"{batch.source} has no column {name!r}.")
    if codes is None:
        return cells.numbers(batch, name)
    labels = cells.categories(cells.single(batch, name)).fill_null("")
    distinct = labels.unique(maintain_order=True)
    found = [codes.setdefault(label, len(codes)) for label in distinct]
    coded: Ints = labels.replace_strict(distinct, found).to_numpy()
    return coded
