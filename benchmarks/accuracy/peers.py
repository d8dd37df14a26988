"""The peers from other libraries: LightGBM for outcomes, Kaplan-Meier and XGBoost for prices.

`python -m benchmarks.accuracy.tuning` chose their settings.
"""

import lightgbm
import numpy as np
import xgboost
from scipy.special import expit, ndtr
from scipy.stats import CensoredData, ecdf

from bidsight_models.encoder import Encoder
from bidsight_models.features import FIRST_VALUE
from bidsight_training.bidlog import BidLog

LIGHTGBM = "LightGBM on wins"
LIGHTGBM_SIMULATED = {"num_leaves": 2, "cat_smooth": 100, "max_cat_to_onehot": 4}
LIGHTGBM_REAL = {"num_leaves": 16, "cat_smooth": 100, "max_cat_to_onehot": 4096}
XGBOOST = {"max_depth": 4, "aft_loss_distribution": "normal", "aft_loss_distribution_scale": 0.65}
_NOISE_CDF = {"normal": ndtr, "logistic": expit}


def tree_features(encoder: Encoder, ids):
    """The encoded features as trees want them, and which columns are categories.

    A number is its bin's rank. Whole numbers may be codes, so they are categories as well. A list
    has a column for each item.
    """
    columns, categorical, slot = [], [], 0
    for feature, offset in zip(encoder.features, encoder.offsets, strict=True):
        codes = ids[:, slot : slot + feature.slots] - offset
        slot += feature.slots
        kinds = {}
        if feature.kind == "list":
            kinds[False] = [(codes == item).any(axis=1) for item in range(feature.size)]
        if feature.kind == "number":
            kinds[False] = [np.where(codes[:, 0] < FIRST_VALUE, np.nan, codes[:, 0])]
        if feature.kind == "category" or feature.whole:
            kinds[True] = [codes[:, 0]]
        for is_category, added in kinds.items():
            columns += added
            categorical += [is_category] * len(added)
    return np.column_stack(columns).astype(np.float32), np.array(categorical)


def lightgbm_rates(log: BidLog, ids, settings, random):
    """Train on the wins, stopping early on a fifth of them; then on all wins for as many rounds."""
    wins = log.take(log.outcome >= 0)
    features, categorical = tree_features(log.encoder, wins.ids)
    parameters = {"objective": "binary", "learning_rate": 0.1, "num_threads": 1, "verbose": -1}
    parameters |= {"force_col_wise": True, "lambda_l2": 10, "extra_trees": True, **settings}
    data = lightgbm.Dataset(
        features,
        wins.outcome,
        weight=wins.weight,
        categorical_feature=np.flatnonzero(categorical).tolist(),
        params=parameters,
    )
    held = random.random(len(wins)) < 0.2
    fitted, judged = (data.subset(np.flatnonzero(rows).tolist()) for rows in (~held, held))
    stop = lightgbm.early_stopping(30, verbose=False)
    rounds = lightgbm.train(parameters, fitted, 2000, [judged], callbacks=[stop]).best_iteration
    model = lightgbm.train(parameters, data, rounds)
    return model.predict(tree_features(log.encoder, ids)[0], num_threads=1)


def kaplan_meier_cdf(log: BidLog, prices):
    """P(price < prices). What lies above the highest seen price is spread evenly up to 300."""
    curve = ecdf(CensoredData(log.price[log.won], right=log.bid[~log.won])).cdf
    top = log.price[log.won].max() + 0.5
    tail = ((prices - top) / max(300.5 - top, 1)).clip(0, 1)
    return curve.evaluate(prices) + (1 - curve.evaluate(top)) * tail


def xgboost_cdf(log: BidLog, ids, prices, settings, random):
    """P(price < prices) by accelerated failure time, with early stopping as for LightGBM."""

    def matrix(rows):
        features, categorical = tree_features(log.encoder, rows)
        kinds = np.where(categorical, "c", "q").tolist()
        return xgboost.DMatrix(features, feature_types=kinds, enable_categorical=True, nthread=1)

    data = matrix(log.ids)
    data.set_info(
        label_lower_bound=np.where(log.won, log.price - 0.5, log.bid).clip(0),
        label_upper_bound=np.where(log.won, log.price + 0.5, np.inf),
    )
    parameters = {"objective": "survival:aft", "eta": 0.1, "nthread": 1, "max_delta_step": 1}
    parameters |= {"base_score": np.median(log.bid), "min_child_weight": 20, **settings}
    held = random.random(len(log)) < 0.2
    fitted, judged = (data.slice(np.flatnonzero(rows)) for rows in (~held, held))
    first = xgboost.train(
        parameters,
        fitted,
        1000,
        evals=[(judged, "held")],
        early_stopping_rounds=20,
        verbose_eval=False,
    )
    model = xgboost.train(parameters, data, first.best_iteration + 1)
    noise = np.log(prices.clip(1e-9)) - model.predict(matrix(ids), output_margin=True)
    cdf = _NOISE_CDF[settings["aft_loss_distribution"]]
    return cdf(noise / settings["aft_loss_distribution_scale"])
