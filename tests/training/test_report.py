import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import numpy as np
import polars as pl
import pytest

import bidsight
from bidsight_training.report.drawing import bin_means
from bidsight_training.simulator import WORLDS, Simulator

HOSTILE = '<script>alert("$\\frac{$ 広告")</script>'


class Page(HTMLParser):
    """A report's tags, its visible text, and the text in its charts."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.charts = set(), "", []
        self.source = path.read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            svg = dict(attributes)["src"].removeprefix("data:image/svg+xml;base64,")
            self.charts.append(" ".join(ElementTree.fromstring(base64.b64decode(svg)).itertext()))

    def handle_data(self, data):
        self.text += data if self.lasttag != "style" else ""


def trained_page(log, folder, **settings):
    bidsight.train(log, folder / "bundle", **settings)
    return Page(folder / "bundle" / "report.html")


def test_the_training_report_is_whole_and_self_contained(bundle_path):
    page = Page(bundle_path / "report.html")
    assert re.search(r"<h1>\s*Debiasing raises the outcome rate by \d+%", page.source)
    titles = ["On the wins", "By market price", "By bid", "Importance weight", "All traffic"]
    assert all(title in chart for title, chart in zip(titles, page.charts, strict=True))
    assert "device phone" in page.text
    assert not page.tags & {"script", "link", "iframe"}
    assert not re.search(r"https?://|url\(", page.source)
    assert len(page.source) < 600_000


def test_feature_values_and_column_names_stay_text(auctions, tmp_path):
    log = auctions.log().head(20_000).with_columns(pl.col("device").replace("phone", HOSTILE))
    log = log.rename({"device": "<b>device"})
    pages = [trained_page(log, tmp_path)]
    scored, report = log.with_columns(pl.lit(0.01).alias(HOSTILE)), tmp_path / "evaluation.html"
    bidsight.evaluate(tmp_path / "bundle", scored, predictions=HOSTILE, report=report)
    for page in (*pages, Page(report)):
        assert f"<b>device {HOSTILE}" in page.text
        assert "script" not in page.tags


def test_a_report_is_the_same_every_time_whatever_the_plot_settings(
    bundle_path, log_path, tmp_path
):
    bidsight.evaluate(bundle_path, log_path, report=tmp_path / "first.html")
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        bidsight.evaluate(bundle_path, log_path, report=tmp_path / "second.html")
    assert (tmp_path / "first.html").read_bytes() == (tmp_path / "second.html").read_bytes()


def test_a_segment_that_is_off_comes_first(auctions, bundle_path, tmp_path):
    log = auctions.log().with_columns(mine=np.where(auctions.features["device"] == "tv", 3, 1))
    rate = bidsight.Scorer(bundle_path).score(log)["utility_won"]
    log = log.with_columns(pl.col("mine") * rate)
    bidsight.evaluate(bundle_path, log, predictions="mine", report=tmp_path / "page.html")
    first = re.search(r'<tr class="off">\s*<td.*?</td>', Page(tmp_path / "page.html").source)
    assert "<bdi>tv</bdi>" in first[0]


def test_a_log_of_wins_alone_claims_nothing_about_all_traffic(auctions, tmp_path):
    page = trained_page(auctions.log().head(10_000).filter(won=1), tmp_path)
    assert "could not be measured" in page.text
    assert len(page.charts) == 2
    assert not any("traffic" in chart or "Bidsight" in chart for chart in page.charts)


def test_without_prices_outcomes_are_shown_against_the_bid(tmp_path):
    page = trained_page(Simulator(WORLDS["first-price"]).draw(10_000).log(), tmp_path)
    assert "Outcome rate against bid" in page.text
    assert not any("market price" in chart for chart in page.charts)


def test_a_tiny_log_with_one_bid_and_one_price_has_a_report(tmp_path):
    won, outcome = [1, 1, 1, 0] * 10, [1, 0, 0, None] * 10
    log = pl.DataFrame({"site": ["a"] * 20 + ["b"] * 20, "won": won, "outcome": outcome})
    page = trained_page(log.with_columns(bid=2.0, price=pl.when(won=1).then(1.0)), tmp_path)
    assert "No segment has enough outcomes" in page.text
    assert not re.search(r"\b(nan|inf)\b", " ".join([page.text, *page.charts]))


def test_bins_hold_equal_weight_and_give_weighted_means():
    x = np.arange(9.0)
    observed, weight = np.array([1.0, 0, 0, 0, 0, 0, 1, 0, 1]), np.array([3.0, 1] + [8 / 7] * 7)
    middle, rate, low, high, other = bin_means(x, observed, weight, 2 * x)
    assert (middle[0], rate[0]) == pytest.approx((0.25, 0.75))
    assert other == pytest.approx(2 * middle)
    assert np.all((low >= 0) & (low <= rate) & (rate <= high) & (high <= 1))
