"""One simulated market, its log and two bundles, shared by all tests."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads spin, and starve the other tests.

import pytest

import bidsight
from bidsight_training.simulator import WORLDS, Simulator


@pytest.fixture(scope="session")
def auctions():
    """The auctions behind `log_path`, from `Simulator(WORLDS["informed"], seed=1)`."""
    return Simulator(WORLDS["informed"], seed=1).draw(200_000)


@pytest.fixture(scope="session")
def log_path(auctions, tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "bids.parquet"
    auctions.log().write_parquet(path)
    return path


@pytest.fixture(scope="session")
def bundle_path(log_path, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "bundle"
    bidsight.train(log_path, path)
    return path


@pytest.fixture(scope="session")
def other_bundle_path(auctions, tmp_path_factory):
    """A bundle with the same features and other scores."""
    path = tmp_path_factory.mktemp("other-model") / "bundle"
    bidsight.train(auctions.log().head(20_000), path, seed=1)
    return path


@pytest.fixture
def sample_requests(auctions):
    rows = auctions.features.head(64).to_dicts()
    return [{"id": f"r{index}", "features": row} for index, row in enumerate(rows)]
