"""How the rows of the lookup table are tied together while they are learned.

A category's row is free. The bins of a number are sums of a few ramps, so that neighbours share
their evidence. Once trained, both are plain rows of one table.
"""

import numpy as np
import scipy.sparse
import torch
from scipy.special import ndtri
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from bidsight_models.arrays import Floats, Ints
from bidsight_models.encoder import Encoder
from bidsight_models.features import FIRST_VALUE, MISSING, PADDING, RARE, UNSEEN, Feature
from bidsight_training.bidlog import BidLog
from bidsight_training.estimator.loop import tensor
from bidsight_training.sampling import count_ids

_RAMP_EDGES = np.linspace(-2.7, 2.7, 10)
_ENOUGH_RARE_ROWS = 50


class Basis:
    """The linear map from coefficients to table rows, for the features of a log."""

    def __init__(self, log: BidLog) -> None:
        self.encoder: Encoder = log.encoder
        self.counts = count_ids(log).astype(np.float64)
        self._log_rows = len(log)
        self.free = np.arange(self.encoder.rows) != PADDING
        """Which rows have a coefficient of their own."""
        self.owner = np.zeros(self.encoder.rows, np.intp)
        """Each row's feature."""
        curves, curve_groups = [scipy.sparse.csr_array((1, 0))], []
        features = len(self.encoder.features)
        for index, (feature, block) in enumerate(self._blocks()):
            self.owner[block] = index
            if feature.kind != "number":
                curves.append(scipy.sparse.csr_array((feature.size, 0)))
                continue
            ramps = _ramps(self.counts[block])
            curves.append(scipy.sparse.csr_array(ramps.reshape(feature.size, -1)))
            self.free[block][FIRST_VALUE:] = feature.whole
            trend = features + 2 * index
            curve_groups += [trend] + [trend + 1] * (ramps.shape[1] - 1)
        self.curves = scipy.sparse.csr_array(scipy.sparse.block_diag(curves))
        own = scipy.sparse.eye_array(self.encoder.rows, format="csc")[:, self.free]
        self.matrix = scipy.sparse.csr_array(scipy.sparse.hstack([own, self.curves]))
        self.groups: Ints = np.append(self.owner[self.free], np.array(curve_groups, np.intp))
        """Coefficients of one group share a prior variance."""

    def with_fallbacks(self, table: Floats) -> Floats:
        """Fill the rows that training never met.

        An unseen value is taken to be like the rare ones. Where those were few, and for a missing
        value that was never missing, the row is the log's average.
        """
        table = table.copy()
        for feature, block in self._blocks():
            rows, counts = table[block], self.counts[block]
            average = counts @ rows / self._log_rows
            usual = 0 if feature.kind == "list" else average
            rows[UNSEEN] = rows[RARE] if counts[RARE] >= _ENOUGH_RARE_ROWS else usual
            rows[(counts == 0) & self.free[block]] = rows[UNSEEN]
            if not counts[MISSING]:
                rows[MISSING] = average
        return table

    def by_feature(self, table: Floats) -> scipy.sparse.csr_array:
        """Each column of the `table` split into one for every feature, with its rows alone."""
        blocks = [np.zeros((1, 0)), *(table[block] for _, block in self._blocks())]
        return scipy.sparse.block_diag([scipy.sparse.csr_array(each) for each in blocks], "csr")

    def unknown(self) -> Floats:
        """1 in the rows that stand for a missing or unseen value."""
        flags = np.zeros(self.encoder.rows)
        flags[[block.start + row for _, block in self._blocks() for row in (MISSING, UNSEEN)]] = 1
        return flags

    def _blocks(self) -> list[tuple[Feature, slice]]:
        pairs = zip(self.encoder.features, self.encoder.offsets, strict=True)
        return [(feature, slice(start, start + feature.size)) for feature, start in pairs]


def _ramps(counts: Floats) -> Floats:
    """A trend and centred ramps over the normal score of each bin's rank."""
    share = (counts[FIRST_VALUE:] + 0.5) / (counts[FIRST_VALUE:] + 0.5).sum()
    score = ndtri(share.cumsum() - share / 2)[:, None]
    ramps = np.hstack([score, ((score - _RAMP_EDGES[:-1]) / np.diff(_RAMP_EDGES)).clip(0, 1)])
    return np.vstack([np.zeros((FIRST_VALUE, ramps.shape[1])), ramps - share @ ramps])


class Embedding(nn.Module):
    """The sum of the table rows of a request's features. It starts at zero, the prior's mean."""

    mask: Tensor
    ramps: Tensor
    ramp_row: Tensor
    number_slots: Tensor

    def __init__(self, basis: Basis, width: int) -> None:
        super().__init__()
        features = basis.encoder.features
        kinds = np.repeat([each.kind for each in features], [each.slots for each in features])
        curved = np.flatnonzero(np.diff(basis.curves.indptr))
        ramp_row = np.zeros(len(basis.free), np.int32)
        ramp_row[curved] = np.arange(1, len(curved) + 1)
        buffers = {
            "mask": basis.free.astype(np.int32) * np.arange(len(basis.free), dtype=np.int32),
            "ramps": basis.curves[np.append(PADDING, curved)].toarray(),
            "ramp_row": ramp_row,
            "number_slots": np.flatnonzero(kinds == "number"),
        }
        for name, array in buffers.items():
            self.register_buffer(name, tensor(array), persistent=False)
        self.rows = nn.Parameter(torch.zeros(len(basis.free), width))
        self.curves = nn.Parameter(torch.zeros(basis.curves.shape[1], width))

    def forward(self, ids: Tensor) -> Tensor:
        summed: Tensor = _SumRows.apply(self.rows, self.mask[ids])
        bins = self.ramp_row[ids[:, self.number_slots]]
        return summed + _SumRows.apply(self.ramps @ self.curves, bins)  # type: ignore[no-any-return]

    @torch.no_grad()
    def table(self) -> Floats:
        """Every row, with the ramps multiplied out."""
        return (self.rows[self.mask] + (self.ramps @ self.curves)[self.ramp_row]).cpu().numpy()


class _SumRows(torch.autograd.Function):
    """`embedding_bag` with a backward pass that does not sort, and none for the padding row."""

    @staticmethod
    def forward(context: torch.autograd.function.FunctionCtx, table: Tensor, ids: Tensor) -> Tensor:
        context.save_for_backward(table, ids)
        if not ids.shape[1]:
            return table.new_zeros(len(ids), table.shape[1])
        return embedding_bag(ids, table, mode="sum")

    @staticmethod
    def backward(context, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[no-untyped-def]
        table, ids = context.saved_tensors
        total = torch.zeros_like(table)
        gradient = gradient.contiguous()
        for column in ids.T.long():
            total.index_add_(0, column, gradient)
        total[PADDING] = 0
        return total, None
