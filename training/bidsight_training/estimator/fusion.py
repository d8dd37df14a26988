"""The trained networks joined into one table and one hidden layer, with linear heads on top.

ONNX Runtime spends more on starting an operation than on its arithmetic, so whatever is linear is
multiplied out here, once.
"""

from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bidsight_models.arrays import Floats
from bidsight_training.estimator.basis import Basis
from bidsight_training.estimator.clicks import LinearPart, OutcomeModels
from bidsight_training.estimator.interactions import InteractionNetwork
from bidsight_training.estimator.loop import tensor
from bidsight_training.estimator.prices import MAX_STRETCH, MarketNetwork


class Affine(nn.Module):
    """x · matrix + bias, as one operation."""

    matrix: Tensor
    bias: Tensor

    def __init__(self, matrix: Floats, bias: Floats | float = 0.0) -> None:
        super().__init__()
        self.register_buffer("matrix", tensor(matrix))
        self.register_buffer("bias", tensor(bias + np.zeros(matrix.shape[1])))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.matrix)


@dataclass(frozen=True)
class Heads:
    """Affine functions of the trunk's output. Each is a matrix whose last row is its bias, so
    that sums of heads are heads too."""

    one: Floats
    summaries: Floats
    stretch: Floats
    won: Floats
    base: Floats
    unknown: Floats


def head(*columns: Floats) -> Affine:
    """The module that computes these heads side by side."""
    matrix = np.hstack(columns)
    return Affine(matrix[:-1], matrix[-1])


class Bounded(NamedTuple):
    """A head that is held within `reach` of `centre`."""

    head: Floats
    reach: float = MAX_STRETCH
    centre: float = 0.0


class BoundedHeads(nn.Module):
    """Any number of bounded heads, and their exponentials, for the price of one.

    `value` holds each as a head of this module's output, and `exp` those of the default reach.
    """

    def __init__(self, one: Floats, **parts: Bounded) -> None:
        super().__init__()
        scaled = [(h - centre * one) * MAX_STRETCH / reach for h, reach, centre in parts.values()]
        self.scaled = head(*scaled)
        widths = [each.shape[1] for each in scaled] * 2
        *pieces, self.one = np.hsplit(np.eye(sum(widths) + 1), np.cumsum(widths))
        self.value: dict[str, Floats] = {}
        self.exp: dict[str, Floats] = {}
        for index, (name, (_, reach, centre)) in enumerate(parts.items()):
            self.value[name] = pieces[index] * reach / MAX_STRETCH + centre * self.one
            if reach == MAX_STRETCH:
                self.exp[name] = pieces[len(parts) + index] * np.exp(centre)

    def forward(self, activations: Tensor) -> Tensor:
        bounded = self.scaled(activations).clamp(-MAX_STRETCH, MAX_STRETCH)
        return torch.cat([bounded, bounded.exp()], dim=1)


class Trunk(nn.Module):
    """The summed table rows of a request, and the hidden units over them."""

    table: Tensor

    def __init__(self, basis: Basis, market: MarketNetwork, outcomes: OutcomeModels) -> None:
        super().__init__()
        networks: list[MarketNetwork | InteractionNetwork] = [market]
        networks += [outcomes.interactions] if outcomes.interactions else []
        tables = [network.embedding.table() for network in networks]
        learned = np.column_stack([*tables, outcomes.won.table, outcomes.base.table])
        learned, contexts = basis.with_fallbacks(learned), outcomes.crosses.contexts
        # A context's hidden unit gives its effects plus `room` to its own requests, and else 0.
        members = outcomes.crosses.table.copy()
        room = np.abs(members).sum(axis=0)
        members[contexts, np.arange(len(contexts))] += 2 * room
        learned[contexts, -2:] -= np.outer(room, [outcomes.won.gain, outcomes.base.gain])
        table = np.column_stack([learned, basis.unknown(), members])
        self.register_buffer("table", tensor(table))

        # The trunk's output, piece by piece. Each piece is the head that gives just that piece.
        widths = [each.shape[1] for each in tables] + [1, 1, 1, members.shape[1]]
        widths += [network.hidden.out_features for network in networks] + [members.shape[1]]
        pieces = iter(np.hsplit(np.eye(sum(widths) + 1), np.cumsum(widths)))
        embedded = list(islice(pieces, len(networks)))
        won, base, unknown, counted, *hidden, crossed, one = pieces

        def through(layer: nn.Linear, *inputs: Floats) -> Floats:
            bias = 0 if layer.bias is None else one * layer.bias.numpy()
            output: Floats = np.hstack(inputs) @ layer.weight.numpy().T + bias
            return output

        layers = [through(each.hidden, own) for each, own in zip(networks, embedded, strict=True)]
        first = np.hstack([*layers, counted - room * one])
        self.hidden = Affine(first[: table.shape[1]], first[-1])
        summaries = through(market.summary, embedded[0], hidden[0])
        added: Floats = crossed.sum(axis=1, keepdims=True)
        if network := outcomes.interactions:
            added += through(network.output, hidden[1] - one * network.hidden.bias.relu().numpy())

        def log_odds(part: LinearPart, effects: Floats) -> Floats:
            slopes: Floats = summaries @ part.slopes[:, None]
            return effects + slopes + part.intercept * one + part.gain * added

        self.heads = Heads(
            one=one,
            summaries=summaries,
            stretch=through(market.stretch, embedded[0], hidden[0]),
            won=log_odds(outcomes.won, won),
            base=log_odds(outcomes.base, base),
            unknown=unknown,
        )

    def forward(self, ids: Tensor) -> Tensor:
        summed = nn.functional.embedding(ids, self.table).sum(dim=1)
        return torch.cat([summed, self.hidden(summed).relu()], dim=1)
